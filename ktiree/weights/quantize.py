"""Packs an array of floats."""

from typing import Any

from ktiree.runtime import arrays
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.weights.from_arrays import unstacked
from ktiree.weights.matrix import float_matrix
from ktiree.weights.pack import plan_as
from ktiree.weights.weight import Weight, pack


def quantize(array: Any, format: str, *, group_size: int | None = None, runtime: Runtime | None = None) -> Weight:
    """Packs floats of shape [..., N, K] for the operators.

    Args:
        format: "int4", "int5", "int6" or "int8", with a scale per group of inputs; "w4a8" or "w8a8", which run at the
            int8 rate of AMX, and need a K that 256 divides; or "bf16", "f16" or "f32".
        group_size: For the "int" formats: 32 (the default), 64 or 128. It must divide K.
        runtime: The runtime whose threads do the work. The result can be used with any runtime.
    """
    return pack_array("the array", array, format, group_size, execution_of(runtime))


def pack_array(name: str, array: Any, format: str, group_size: int | None, execution: ExecutionContext) -> Weight:
    values = arrays.floats(name, array)
    matrices = [float_matrix(name, matrix) for matrix in unstacked(name, values)]
    return pack(plan_as(matrices, values.shape[:-2], format, group_size), execution)
