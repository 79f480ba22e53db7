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
    reordered: bool = False  # Each matrix has its columns in an order of its own, which a third array lists.

    @property
    def codes_shape(self) -> tuple[int, int, int, int]:
        *stack, outputs, inputs = self.shape
        return math.prod(stack), padded(outputs) // PANEL, padded(inputs) * self.layout.bits // 32, PANEL

    @property
    def scales_shape(self) -> tuple[int, int, int, int]:
        if self.group_size is None:
            return 1, 1, 1, PANEL  # Modules take scales with every weight, and do not read these.
        groups = padded(self.shape[-1]) // self.group_size
        return *self.codes_shape[:2], groups * self.layout.fields(self.group_size), PANEL

    @property
    def columns_shape(self) -> tuple[int, int]:
        return self.codes_shape[0], self.shape[-1]

    @property
    def arrays(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and type of each array, by name."""
        words, fields = np.dtype(np.uint32), np.dtype(np.uint16)
        columns = {"columns": (self.columns_shape, words)} if self.reordered else {}
        return {"codes": (self.codes_shape, words), "scales": (self.scales_shape, fields), **columns}

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each array, by name."""
        return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in self.arrays.items()}


def padded(size: int) -> int:
    return -(-size // PADDING) * PADDING
