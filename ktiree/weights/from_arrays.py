"""Plans the packing of arrays in memory: GGUF blocks, or integers with a scale per row."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS, PADDING
from ktiree.weights.gguf_types import SCALED_TYPES, gguf_matrix
from ktiree.weights.matrix import InOrder, Matrix, as_fields
from ktiree.weights.pack import Plan, plan_import


def plan_gguf(data: Any, type: Any, scale: Any = None) -> Plan:
    type_name = type.upper() if isinstance(type, str) else getattr(type, "name", None)
    stack = arrays.as_array("data", data)
    if type_name is None:
        raise ArgumentError(f'type must be a name such as "Q4_K", or a gguf.GGMLQuantizationType, not {type!r}')
    if stack.dtype != FLOAT_TYPES.get(type_name.lower(), np.uint8) and stack.dtype != np.uint8:
        raise ArgumentError(f"data must be uint8, not {stack.dtype}; ktiree.quantize packs floats")
    rows = [np.ascontiguousarray(matrix).view(np.uint8) for matrix in unstacked("data", stack)]
    if scale is not None and type_name not in SCALED_TYPES:
        raise ArgumentError(f"scale is for {' and '.join(SCALED_TYPES)}, not {type_name}")
    scales = arrays.broadcast_f32("scale", 1 if scale is None else scale, *stack.shape[:-2]).reshape(-1).tolist()
    matrices = [gguf_matrix("data", matrix, type_name, own) for matrix, own in zip(rows, scales, strict=True)]
    return plan_import(matrices, stack.shape[:-2])


def plan_rows(codes: Any, scales: Any, bits: int) -> Plan:
    stack = arrays.as_array("codes", codes)
    if bits not in (4, 8) or stack.dtype != np.int8:
        raise ArgumentError(f"codes must be int8, with 4 or 8 bits each, not {stack.dtype} with {bits!r}")
    members, layout = unstacked("codes", stack), LAYOUTS[f"int{bits}"]
    if (inputs := stack.shape[-1] * 8 // bits) % PADDING:
        raise ArgumentError(f"codes must have a multiple of {PADDING} inputs, not {inputs}")
    steps = arrays.broadcast_f32("scales", scales, *stack.shape[:-1]).reshape(len(members), -1, 1) / (
        2 ** (bits - 1) - 1
    )

    def matrix(own: Array, fields: Array) -> Matrix:
        def read(rows: slice) -> tuple[Array, Array]:
            sign_bits = 0x88 if bits == 4 else 0  # Flipping them turns two's complement into offset codes.
            return own[rows].view(np.uint8) ^ sign_bits, fields[rows]

        return Matrix("codes", (len(own), inputs), layout, inputs, InOrder(bits), lambda: read)

    matrices = list(map(matrix, members, as_fields(steps, FLOAT_TYPES["bf16"])))
    return plan_import(matrices, stack.shape[:-2])


def unstacked(name: str, stack: Array) -> list[Array]:
    if stack.ndim < 2 or 0 in stack.shape:
        raise ArgumentError(f"{name} must have shape [..., N, K] with no size of 0, not {list(stack.shape)}")
    return [stack[index] for index in np.ndindex(stack.shape[:-2])]
