"""Imports quantized safetensors matrices: compressed-tensors, GPTQ, AWQ, FP8, MXFP4 and NVFP4."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS, PADDING
from ktiree.weights.matrix import (
    InOrder,
    Matrix,
    Reader,
    Tensor,
    Transposed,
    as_fields,
    e8m0_fields,
    float_matrix,
    nvfp4_fields,
    nvfp4_group_size,
)
from ktiree.weights.packing import padded

# The name suffixes of the tensors that can make up a matrix. Every matrix has one of `CODE_PARTS`.
CODE_PARTS = ("weight", "weight_packed", "qweight")
_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale", "scales")
_TENSOR_SCALE_PARTS = ("weight_scale_2", "weight_global_scale")  # ModelOpt multiplies, and compressed-tensors divides.
PARTS = (
    *CODE_PARTS,
    *_SCALE_PARTS,
    *_TENSOR_SCALE_PARTS,
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
    "qzeros",
    "g_idx",
)

_FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_EXPONENTS = np.dtype(np.uint8), np.dtype(ml_dtypes.float8_e8m0fnu)
_AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # The nibble that holds each of a word's outputs.
_ALL = slice(None)


@dataclass(frozen=True)
class Settings:
    """The quantization settings from a checkpoint's config that its tensors do not reveal."""

    symmetric: bool = False
    zeros_start_at: int = 1  # GPTQ v1 subtracts 0x11111111 from each word of zero points.
    block: tuple[int, int] = (128, 128)
    packed_bits: int = 4  # Of compressed-tensors' codes, or 0 if that differs between matrices.
    interleaves_gate: bool = False  # The rows of the experts' gate and up projections alternate, as in gpt-oss.


def import_matrix(name: str, parts: Mapping[str, Tensor], settings: Settings) -> Matrix:
    codes = next(parts[part] for part in CODE_PARTS if part in parts)
    scales = next((parts[part] for part in _SCALE_PARTS if part in parts), None)
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise ArgumentError(f"{name} has shape {list(codes.shape)}, and is no matrix")
    if codes.dtype in FLOAT_NAMES:
        return float_matrix(name, codes)
    if scales is None:
        raise ArgumentError(f"{name} is {codes.dtype}, and has no scales beside it")
    if codes.dtype.itemsize == 1 and codes.dtype.kind in "iuV" and scales.dtype == _FP8 != codes.dtype:
        return _nvfp4(name, codes, scales, parts)
    if parts.keys() & _TENSOR_SCALE_PARTS:
        raise ArgumentError(f"{name} has a scale for the whole tensor as NVFP4 does, but its others are {scales.dtype}")
    if codes.dtype == _FP8:
        return _fp8(name, codes, scales, settings)
    if codes.dtype.itemsize == 1 and codes.dtype.kind in "iuV" and scales.dtype in _EXPONENTS:
        return _mxfp4(name, codes, scales)
    if codes.dtype.kind in "iu" and scales.dtype in FLOAT_NAMES and len(scales.shape) == 2 and 0 not in scales.shape:
        if "weight_packed" in parts:
            return _compressed_tensors(name, codes, scales, parts, settings)
        if codes.dtype == np.int8 and "weight" in parts:
            return _bytes(name, codes, scales, parts, zero=0)
        if "qweight" in parts and "qzeros" in parts and codes.dtype.itemsize == 4:
            if codes.shape[1] == scales.shape[1] and parts["qzeros"].shape == (scales.shape[0], scales.shape[1] / 4):
                return _bytes(name, Transposed(codes), Transposed(scales), parts, 128, settings.zeros_start_at)
            if codes.shape[1] == scales.shape[1]:
                return _gptq(name, codes, scales, parts, settings)
            return _awq(name, codes, scales, parts["qzeros"])
    found = ", ".join(f"{part} ({tensor.dtype} {list(tensor.shape)})" for part, tensor in parts.items())
    raise ArgumentError(f"{name} is quantized in a way that ktiree does not know: it has {found}")


