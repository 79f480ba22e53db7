"""Shifting, smoothing and mixing channels, and rounding them to integers."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.batches import with_batches
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments

_ROUNDINGS = ("half_even", "half_away")


@with_batches("x")
def shift_and_smooth(x: Any, shift: Any = 0, smooth: Any = 1, *, runtime: Runtime | None = None) -> Any:
    """`(x + shift) * smooth`, for x [T, H]. Each of the two is a number or [H]."""
    rows = arrays.activations("x", x, "T", "H")
    shifts, factors = (arrays.per_item(*each, rows.shape[1]) for each in [("shift", shift), ("smooth", smooth)])
    return arrays.like(aligned(shifted(execution_of(runtime), rows, shifts, factors), rows.dtype), x)


@with_batches("x")
def hadamard(x: Any, block: int, *, runtime: Runtime | None = None) -> Any:
    """The unnormalized Walsh-Hadamard transform of each `block` channels of x [T, H]."""
    rows = arrays.activations("x", x, "T", "H")
    blocks = rows.reshape(-1, checked_block(block, rows.shape[1]))
    result = computed(execution_of(runtime), "hadamard", blocks.shape, np.float32, blocks)
    return arrays.like(aligned(result.reshape(rows.shape), rows.dtype), x)


@with_batches("x", "scales")
def quantize_rows(
    x: Any, scales: Any = None, *, bits: int = 8, rounding: str = "half_even", runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """Int8 codes of x [T, H], and each row's float32 scale, such that `x = codes * scale / 127`, or 7 for 4 bits.

    Args:
        scales: A number or [T], beyond which values are clipped. By default each row's largest magnitude.
        bits: With 4, a byte holds two codes in two's complement, the even column in its low half.
    """
    execution, rows = execution_of(runtime), arrays.activations("x", x, "T", "H")
    if bits not in (4, 8) or rows.shape[1] * bits % 8:
        raise ArgumentError(f"bits must be 8, or 4 with an even number of columns, not {bits!r} with {rows.shape[1]}")
    is_away = arguments.choice("rounding", rounding, _ROUNDINGS) == "half_away"
    if scales is None:
        peaks = (
            computed(execution, "peaks", rows.shape[:1], np.float32, rows)
            if rows.size
            else np.zeros(len(rows), np.float32)
        )
    else:
        peaks = arrays.per_item("scales", scales, len(rows)).copy()
    codes = rounded(execution, rows, peaks, 127.0 if bits == 8 else 7.0, is_away=is_away)
    if bits == 4:
        codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    return arrays.like(codes, x), arrays.like(peaks, x)


def checked_block(block: object, channels: int) -> int:
    size = arguments.integer("the Hadamard block", block, 1, 4096)
    if size.bit_count() != 1 or channels % size:
        raise ArgumentError(f"the Hadamard block must be a power of two that divides {channels}, not {size}")
    return size


def shifted(
    execution: ExecutionContext, rows: Array, shifts: Array, factors: Array, owners: Array | None = None
) -> Array:
    """In float32. With `owners`, the shifts and factors have a row for each."""
    ids = Buffer(np.zeros(len(rows), np.int64) if owners is None else owners)
    return computed(execution, "shift", rows.shape, np.float32, rows, ids, *np.atleast_2d(shifts, factors))


def rounded(execution: ExecutionContext, rows: Array, peaks: Array, largest: float, *, is_away: bool = False) -> Array:
    return computed(execution, "round", rows.shape, np.int8, rows, peaks, largest, int(is_away))


def computed(
    execution: ExecutionContext, function: str, shape: tuple[int, ...], dtype: Any, *inputs: Array | Argument
) -> Array:
    """The result of a function of the serving module, which takes arrays in float32."""
    result = empty(shape, dtype)
    if result.size:
        operands = (Buffer(aligned(each, np.float32)) if isinstance(each, np.ndarray) else each for each in inputs)
        execution.call("serving", function, *operands, Buffer(result))
    return result
