"""A matrix, or a stack of them, in a packed layout."""

import math
from dataclasses import dataclass

import numpy as np

from ktiree.layouts import PADDING, PANEL, Layout
from ktiree.runtime.buffers import FLOAT_TYPES, Array, Buffer
from ktiree.runtime.device import Argument


@dataclass(frozen=True)
class Packing:
    """How weights of shape [..., N, K] are laid out in their two arrays."""

    layout: Layout
    shape: tuple[int, ...]
    group_size: int | None

    @property
    def codes_shape(self) -> tuple[int, int, int, int]:
        *stack, outputs, inputs = self.shape
        return math.prod(stack), _padded(outputs) // PANEL, _padded(inputs) * self.layout.bits // 32, PANEL

    @property
    def scales_shape(self) -> tuple[int, int, int, int]:
        if self.group_size is None:
            return 1, 1, 1, PANEL  # Modules take scales with every weight, and do not read these.
        return *self.codes_shape[:2], self.shape[-1] // self.group_size, PANEL

    @property
    def codes_bytes(self) -> int:
        return 4 * math.prod(self.codes_shape)

    @property
    def scales_bytes(self) -> int:
        return 2 * math.prod(self.scales_shape)


class Weight:
    """Packed weights of shape [..., N, K], which `ktiree.quantize` makes. Every target reads them."""

    def __init__(self, packing: Packing, codes: Array, scales: Array) -> None:
        self._packing, self._codes, self._scales = packing, codes, scales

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
        return self._codes.nbytes + (self._scales.nbytes if self.group_size else 0)

    def dequantize(self) -> Array:
        """The values that the kernels use, as float32."""
        *_, outputs, inputs = self.shape
        result = np.empty((len(self._codes), outputs, inputs), np.float32)
        for index, matrix in enumerate(result):
            matrix[...] = self._decode(index)[:outputs, :inputs]
        return result.reshape(self.shape)

    def __repr__(self) -> str:
        groups = f", group_size={self.group_size}" if self.group_size else ""
        return f"Weight({self.format!r}, shape={self.shape}{groups})"

    def _decode(self, index: int) -> Array:
        layout = self._packing.layout
        words = _by_output(self._codes[index])
        if not self.group_size:
            return words.view(FLOAT_TYPES[layout.element])
        fields = (words[..., None] >> np.array(layout.shifts, np.uint32)).astype(np.uint8) & (2**layout.bits - 1)
        levels = (fields.view(np.int8) - layout.offset).reshape(len(words), -1, self.group_size)
        scales = _by_output(self._scales[index]).astype(np.float32)
        return np.asarray(levels * scales[..., None]).reshape(len(words), -1)


def operands(weight: Weight) -> tuple[Argument, ...]:
    """A weight as modules take it."""
    return Buffer(weight._codes), Buffer(weight._scales), weight._packing.layout.id


def _padded(size: int) -> int:
    return -(-size // PADDING) * PADDING


def _by_output(panels: Array) -> Array:
    return np.ascontiguousarray(panels.transpose(0, 2, 1)).reshape(-1, panels.shape[1])
