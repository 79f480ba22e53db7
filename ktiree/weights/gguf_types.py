"""Imports a matrix of any GGUF type."""

import functools

import ml_dtypes
import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS
from ktiree.weights.gguf_blocks import BLOCKS
from ktiree.weights.matrix import InOrder, Matrix, Position, Tensor, as_fields, nvfp4_fields, nvfp4_group_size
from ktiree.weights.packing import padded

SCALED_TYPES = ("NVFP4", "F8_E4M3")  # These may have a per-tensor scale, which is stored as a separate tensor.
_NEWER_TYPES = {40: ("NVFP4", 64, 36), 43: ("F8_E4M3", 1, 1)}  # Some releases of the gguf package lack these.


@functools.cache
def known_types() -> dict[int, tuple[str, int, int]]:
    """Returns each type's name, values per block and bytes per block, by type id."""
    import gguf

    return {int(type): (type.name, *sizes) for type, sizes in gguf.GGML_QUANT_SIZES.items()} | _NEWER_TYPES


def gguf_matrix(name: str, data: Tensor, type_name: str, scale: float = 1.0) -> Matrix:
    """Imports `data`, which is uint8 [N, bytes per row]. `scale` applies only to `SCALED_TYPES`."""
    if not (type_name in BLOCKS or type_name in SCALED_TYPES or _is_decodable(type_name)):
        raise ArgumentError(f"{name} has the type {type_name}, which neither ktiree nor the gguf package decodes")
    block_values, block_bytes = _block_sizes(type_name)
    outputs, row_bytes = data.shape
    if row_bytes % block_bytes:
        raise ArgumentError(f"{name} has rows of {row_bytes} bytes, but a block of {type_name} has {block_bytes}")
    shape = outputs, row_bytes // block_bytes * block_values
    if type_name == "F8_E4M3":

        def read_fp8(rows: slice) -> tuple[Array, Array]:
            codes = data[rows].view(ml_dtypes.float8_e4m3fn)
            return codes, as_fields(np.full((len(codes), 1), scale), np.float32)

        return Matrix(name, shape, LAYOUTS["fp8"], padded(shape[1]), InOrder(8), lambda: read_fp8)

    layout = LAYOUTS.get(type_name.lower())

    def read(rows: slice) -> tuple[Array, Array | None]:
        stored = data[rows]
        if layout and type_name in BLOCKS:
            fields = BLOCKS[type_name].fields(stored.reshape(len(stored), -1, block_bytes)).reshape(len(stored), -1)
            return stored, nvfp4_fields(fields, scale) if type_name == "NVFP4" else fields
        dtype = FLOAT_TYPES.get(type_name.lower())
        return _decoded(stored, type_name) if dtype is None else stored.view(dtype), None

    if layout is None:
        widened = type_name, outputs * row_bytes
        return Matrix(name, shape, LAYOUTS["f32"], None, InOrder(32), lambda: read, widened_from=widened)
    if not layout.scale:
        return Matrix(name, shape, layout, None, InOrder(layout.bits), lambda: read)
    group_size = nvfp4_group_size(shape[1]) if type_name == "NVFP4" else block_values
    return Matrix(name, shape, layout, group_size, _position_in(type_name), lambda: read)


@functools.cache
def _position_in(type_name: str) -> Position:
    (block_values, block_bytes), bits = _block_sizes(type_name), LAYOUTS[type_name.lower()].bits

    def position(column: Array, bit: int) -> Array:
        block, column = np.divmod(column, block_values)
        within = BLOCKS[type_name].position(column, bit, bits)
        return np.where(within < 0, -1, 8 * block_bytes * block + within)

    return position


def _block_sizes(type_name: str) -> tuple[int, int]:
    return {name: (values, size) for name, values, size in known_types().values()}[type_name]


def _decoded(data: Array, type_name: str) -> Array:
    import gguf

    with np.errstate(all="ignore"):  # Packing rejects NaN later, with the tensor's name in the message.
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])


@functools.cache
def _is_decodable(type_name: str) -> bool:
    try:
        _decoded(np.zeros((1, _block_sizes(type_name)[1]), np.uint8), type_name)
    except (KeyError, NotImplementedError):
        return False
    return True
