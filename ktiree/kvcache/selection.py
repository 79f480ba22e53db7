"""Has the modules summarize blocks and pick among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.paged_cache import AnchorKind, PagedCache
from ktiree.kvcache.sparse import Selections, Sparse, stream_count, tail_page
from ktiree.layouts import BLOCK_TOKENS
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext

_SPACED, _IMPORTANT, _EXTREME = range(3)  # As summaries.mlir numbers them.


class Span(NamedTuple):
    """A sequence's queries in a batch, and the page at which its tail begins."""

    first: int
    queries: int
    tail: int


def search_operands(
    execution: ExecutionContext, cache: PagedCache, sparse: Sparse, layers: range, tables: Array, spans: Sequence[Span]
) -> tuple[Argument, ...]:
    """What a module needs to select in `layers`. It first renews the anchors that are out of date."""
    kind = _anchor_kind(sparse)
    anchors = cache.anchors(kind)
    blocks = np.concatenate(
        [table[sparse.initial : span.tail] for table, span in zip(tables, spans, strict=True) if span.queries]
    )
    if not anchors.fresh[layers.start : layers.stop].take(blocks, axis=1).all():
        blocks = np.unique(blocks)
        rows, columns = np.nonzero(~anchors.fresh[layers.start : layers.stop, blocks])
        stale = rows + layers.start, blocks[columns]
        method = _IMPORTANT if kind.by_importance else _SPACED if kind.keys else _EXTREME
        sizes, pairs = (cache.format.key_dim, cache.format.value_dim), Buffer(np.stack(stale, axis=1))
        execution.call(
            "attention",
            "refresh",
            anchors.values,
            *cache.operands,
            *sizes,
            cache.importance,
            pairs,
            method,
            kind.keys or 1,
        )
        anchors.fresh[stale] = True
    streams = stream_count(sparse, cache.kv_heads, cache.query_heads)
    return anchors.values, Buffer(np.array(spans, np.int64)), streams, sparse.initial, sparse.initial + sparse.pick


def dense_operands(cache: PagedCache, sparse: Sparse, sequences: int) -> tuple[Argument, ...]:
    """As `search_operands`, but all pages are the tail."""
    return cache.anchors(_anchor_kind(sparse)).values, Buffer(np.zeros((sequences, 3), np.int64)), 1, 0, 0


class Choice:
    """The pages that each sequence of one call attends to: newly picked, stored, or all of them."""

    def __init__(
        self,
        cache: PagedCache,
        sparse: Sparse,
        layer: int,
        selections: Sequence[Selections],
        lengths: Sequence[int],
        counts: Sequence[int],
    ) -> None:
        self._cache, self._sparse, self._layer, self._selections, self._counts = (
            cache,
            sparse,
            layer,
            selections,
            counts,
        )
        self._spans: dict[int, Span] = {}
        self._chosen: dict[int, Array] = {}
        kept, first, self.reach = sparse.initial + sparse.pick, 0, 1
        for index, (own, length, count) in enumerate(zip(selections, lengths, counts, strict=True)):
            tail = kept
            if not own.is_due(layer) and (stored := own.stored(layer)) is not None:
                self._chosen[index], tail = stored, int(stored[0, -1])
            elif count and own.is_due(layer) and (page := tail_page(sparse, length)):
                self._spans[index], tail = Span(first, count, page), page
            first, self.reach = first + count, max(self.reach, blocks_for(length) - tail + kept)
        self._shape = stream_count(sparse, cache.kv_heads, cache.query_heads), kept + 1

    @property
    def is_all_new(self) -> bool:
        return len(self._spans) == len(self._counts)

    def picking(self, execution: ExecutionContext, tables: Array) -> tuple[Argument, ...]:
        """The last operands of a call that makes the new selections, from those sequences' tables."""
        layers, spans = range(self._layer, self._layer + 1), list(self._spans.values())
        picked = Buffer(empty((len(spans), *self._shape), np.int64))
        self._chosen.update(zip(self._spans, picked.array, strict=True))
        return *search_operands(execution, self._cache, self._sparse, layers, tables, spans), picked

    def pick(self, execution: ExecutionContext, queries: Array, tables: Array) -> Buffer | None:
        """Every sequence's selection, or None if all are dense."""
        if self._spans:
            own = tables[list(self._spans)]
            operands = Buffer(aligned(queries, np.float32)), self._layer, Buffer(own), *self.picking(execution, own)
            execution.call("attention", "pick", *operands)
        if not self._chosen:
            return None
        batch = Buffer(empty((len(self._counts), *self._shape), np.int64))
        for index, row in enumerate(batch.array):
            row[...] = self._chosen[index] if index in self._chosen else np.arange(self._shape[1])
        return batch

    def record(self) -> None:
        for index, (own, count) in enumerate(zip(self._selections, self._counts, strict=True)):
            if count:
                own.record(self._layer, self._chosen.get(index))


def _anchor_kind(sparse: Sparse) -> AnchorKind:
    keys = {"fixed": sparse.anchor_keys, "dynamic": sparse.anchor_keys, "block_mean": BLOCK_TOKENS}.get(sparse.anchor)
    return AnchorKind(keys, sparse.anchor == "dynamic", 2 if sparse.anchor == "quest" else 1)
