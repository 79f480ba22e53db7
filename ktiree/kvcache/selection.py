"""Block selection for sparse attention: calls the kernels that summarize blocks and pick the top-k."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import AnchorKind, CacheGroup
from ktiree.kvcache.sparse import Sparse, num_selections
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import BLOCK_TOKENS

_SPACED, _IMPORTANT, _EXTREME = range(3)  # As `ukernels/ops/block_summaries.h` numbers them.


class Queries(NamedTuple):
    """One sequence's part of a call. With neither a `tail` nor a `stored` selection, it attends to every page."""

    tokens: int
    length: int  # The sequence's length, including these tokens.
    tail: int | None = None  # If set, it makes a new selection among the pages before this one.
    stored: Array | None = None


class Selection:
    """The pages that the sequences of one call attend to, in a model or in a `KVCache`."""

    def __init__(
        self, execution: ExecutionContext, group: CacheGroup, sparse: Sparse, parts: Sequence[Queries]
    ) -> None:
        self._execution, self._group, self._sparse, self._parts = execution, group, sparse, parts
        self._kept = sparse.initial + sparse.pick
        self._num_selections = num_selections(sparse, group.kv_heads, group.query_heads)
        self._spans = np.zeros((len(parts), 3), np.int64)  # The first query, how many select, and the tail's page.
        first, self.reach = 0, 1  # `reach` is the largest number of pages that one sequence attends to.
        for span, part in zip(self._spans, parts, strict=True):
            span[:] = (first, part.tokens, part.tail) if part.tail else (0, 0, self._kept)
            tail = int(span[2] if part.stored is None else part.stored[0, -1])
            self.reach = max(self.reach, blocks_for(part.length) - tail + self._kept)
            first += part.tokens

    @property
    def is_all_new(self) -> bool:
        return all(part.tail for part in self._parts)

    def operands(self, layers: range, tables: Array) -> dict[str, Argument]:
        """Refreshes stale anchors, and returns a module's arguments for selecting in `layers`, in order."""
        anchors, initial = self._group.anchors(_anchor_kind(self._sparse)).values, self._sparse.initial
        candidates = [table[initial : part.tail] for table, part in zip(tables, self._parts, strict=True) if part.tail]
        if not candidates:  # All pages are then the tail.
            return {"anchors": anchors, "spans": Buffer(0 * self._spans), "streams": 1, "initial": 0, "kept": 0}
        self._refresh_anchors(layers, np.concatenate(candidates))
        spans, streams = Buffer(self._spans), self._num_selections  # `streams` is the module's name for it.
        return {"anchors": anchors, "spans": spans, "streams": streams, "initial": initial, "kept": self._kept}

    def new_pages(self) -> Buffer:
        """Allocates a buffer for every sequence's selection."""
        return Buffer(empty((len(self._parts), self._num_selections, self._kept + 1), np.int64))

    def pick(self, queries: Array, layer: int, tables: Array) -> Buffer | None:
        """Returns every sequence's selection, using a separate kernel call, or None if all attend to every page."""
        if any(part.tail for part in self._parts):
            chosen, search = self.new_pages(), self.operands(range(layer, layer + 1), tables)
            inputs = Buffer(aligned(queries, np.float32)), layer, Buffer(tables)
            self._execution.call("attention", "pick", *inputs, *search.values(), chosen)
        elif any(part.stored is not None for part in self._parts):
            chosen = self.new_pages()
        else:
            return None
        for row, part in zip(chosen.array, self._parts, strict=True):
            if not part.tail:
                row[...] = np.arange(self._kept + 1) if part.stored is None else part.stored
        return chosen

    def _refresh_anchors(self, layers: range, blocks: Array) -> None:
        group, kind = self._group, _anchor_kind(self._sparse)
        anchors = group.anchors(kind)
        if anchors.fresh[layers.start : layers.stop].take(blocks, axis=1).all():
            return
        blocks = np.unique(blocks)
        rows, columns = np.nonzero(~anchors.fresh[layers.start : layers.stop, blocks])
        stale = rows + layers.start, blocks[columns]
        method = _IMPORTANT if kind.by_importance else _SPACED if kind.keys else _EXTREME
        cache = *group.operands, group.format.key_dim, group.format.value_dim, group.importance
        pairs = Buffer(np.stack(stale, axis=1))
        self._execution.call("attention", "refresh", anchors.values, *cache, pairs, method, kind.keys or 1)
        anchors.fresh[stale] = True


def _anchor_kind(sparse: Sparse) -> AnchorKind:
    keys = {"fixed": sparse.anchor_keys, "dynamic": sparse.anchor_keys, "block_mean": BLOCK_TOKENS}.get(sparse.anchor)
    return AnchorKind(keys, sparse.anchor == "dynamic", 2 if sparse.anchor == "quest" else 1)
