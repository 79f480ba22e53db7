"""The shapes of the arrays that hold a packed weight."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktiree.tables.layouts import PADDING, PANEL, Layout


@dataclass(frozen=True)
class Packing:
    """How weights of shape [..., N, K] are laid out in their arrays."""

    layout: Layout
    shape: tuple[int, ...]
    group_size: int | None
    reordered: bool = False  # Act-order: each matrix's columns are permuted, as the array `columns` lists.

    @property
    def codes_shape(self) -> tuple[int, int, int, int]:
        *stack, outputs, inputs = self.shape
        return math.prod(stack), padded(outputs) // PANEL, padded(inputs) * self.layout.bits // 32, PANEL

    @property
    def scales_shape(self) -> tuple[int, int, int, int]:
        if self.group_size is None:
            return 1, 1, 1, PANEL  # A placeholder: modules take scales with every weight.
        groups = padded(self.shape[-1]) // self.group_size
        return *self.codes_shape[:2], groups * self.layout.fields(self.group_size), PANEL

    @property
    def arrays(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        words, fields = np.dtype(np.uint32), np.dtype(np.uint16)
        columns = {"columns": ((self.codes_shape[0], self.shape[-1]), words)} if self.reordered else {}
        return {"codes": (self.codes_shape, words), "scales": (self.scales_shape, fields), **columns}

    @property
    def sizes(self) -> dict[str, int]:
        """Returns the size of each array in bytes, by name."""
        return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in self.arrays.items()}


def padded(size: int) -> int:
    return -(-size // PADDING) * PADDING
