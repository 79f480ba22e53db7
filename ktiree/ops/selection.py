"""Has the modules summarize blocks and pick among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.layouts import BLOCK_TOKENS
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.paged_cache import AnchorKind, PagedCache
from ktiree.runtime.runtime import Kernels
from ktiree.runtime.sparse import Sparse, stream_count

_SPACED, _IMPORTANT, _EXTREME = range(3)  # As summaries.mlir numbers them.


class Span(NamedTuple):
    """A sequence's queries in a batch, and the page at which its tail begins."""

    first: int
    queries: int
    tail: int


def search_operands(
    kernels: Kernels, cache: PagedCache, sparse: Sparse, layers: range, tables: Array, spans: Sequence[Span]
) -> tuple[Argument, ...]:
    """What a module needs to select in `layers`. It first renews the anchors that are out of date."""
    kind = _anchor_kind(sparse)
    anchors = cache.anchors(kind)
    blocks = np.concatenate([table[sparse.initial : span.tail] for table, span in zip(tables, spans, strict=True)])
    if not anchors.fresh[layers.start : layers.stop, blocks].all():
        blocks = np.unique(blocks)
        rows, columns = np.nonzero(~anchors.fresh[layers.start : layers.stop, blocks])
        stale = rows + layers.start, blocks[columns]
        method = _IMPORTANT if kind.by_importance else _SPACED if kind.keys else _EXTREME
        sizes, pairs = (cache.format.key_dim, cache.format.value_dim), Buffer(np.stack(stale, axis=1))
        kernels.call(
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


def select(
    kernels: Kernels,
    cache: PagedCache,
    sparse: Sparse,
    layer: int,
    queries: Array,
    tables: Array,
    spans: Sequence[Span],
) -> Array:
    """A selection for each of the sequences."""
    search = search_operands(kernels, cache, sparse, range(layer, layer + 1), tables, spans)
    shape = len(spans), stream_count(sparse, cache.kv_heads, cache.query_heads), sparse.initial + sparse.pick + 1
    chosen = Buffer(empty(shape, np.int64))
    kernels.call("attention", "pick", Buffer(aligned(queries, np.float32)), layer, Buffer(tables), *search, chosen)
    return chosen.array


def _anchor_kind(sparse: Sparse) -> AnchorKind:
    keys = {"fixed": sparse.anchor_keys, "dynamic": sparse.anchor_keys, "block_mean": BLOCK_TOKENS}.get(sparse.anchor)
    return AnchorKind(keys, sparse.anchor == "dynamic", 2 if sparse.anchor == "quest" else 1)
