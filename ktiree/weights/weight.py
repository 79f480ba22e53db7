"""A matrix, or a stack of them, in a packed layout."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktiree.layouts import PADDING, PANEL, Layout
from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.runtime import Runtime
from ktiree.weights.decode import decode_panels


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


class Weight:
    """Packed weights of shape [..., N, K], which `ktiree.quantize` or `from_gguf` makes. Every target reads them."""

    def __init__(self, packing: Packing, codes: Array, scales: Array, columns: Array | None = None) -> None:
        self._packing, self._codes, self._scales, self._columns = packing, codes, scales, columns

    @staticmethod
    def from_gguf(data: Any, type: Any, *, runtime: Runtime | None = None) -> "Weight":
        """Packs a tensor as the `gguf` package holds it: uint8 of shape [..., N, bytes per row].

        Args:
            type: Its name, such as "Q4_K", or its `gguf.GGMLQuantizationType`.
            runtime: Whose threads do the work. The result can be used with any runtime.
        """
        from ktiree.weights.gguf_types import pack_gguf

        return pack_gguf(data, type, runtime)

    @staticmethod
    def from_rows(codes: Any, scales: Any, *, bits: int = 8, runtime: Runtime | None = None) -> "Weight":
        """Packs the int8 codes [..., N, K], or K/2 with 4 bits, and scales [..., N] of `ops.quantize_rows`."""
        from ktiree.weights.quantize import pack_rows

        return pack_rows(codes, scales, bits, runtime)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._packing.shape

    @property
    def format(self) -> str:
        return self._packing.layout.name

    @property
    def group_size(self) -> int | None:
        return self._packing.group_size

    @property
    def nbytes(self) -> int:
        return sum(size for name, size in self._packing.sizes.items() if self.group_size or name != "scales")

    def dequantize(self) -> Array:
        """The values that the kernels use, as float32."""
        *_, outputs, inputs = self.shape
        result = np.empty((len(self._codes), outputs, inputs), np.float32)
        for index, matrix in enumerate(result):
            scales = self._scales[index] if self.group_size else None
            values = decode_panels(self._packing.layout, self.group_size, self._codes[index], scales)
            matrix[:, slice(None) if self._columns is None else self._columns[index]] = values[:outputs, :inputs]
        return result.reshape(self.shape)

    def __repr__(self) -> str:
        groups = f", group_size={self.group_size}" if self.group_size else ""
        return f"Weight({self.format!r}, shape={self.shape}{groups})"


def arrays_of(weight: Weight) -> dict[str, Array]:
    columns = {} if weight._columns is None else {"columns": weight._columns}
    return {"codes": weight._codes, "scales": weight._scales, **columns}


def operands(weight: Weight) -> tuple[Argument, ...]:
    """A weight as modules take it."""
    return Buffer(weight._codes), Buffer(weight._scales), weight._packing.layout.id


def column_order(weight: Weight) -> Buffer | None:
    """The order in which the weight takes its inputs, if that is not their own."""
    return None if weight._columns is None else Buffer(weight._columns)


def padded(size: int) -> int:
    return -(-size // PADDING) * PADDING
