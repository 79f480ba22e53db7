"""Importers for GGUF's types. Each says where a block keeps the bits of its codes, and gives its fields."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.layouts import LAYOUTS
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.weights.matrix import InOrder, Matrix, Position, Tensor, e8m0_fields


@dataclass(frozen=True)
class _Planes:
    """From byte `start` of a block, runs of `width` bytes. A run holds `bits` bits of as many codes, then of the
    next as many above those, until its bytes are full."""

    start: int
    width: int
    bits: int

    def position(self, column: Array, bit: int) -> Array:
        run, plane = np.divmod(column // self.width, 8 // self.bits)
        return np.asarray(8 * (self.start + run * self.width + column % self.width) + plane * self.bits + bit)


def _halves(blocks: Array, start: int = 0, count: int = 1) -> Array:
    return blocks.view(np.uint16)[..., start // 2 : start // 2 + count]


def _k_fields(blocks: Array) -> Array:
    """Eight pairs of 6-bit multipliers lie in three words. The last four have their bits spread over all three."""
    first, second, rest = np.moveaxis(blocks[..., 4:16].view(np.uint32), -1, 0)
    scales = np.stack([first & 0x3F3F3F3F, rest & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=-1)
    minima = np.stack([second & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | second >> 2 & 0x30303030], axis=-1)
    pairs = scales.view(np.uint8) | minima.view(np.uint8).astype(np.uint16) << 8
    # The file's minimum is subtracted, and the layout's is added.
    return np.concatenate([_halves(blocks, 0), _halves(blocks, 2) ^ 0x8000, pairs], axis=-1)


def _q6_k_fields(blocks: Array) -> Array:
    return np.concatenate([_halves(blocks, 208), _halves(blocks, 192, 8)], axis=-1)


def _iq4_xs_fields(blocks: Array) -> Array:
    groups = np.arange(8, dtype=np.uint16)
    low, high = blocks[..., 4:8].view(np.uint32) >> 4 * groups & 15, _halves(blocks, 2) >> 2 * groups & 3
    return np.concatenate([_halves(blocks, 0), ((low | high << 4) - 32 & 255).astype(np.uint16)], axis=-1)


@dataclass(frozen=True)
class _Type:
    codes: _Planes
    high_bits: _Planes | None = None
    fields: Callable[[Array], Array] = _halves


# Each has a layout of its own name.
_TYPES = {
    "Q4_0": _Type(_Planes(2, 16, 4)),
    "Q4_1": _Type(_Planes(4, 16, 4), fields=functools.partial(_halves, count=2)),
    "Q5_0": _Type(_Planes(6, 16, 4), _Planes(2, 1, 1)),
    "Q8_0": _Type(_Planes(2, 32, 8)),
    "Q4_K": _Type(_Planes(16, 32, 4), fields=_k_fields),
    "Q5_K": _Type(_Planes(48, 32, 4), _Planes(16, 32, 1), _k_fields),
    "Q6_K": _Type(_Planes(0, 64, 4), _Planes(128, 32, 2), _q6_k_fields),
    "IQ4_NL": _Type(_Planes(2, 16, 4)),
    "IQ4_XS": _Type(_Planes(8, 16, 4), fields=_iq4_xs_fields),
    "MXFP4": _Type(_Planes(1, 16, 4), fields=lambda blocks: e8m0_fields(blocks[..., :1])),
}


def gguf_matrix(name: str, data: Tensor, type_name: str) -> Matrix:
    """`data` is uint8 [N, bytes per row]."""
    if not _is_decodable(type_name):
        raise ArgumentError(f"{name} has the type {type_name}, which neither ktiree nor the gguf package decodes")
    block_values, block_bytes = _block_sizes(type_name)
    outputs, row_bytes = data.shape
    if row_bytes % block_bytes:
        raise ArgumentError(f"{name} has rows of {row_bytes} bytes, but a block of {type_name} has {block_bytes}")
    shape = outputs, row_bytes // block_bytes * block_values

    def read(rows: slice) -> tuple[Array, Array | None]:
        stored = data[rows]
        if type_name in _TYPES:
            return stored, _TYPES[type_name].fields(stored.reshape(len(stored), -1, block_bytes)).reshape(
                len(stored), -1
            )
        dtype = FLOAT_TYPES.get(type_name.lower())
        return _decoded(stored, type_name) if dtype is None else stored.view(dtype), None

    if (layout := LAYOUTS.get(type_name.lower())) is None:
        widened = type_name, outputs * row_bytes
        return Matrix(name, shape, LAYOUTS["f32"], None, InOrder(32), lambda: read, widened_from=widened)
    if not layout.scale:
        return Matrix(name, shape, layout, None, InOrder(layout.bits), lambda: read)
    return Matrix(name, shape, layout, block_values, _position_in(type_name), lambda: read)


@functools.cache
def _position_in(type_name: str) -> Position:
    kind, (block_values, block_bytes) = _TYPES[type_name], _block_sizes(type_name)

    def position(column: Array, bit: int) -> Array:
        block, column = np.divmod(column, block_values)
        planes, bit = (kind.high_bits, bit - 4) if kind.high_bits and bit >= 4 else (kind.codes, bit)
        return np.asarray(8 * block_bytes * block + planes.position(column, bit))

    return position


def _block_sizes(type_name: str) -> tuple[int, int]:
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]


def _decoded(data: Array, type_name: str) -> Array:
    import gguf

    with np.errstate(all="ignore"):  # Packing refuses NaN, by the tensor's name.
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])


@functools.cache
def _is_decodable(type_name: str) -> bool:
    try:
        _decoded(np.zeros((1, _block_sizes(type_name)[1]), np.uint8), type_name)
    except (KeyError, NotImplementedError):
        return False
    return True