def _compressed_tensors(
    name: str, codes: Tensor, scales: Tensor, parts: Mapping[str, Tensor], settings: Settings
) -> Matrix:
    shape = outputs, inputs = codes.shape[0], codes.shape[1] * codes.dtype.itemsize * 2
    declared = parts["weight_shape"][_ALL].tolist() if "weight_shape" in parts else None
    if declared == [outputs, inputs // 2] if declared else settings.packed_bits == 8:
        return _bytes(name, codes, scales, parts, zero=128)
    if declared != list(shape) if declared else settings.packed_bits != 4:
        raise ArgumentError(f"{name} is not {outputs} rows of {inputs} 4-bit codes, nor of half as many with 8 bits")
    groups = _require_shape(name, "scales", scales, (outputs, scales.shape[1])).shape[1]
    zeros = parts.get("weight_zero_point")
    if zeros is not None:
        zeros_shape = (-(-outputs // 8), groups) if zeros.dtype.itemsize == 4 else scales.shape
        _require_shape(name, "zero points", zeros, zeros_shape)
    layout = "uint4" if zeros is not None else "int4" if scales.dtype == FLOAT_TYPES["bf16"] else "q4_0"

    def open_codes() -> Reader:
        if zeros is None:
            dtype = FLOAT_TYPES[str(LAYOUTS[layout].scale)]
            return lambda rows: (codes[rows], as_fields(scales[rows], dtype))
        stored = zeros[_ALL]  # Either packed in words along the outputs, or unpacked and signed.
        points = _nibbles(stored.T, np.arange(8)).T[:outputs] if stored.itemsize == 4 else stored + 8
        return lambda rows: (codes[rows], _with_zeros(scales[rows], points[rows]))

    size = _group_size(name, inputs, groups)
    columns = _act_order(name, parts.get("weight_g_idx"), inputs, size)
    return Matrix(name, shape, LAYOUTS[layout], size, InOrder(4), open_codes, columns)


def _gptq(name: str, codes: Tensor, scales: Tensor, parts: Mapping[str, Tensor], settings: Settings) -> Matrix:
    (groups, outputs), inputs = scales.shape, 8 * codes.shape[0]
    zeros = _require_nibbles(name, parts["qzeros"], groups, outputs)
    middle = np.uint32(0x11111111 * (8 - settings.zeros_start_at))
    symmetric = settings.symmetric and bool((zeros[_ALL].view(np.uint32) == middle).all())

    def open_codes() -> Reader:
        words, by_output = codes[_ALL].T, scales[_ALL].T
        if symmetric:
            return lambda rows: (words[rows], as_fields(by_output[rows], np.float16))
        # Subtracting from a zero point of 0 borrowed from its neighbour, so add to whole words.
        restored = zeros[_ALL].view(np.uint32) + np.uint32(0x11111111 * settings.zeros_start_at)
        points = _nibbles(restored, np.arange(8)).T
        return lambda rows: (words[rows], _with_zeros(by_output[rows], points[rows]))

    size = _group_size(name, inputs, groups)
    columns = _act_order(name, parts.get("g_idx"), inputs, size)
    layout = LAYOUTS["q4_0" if symmetric else "uint4"]
    return Matrix(name, (outputs, inputs), layout, size, InOrder(4), open_codes, columns)


def _bytes(
    name: str, codes: Tensor, scales: Tensor, parts: Mapping[str, Tensor], zero: int, zeros_start_at: int = 0
) -> Matrix:
    """Imports symmetric 8-bit codes, which may be packed into words. The code `zero` stands for 0."""
    outputs, inputs, groups = codes.shape[0], codes.shape[1] * codes.dtype.itemsize, scales.shape[1]
    _require_shape(name, "scales", scales, (outputs, groups))
    layout, size = LAYOUTS["int8" if scales.dtype == FLOAT_TYPES["bf16"] else "q8_0"], _group_size(name, inputs, groups)

    def open_rows() -> Reader:
        for part, symmetric in [("weight_zero_point", 0), ("qzeros", zero - zeros_start_at)]:
            if part in parts and (parts[part][_ALL].view(np.uint8) != symmetric).any():
                raise ArgumentError(f"{name} has 8-bit codes with zero points; only symmetric ones are supported")
        whole, fields = codes[_ALL].view(np.uint8), as_fields(scales[_ALL], FLOAT_TYPES[str(layout.scale)])
        return lambda rows: (whole[rows] ^ np.uint8(zero), fields[rows])

    columns = _act_order(name, parts.get("g_idx", parts.get("weight_g_idx")), inputs, size)
    return Matrix(name, (outputs, inputs), layout, size, InOrder(8), open_rows, columns)


def _awq(name: str, codes: Tensor, scales: Tensor, zeros: Tensor) -> Matrix:
    (groups, outputs), inputs = scales.shape, codes.shape[0]
    _require_nibbles(name, codes, inputs, outputs)
    _require_nibbles(name, zeros, groups, outputs)

    def open_codes() -> Reader:
        words = np.ascontiguousarray(codes[_ALL].T)
        by_output = np.empty((len(words), 8, inputs), np.uint8)  # A code in the low half of each byte.
        np.right_shift(words[:, None], 4 * _AWQ_NIBBLES[:, None].astype(words.dtype), out=by_output, casting="unsafe")
        fields = _with_zeros(scales[_ALL].T, _nibbles(zeros[_ALL], _AWQ_NIBBLES).T)
        return lambda rows: (by_output.reshape(outputs, inputs)[rows], fields[rows])

    return Matrix(name, (outputs, inputs), LAYOUTS["uint4"], _group_size(name, inputs, groups), InOrder(8), open_codes)


def _fp8(name: str, codes: Tensor, scales: Tensor, settings: Settings) -> Matrix:
    outputs, inputs = codes.shape
    counts = (*scales.shape, 1, 1)[:2]
    if len(scales.shape) > 2 or not (scales.dtype in FLOAT_NAMES or scales.dtype in _EXPONENTS):
        raise ArgumentError(f"{name} has scales of {scales.dtype} {list(scales.shape)}, which FP8 cannot have")
    height, width = map(_block_side, (outputs, inputs), counts, settings.block)
    if not height or not width or (counts[1] > 1 and width % PADDING):
        raise ArgumentError(f"{name} is {list(codes.shape)}, which its scales {list(counts)} do not cut into blocks")
    # If the last block is narrower, the group size must divide its width too.
    size = math.gcd(width, padded(inputs)) if counts[1] > 1 else padded(inputs)

    def fields_of(stored: Array) -> Array:
        values = stored.view(_EXPONENTS[1]) if stored.dtype in _EXPONENTS else stored
        return as_fields(values[:, np.arange(0, padded(inputs), size) // width], np.float32)

    def open_codes() -> Reader:
        if height == 1 < counts[1]:  # The scales of an n-gram table would take many GB.
            return lambda rows: (codes[rows], fields_of(scales[rows]))
        fields = fields_of(scales[_ALL].reshape(counts))
        return lambda rows: (codes[rows], fields[np.arange(*rows.indices(outputs)) // height])

    return Matrix(name, (outputs, inputs), LAYOUTS["fp8"], size, InOrder(8), open_codes)


def _mxfp4(name: str, codes: Tensor, scales: Tensor) -> Matrix:
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    _require_shape(name, "scales", scales, (outputs, inputs / 32))
    reader: Reader = lambda rows: (codes[rows], e8m0_fields(scales[rows]))  # noqa: E731
    return Matrix(name, (outputs, inputs), LAYOUTS["mxfp4"], 32, InOrder(4), lambda: reader)


def _nvfp4(name: str, codes: Tensor, scales: Tensor, parts: Mapping[str, Tensor]) -> Matrix:
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    _require_shape(name, "scales", scales, (outputs, inputs / 16))
    whole = [part for part in _TENSOR_SCALE_PARTS if part in parts]
    if len(whole) != 1 or math.prod(parts[whole[0]].shape) != 1 or parts[whole[0]].dtype not in FLOAT_NAMES:
        raise ArgumentError(f"{name} is NVFP4, and needs one float in either {' or '.join(_TENSOR_SCALE_PARTS)}")
    if inputs % PADDING:
        raise ArgumentError(f"{name} has {inputs} inputs; only multiples of {PADDING} are supported")

    def open_codes() -> Reader:
        stored = np.float64(parts[whole[0]][_ALL].item())
        with np.errstate(divide="ignore"):  # Packing refuses infinity.
            scale = float(stored if whole[0] == _TENSOR_SCALE_PARTS[0] else 1 / stored)

        def read(rows: slice) -> tuple[Array, Array]:
            if (multipliers := scales[rows].view(np.uint8)).max() >= 0x7F:
                raise ArgumentError(f"{name} has a scale that is NaN or negative")
            return codes[rows], nvfp4_fields(multipliers, scale)

        return read

    return Matrix(name, (outputs, inputs), LAYOUTS["nvfp4"], nvfp4_group_size(inputs), InOrder(4), open_codes)


def _block_side(size: int, count: int, usual: int) -> int:
    """Returns the block size that splits `size` into `count` blocks, or 0 if there is none."""
    if count == -(-size // usual):
        return usual
    side = size // count if count and size % count == 0 else 0
    return side if count == 1 or side.bit_count() == 1 else 0


def _group_size(name: str, inputs: int, groups: int) -> int:
    if inputs % (groups * PADDING):
        raise ArgumentError(
            f"{name} has {groups} groups of {inputs / groups:g} inputs; only multiples of 32 are supported"
        )
    return inputs // groups


def _act_order(name: str, groups: Tensor | None, inputs: int, size: int) -> Array | None:
    """Returns the inputs sorted by their group in `g_idx`, or None if they are already in order."""
    if groups is None:
        return None
    of_input = _require_shape(name, "g_idx", groups, (inputs,))[_ALL]
    order, in_order = np.argsort(of_input, kind="stable"), np.arange(inputs) // size
    if (of_input == in_order).all() or (of_input == -1).all():  # compressed-tensors' mark for an unused g_idx.
        return None
    if (of_input[order] != in_order).any():
        raise ArgumentError(f"{name} has a g_idx that does not give each of its groups {size} inputs")
    return order


def _require_shape(name: str, part: str, tensor: Tensor, shape: tuple[float, ...]) -> Tensor:
    if tensor.shape != shape:
        wanted = ", ".join(f"{size:.10g}" for size in shape)
        raise ArgumentError(f"{name} has {part} of shape {list(tensor.shape)}, where its codes imply [{wanted}]")
    return tensor


def _require_nibbles(name: str, words: Tensor, rows: int, outputs: int) -> Tensor:
    if words.shape != (rows, outputs / 8) or words.dtype.itemsize != 4:
        raise ArgumentError(
            f"{name} is not 4-bit GPTQ or AWQ: {list(words.shape)} words stand for {[rows, outputs]} values"
        )
    return words


def _nibbles(words: Array, order: Array) -> Array:
    return np.asarray(words[..., None].view(np.uint32) >> 4 * order & 15).reshape(len(words), -1)


def _with_zeros(scales: Array, zeros: Array) -> Array:
    pairs = [as_fields(scales, np.float16), as_fields(zeros, np.float16)]
    return np.stack(pairs, axis=-1).reshape(len(scales), -1)
