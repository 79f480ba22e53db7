"""Imports a matrix of any GGUF type."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS
from ktiree.weights.gguf_blocks import BLOCKS
from ktiree.weights.ik_blocks import IK_BLOCKS
from ktiree.weights.matrix import InOrder, Matrix, Position, Tensor, as_fields, nvfp4_fields, nvfp4_group_size
from ktiree.weights.packing import padded

SCALED_TYPES = ("NVFP4", "F8_E4M3")  # These may have a per-tensor scale, which is stored as a separate tensor.
_FIRST_IK_ID = 97
# The types of ik_llama.cpp that are not read. Those in the first table hold a type that is, with rows interleaved.
_REPACKED_TYPES = {
    202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4",
    214: "Q6_K_R4", 216: "IQ2_XXS_R4", 217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4",
    222: "IQ2_S_R4", 223: "IQ4_XS_R8", 230: "BF16_R16", 353: "MXFP4_R8",
}  # fmt: skip
_OTHER_IK_TYPES = {
    36: "I2_S", 134: "IQ1_BN", 135: "IQ2_BN", 151: "Q8_KV", 219: "IQ1_S_R4", 229: "IQ1_M_R4", 335: "IQ2_BN_R4",
    397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8",
}  # fmt: skip


class GgufType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int
    header_bytes: int = 0  # Before each row's blocks.

    def row_bytes(self, inputs: int) -> int:
        return self.header_bytes + inputs // self.block_values * self.block_bytes

    def inputs(self, row_bytes: int) -> int:
        return (row_bytes - self.header_bytes) // self.block_bytes * self.block_values


@functools.cache
def known_types() -> dict[int, GgufType]:
    """Returns the types whose sizes are known, by their ids."""
    import gguf

    types = {int(type): GgufType(type.name, *sizes) for type, sizes in gguf.GGML_QUANT_SIZES.items()}
    types |= {40: GgufType("NVFP4", 64, 36), 43: GgufType("F8_E4M3", 1, 1)}  # Some releases of the package lack these.
    return types | {
        block.id: GgufType(name, block.block_values, block.block_bytes, block.header_bytes)
        for name, block in IK_BLOCKS.items()
    }


@functools.cache
def type_named(name: str) -> GgufType:
    return {type.name: type for type in known_types().values()}[name]


def unknown_type(id: int) -> str:
    """Names a type that is not among `known_types`, and says what a user can do about it."""
    if name := _REPACKED_TYPES.get(id):
        plain = name.rpartition("_")[0]
        return f"the type {name}, which is ik_llama.cpp's repacking of {plain}; use the file in {plain} instead"
    if name := _OTHER_IK_TYPES.get(id):
        return f"ik_llama.cpp's type {name}, which ktiree does not read; choose another quantization of this model"
    if id < _FIRST_IK_ID:
        return f"the unknown type {id}; try newer releases of ktiree and the gguf package, or another quantization"
    return f"the unknown type {id}, probably of a fork of llama.cpp; choose another quantization of this model"


def gguf_matrix(name: str, data: Tensor, type_name: str, scale: float = 1.0) -> Matrix:
    """Imports `data`, which is uint8 [N, bytes per row]. `scale` applies only to `SCALED_TYPES`."""
    if not (type_name in {*BLOCKS, *IK_BLOCKS, *SCALED_TYPES} or _is_decodable(type_name)):
        raise ArgumentError(f"{name} has the type {type_name}, which neither ktiree nor the gguf package decodes")
    type, (outputs, row_bytes) = type_named(type_name), data.shape
    shape = outputs, type.inputs(row_bytes)
    if shape[1] <= 0 or type.row_bytes(shape[1]) != row_bytes:
        header = f", after a row's scale of {type.header_bytes}" if type.header_bytes else ""
        raise ArgumentError(
            f"{name} has rows of {row_bytes} bytes, but a block of {type_name} has {type.block_bytes}{header}"
        )
    if type_name in IK_BLOCKS:
        return _ik_matrix(name, data, type_name, shape)
    if type_name == "F8_E4M3":

        def read_fp8(rows: slice) -> tuple[Array, Array]:
            codes = data[rows].view(ml_dtypes.float8_e4m3fn)
            return codes, as_fields(np.full((len(codes), 1), scale), np.float32)

        return Matrix(name, shape, LAYOUTS["fp8"], padded(shape[1]), InOrder(8), lambda: read_fp8)

    layout = LAYOUTS.get(type_name.lower())

    def read(rows: slice) -> tuple[Array, Array | None]:
        stored = data[rows]
        if layout and type_name in BLOCKS:
            fields = (
                BLOCKS[type_name].fields(stored.reshape(len(stored), -1, type.block_bytes)).reshape(len(stored), -1)
            )
            return stored, nvfp4_fields(fields, scale) if type_name == "NVFP4" else fields
        dtype = FLOAT_TYPES.get(type_name.lower())
        return _decoded(stored, type_name) if dtype is None else stored.view(dtype), None

    if layout is None:
        widened = type_name, outputs * row_bytes
        return Matrix(name, shape, LAYOUTS["f32"], None, InOrder(32), lambda: read, widened_from=widened)
    if not layout.scale:
        return Matrix(name, shape, layout, None, InOrder(layout.bits), lambda: read)
    group_size = nvfp4_group_size(shape[1]) if type_name == "NVFP4" else type.block_values
    return Matrix(name, shape, layout, group_size, _position_in(type_name), lambda: read)


def _ik_matrix(name: str, data: Tensor, type_name: str, shape: tuple[int, int]) -> Matrix:
    block = IK_BLOCKS[type_name]
    together = 4 if block.interleaved else 1
    if shape[0] % together:
        raise ArgumentError(f"{name} has {shape[0]} rows, but {type_name} interleaves them in fours")

    def read(rows: slice) -> tuple[Array, Array]:
        before = rows.start % together
        blocks, fields = block.read(data[rows.start - before : rows.stop + -rows.stop % together])
        wanted = slice(before, before + rows.stop - rows.start)
        return blocks.reshape(len(blocks), -1)[wanted], fields.reshape(len(fields), -1)[wanted]

    return Matrix(name, shape, block.layout, block.block_values, _position_in(type_name), lambda: read)


@functools.cache
def _position_in(type_name: str) -> Position:
    """Returns where a code's bits are, in the rows that a matrix of this type reads."""
    type = type_named(type_name)
    if type_name in IK_BLOCKS:
        in_block: Position = IK_BLOCKS[type_name].position
        block_bytes = IK_BLOCKS[type_name].read(np.zeros((4, type.row_bytes(type.block_values)), np.uint8))[0].shape[-1]
    else:
        in_block = functools.partial(BLOCKS[type_name].position, bits=LAYOUTS[type_name.lower()].bits)
        block_bytes = type.block_bytes

    def position(column: Array, bit: int) -> Array:
        block, column = np.divmod(column, type.block_values)
        within = in_block(column, bit)
        return np.where(within < 0, -1, 8 * block_bytes * block + within)

    return position


def _decoded(data: Array, type_name: str) -> Array:
    import gguf

    with np.errstate(all="ignore"):  # Packing rejects NaN later, with the tensor's name in the message.
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])


@functools.cache
def _is_decodable(type_name: str) -> bool:
    try:
        _decoded(np.zeros((1, type_named(type_name).block_bytes), np.uint8), type_name)
    except (KeyError, NotImplementedError):
        return False
    return True
