"""Per-channel shift and smoothing, the Hadamard transform, and per-row quantization."""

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
    """Returns `(x + shift) * smooth` for x [T, H]. `shift` and `smooth` are each a scalar or [H]."""
    rows = arrays.activations("x", x, "T", "H")
    shifts, factors = (arrays.broadcast_f32(*each, rows.shape[1]) for each in [("shift", shift), ("smooth", smooth)])
    return arrays.like(aligned(shifted(execution_of(runtime), rows, shifts, factors), rows.dtype), x)


@with_batches("x")
def hadamard(x: Any, block: int, *, runtime: Runtime | None = None) -> Any:
    """Returns the unnormalized Walsh-Hadamard transform of x [T, H], in blocks of `block` channels."""
    rows = arrays.activations("x", x, "T", "H")
    block = checked_block(block, rows.shape[1])
    return arrays.like(aligned(hadamard_blocks(execution_of(runtime), rows, block), rows.dtype), x)


@with_batches("x", "scales")
def quantize_rows(
    x: Any, scales: Any = None, *, bits: int = 8, rounding: str = "half_even", runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """Returns int8 codes of x [T, H] and an f32 scale per row, with `x = codes * scale / 127` (7 for 4 bits).

    Args:
        scales: A scalar or [T]. Larger values are clipped. By default, each row's largest magnitude.
        bits: With 4, a byte holds two codes in two's complement, with the even column in the low nibble.
    """
    execution, rows = execution_of(runtime), arrays.activations("x", x, "T", "H")
    if bits not in (4, 8) or rows.shape[1] * bits % 8:
        raise ArgumentError(f"bits must be 8, or 4 with an even number of columns, not {bits!r} with {rows.shape[1]}")
    is_away = arguments.choice("rounding", rounding, _ROUNDINGS) == "half_away"
    if scales is not None:
        peaks = arrays.broadcast_f32("scales", scales, len(rows)).copy()
    elif rows.size:
        peaks = computed(execution, "peaks", rows.shape[:1], np.float32, rows)
    else:
        peaks = np.zeros(len(rows), np.float32)
    codes = rounded(execution, rows, peaks, 127.0 if bits == 8 else 7.0, is_away=is_away)
    if bits == 4:
        codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    return arrays.like(codes, x), arrays.like(peaks, x)


def checked_block(block: object, channels: int) -> int:
    size = arguments.integer("the Hadamard block", block, 1, 4096)
    if size.bit_count() != 1 or channels % size:
        raise ArgumentError(f"the Hadamard block must be a power of two that divides {channels}, not {size}")
    return size


def hadamard_blocks(execution: ExecutionContext, rows: Array, block: int) -> Array:
    blocks = rows.reshape(-1, block)
    return computed(execution, "hadamard", blocks.shape, np.float32, blocks).reshape(rows.shape)


def shifted(
    execution: ExecutionContext, rows: Array, shifts: Array, factors: Array, owners: Array | None = None
) -> Array:
    """Returns `(rows + shifts) * factors` in f32. `owners` selects a row of shifts and factors for each row."""
    ids = Buffer(np.zeros(len(rows), np.int64) if owners is None else owners)
    return computed(execution, "shift", rows.shape, np.float32, rows, ids, *np.atleast_2d(shifts, factors))


def rounded(execution: ExecutionContext, rows: Array, peaks: Array, largest: float, *, is_away: bool = False) -> Array:
    return computed(execution, "round", rows.shape, np.int8, rows, peaks, largest, int(is_away))


def computed(
    execution: ExecutionContext, function: str, shape: tuple[int, ...], dtype: Any, *inputs: Array | Argument
) -> Array:
    """Calls a function of the `serving` module with its array inputs in f32, and returns the result."""
    result = empty(shape, dtype)
    if result.size:
        operands = (Buffer(aligned(each, np.float32)) if isinstance(each, np.ndarray) else each for each in inputs)
        execution.call("serving", function, *operands, Buffer(result))
    return result
