"""Packs an array of floats."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import Kernels, Runtime, kernels_of
from ktiree.weights.matrix import float_matrix
from ktiree.weights.pack import pack, plan_as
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


def unstacked(name: str, stack: Array) -> list[Array]:
    if stack.ndim < 2 or 0 in stack.shape:
        raise ArgumentError(f"{name} must have shape [..., N, K] with no size of 0, not {list(stack.shape)}")
    return [stack[index] for index in np.ndindex(stack.shape[:-2])]
