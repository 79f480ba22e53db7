"""An expert layer in three steps, between which rows can travel to other hosts."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.moe import MoE, checked_routes
from ktiree.ops.packed_batch import gather_rows
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned, empty
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.tables.layouts import MAX_EXPERTS
from ktiree.utils import arguments


def dispatch(x: Any, expert_ids: Any, experts: int, *, runtime: Runtime | None = None) -> tuple[Any, Any, Any]:
    """Copies a row of x [T, H] for each route [T, k], ordered by expert, token and route.

    Returns those rows, the place of each route among them, and each expert's first place followed by their count.
    A route that names no expert gets no row, and the place -1.
    """
    rows = arrays.activations("x", x, "T", "H")
    ids = aligned(arrays.integers("expert_ids", expert_ids, len(rows), "k"), np.int64)
    experts = arguments.integer("experts", experts, 1, 16 * MAX_EXPERTS)
    slots = np.flatnonzero((ids >= 0) & (ids < experts))
    slots = slots[np.argsort(ids.flat[slots], kind="stable")]
    places = np.full(ids.shape, -1)
    places.flat[slots] = np.arange(len(slots))
    result = gather_rows(x, slots // ids.shape[1], runtime=runtime)
    offsets = np.searchsorted(ids.flat[slots], np.arange(experts + 1))
    return result, arrays.like(places, x), arrays.like(offsets, x)


def expert_ffn(moe: MoE, rows: Any, offsets: Any) -> Any:
    """Takes the rows from `offsets[e]` up to `offsets[e + 1]` through expert e, with no weighting."""
    if not isinstance(moe, MoE):
        raise ArgumentError(f"moe must be a ktiree.MoE, not {type(moe).__name__}")
    count = len(arrays.activations("rows", rows, "S", moe._hidden))
    return moe(rows, experts_of_rows(offsets, moe._experts, count)[:, None], np.ones((count, 1), np.float32))


def experts_of_rows(offsets: Any, experts: int, rows: int) -> Array:
    starts = arrays.integers("offsets", offsets, experts + 1).astype(np.int64)
    if starts[0] != 0 or starts[-1] != rows or (starts[1:] < starts[:-1]).any():
        raise ArgumentError(f"offsets must rise from 0 to the {rows} rows")
    return np.repeat(np.arange(experts), np.diff(starts))


def combine(rows: Any, places: Any, expert_weights: Any, *, runtime: Runtime | None = None) -> Any:
    """Each token's weighted sum of the rows [S, H] at its places [T, k]. A place that is no row adds nothing."""
    execution, values = execution_of(runtime), arrays.activations("rows", rows, "S", "H")
    where, weights = checked_routes(places, expert_weights, len(arrays.integers("places", places, "T", "k")))
    result = empty((len(where), values.shape[1]), values.dtype)
    if values.size and result.size:
        operands = values, aligned(where, np.int64), aligned(weights, np.float32), result
        execution.call("rows", f"combine_{FLOAT_NAMES[values.dtype]}", *map(Buffer, operands))
    else:
        result[...] = 0
    return arrays.like(result, rows)
