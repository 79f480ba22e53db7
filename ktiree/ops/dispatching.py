"""An expert layer as dispatch, FFN and combine, so that rows can be sent to other hosts between the steps."""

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
    """Copies a row of x [T, H] for each route [T, k], sorted by expert, then token, then route.

    Returns the rows, each route's index among them, and the offset of each expert's rows followed by the total. A route
    with an invalid expert id gets no row, and the index -1.
    """
    rows = arrays.activations("x", x, "T", "H")
    ids = aligned(arrays.integers("expert_ids", expert_ids, len(rows), "k"), np.int64)
    experts = arguments.integer("experts", experts, 1, 16 * MAX_EXPERTS)
    routes = np.flatnonzero((ids >= 0) & (ids < experts))
    routes = routes[np.argsort(ids.flat[routes], kind="stable")]
    places = np.full(ids.shape, -1)
    places.flat[routes] = np.arange(len(routes))
    result = gather_rows(x, routes // ids.shape[1], runtime=runtime)
    offsets = np.searchsorted(ids.flat[routes], np.arange(experts + 1))
    return result, arrays.like(places, x), arrays.like(offsets, x)


def expert_ffn(moe: MoE, rows: Any, offsets: Any) -> Any:
    """Runs rows `offsets[e]` to `offsets[e + 1]` through expert e, without applying routing weights."""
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
    """Returns each token's weighted sum of the rows [S, H] at its `places` [T, k]. An invalid index adds nothing."""
    execution, values = execution_of(runtime), arrays.activations("rows", rows, "S", "H")
    where, weights = checked_routes(places, expert_weights, len(arrays.integers("places", places, "T", "k")))
    result = empty((len(where), values.shape[1]), values.dtype)
    if values.size and result.size:
        operands = values, aligned(where, np.int64), aligned(weights, np.float32), result
        execution.call("rows", f"combine_{FLOAT_NAMES[values.dtype]}", *map(Buffer, operands))
    else:
        result[...] = 0
    return arrays.like(result, rows)
