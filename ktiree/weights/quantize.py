"""Packs an array of floats, or one of integers with a scale per row."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.layouts import LAYOUTS, PADDING
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.runtime.runtime import Kernels, Runtime, kernels_of
from ktiree.weights.matrix import InOrder, Matrix, as_fields, float_matrix
from ktiree.weights.pack import pack, plan_as, plan_import
from ktiree.weights.weight import Weight


def quantize(array: Any, format: str, *, group_size: int | None = None, runtime: Runtime | None = None) -> Weight:
    """Packs floats of shape [..., N, K] for the operators.

    Args:
        format: "int4" or "int8", with a scale per group of inputs; or "bf16", "f16" or "f32".
        group_size: 32 (the default), 64 or 128, and a divisor of K. Float formats have no groups.
        runtime: Whose threads do the work. The result can be used with any runtime.
    """
    return pack_array("the array", array, format, group_size, kernels_of(runtime))


def pack_array(name: str, array: Any, format: str, group_size: int | None, kernels: Kernels) -> Weight:
    values = arrays.floats(name, array)
    matrices = [float_matrix(name, matrix) for matrix in unstacked(name, values)]
    return pack(plan_as(matrices, values.shape[:-2], format, group_size), kernels)


def pack_rows(codes: Any, scales: Any, bits: int, runtime: Runtime | None) -> Weight:
    stack = arrays.as_array("codes", codes)
    if bits not in (4, 8) or stack.dtype != np.int8:
        raise ArgumentError(f"codes must be int8, with 4 or 8 bits each, not {stack.dtype} with {bits!r}")
    members, layout = unstacked("codes", stack), LAYOUTS[f"int{bits}"]
    if (inputs := stack.shape[-1] * 8 // bits) % PADDING:
        raise ArgumentError(f"codes must have a multiple of {PADDING} inputs, not {inputs}")
    steps = arrays.per_item("scales", scales, *stack.shape[:-1]).reshape(len(members), -1, 1) / (2 ** (bits - 1) - 1)

    def matrix(own: Array, fields: Array) -> Matrix:
        offsets = 0x88 if bits == 4 else 0  # From two's complement.
        shape = len(own), inputs
        return Matrix(
            "codes",
            shape,
            layout,
            inputs,
            InOrder(bits),
            lambda: lambda rows: (own[rows].view(np.uint8) ^ offsets, fields[rows]),
        )

    matrices = list(map(matrix, members, as_fields(steps, FLOAT_TYPES["bf16"])))
    return pack(plan_import(matrices, stack.shape[:-2]), kernels_of(runtime))


def unstacked(name: str, stack: Array) -> list[Array]:
    if stack.ndim < 2 or 0 in stack.shape:
        raise ArgumentError(f"{name} must have shape [..., N, K] with no size of 0, not {list(stack.shape)}")
    return [stack[index] for index in np.ndindex(stack.shape[:-2])]
