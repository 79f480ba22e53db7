"""A paged KV cache, and attention over its sequences."""

import os
from collections.abc import Iterable
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.kvcache import dump
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.pages import PageFormat
from ktiree.kvcache.sparse import Sparse
from ktiree.ops.kv_sequence import Sequence, checked_name, states_of
from ktiree.ops.kv_store import KVStore, SequenceState
from ktiree.runtime import arrays
from ktiree.runtime.closing import Closing
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils import arguments

_MAX_SIZE = 4096  # Of layers, heads or channels.


class KVCache(Closing):
    """A paged KV cache for any number of sequences, which share `max_tokens` in blocks of 64.

    Memory is committed only as blocks are used. `value_dim` defaults to `head_dim`, and `dtype` is "f16", "bf16",
    "q8_0" or "q4_0". `shared` names shared memory for the blocks, which the first cache with that name creates.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        query_heads: int,
        head_dim: int,
        max_tokens: int,
        value_dim: int | None = None,
        dtype: str = "f16",
        shared: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        execution = execution_of(runtime)
        layers = arguments.integer("layers", layers, 1, _MAX_SIZE)
        kv_heads = arguments.integer("kv_heads", kv_heads, 1, _MAX_SIZE)
        query_heads = arguments.integer("query_heads", query_heads, 1, _MAX_SIZE)
        head_dim = arguments.integer("head_dim", head_dim, 1, _MAX_SIZE)
        value_dim = head_dim if value_dim is None else arguments.integer("value_dim", value_dim, 1, _MAX_SIZE)
        if query_heads % kv_heads:
            raise ArgumentError(f"query_heads ({query_heads}) must be a multiple of kv_heads ({kv_heads})")
        max_tokens = arguments.integer("max_tokens", max_tokens, 1)
        group = CacheGroup(layers, kv_heads, query_heads, PageFormat(dtype, head_dim, value_dim), max_tokens, shared)
        self._store = KVStore(group, execution)

    def sequence(self, *, blocks: Any = None, length: int = 0) -> Sequence:
        """Starts an empty sequence.

        Args:
            blocks: The caller's own block table, which may be padded with -1. The sequence uses only those blocks.
            length: How many tokens those blocks already hold, in every layer.
        """
        store = self._store
        with store.lock:
            manager = store.manager
            table = [] if blocks is None else arrays.integers("blocks", blocks, "N").tolist()
            while table and table[-1] == -1:
                table.pop()
            length = arguments.integer("length", length, 0, BLOCK_TOKENS * len(table))
            allocation = manager.allocate() if blocks is None else manager.reserve(table)
            store.group.invalidate_anchors(EVERY_LAYER, allocation.tables[0])  # Another process may have written them.
            return Sequence(store, SequenceState(allocation, [length] * store.layers))

    def load(self, path: str | os.PathLike[str], *, model: str | None = None) -> Sequence:
        """Loads a sequence that was saved from a cache of the same shape and type, with the same `model` name."""
        with self._store.lock:
            wanted = checked_name(model)
            saved = dump.load(path, self._store.manager, lambda name: name == wanted)
            return Sequence(self._store, SequenceState(saved.allocation, saved.lengths, saved.selections))

    def attend(
        self,
        layer: int,
        sequences: Iterable[Sequence],
        queries: Any,
        *,
        counts: Any = None,
        scale: float | None = None,
        causal: bool = True,
        return_lse: bool = False,
        sparse: Sparse | None = None,
    ) -> Any:
        """Computes attention for several sequences, from queries [T, query_heads, head_dim].

        The queries are the last `counts[i]` positions of each sequence in turn; by default one each.
        `scale` defaults to `head_dim ** -0.5`. The result is [T, query_heads, value_dim].

        Args:
            causal: If false, every query sees its whole sequence. An empty sequence gives zeros.
            return_lse: Also returns the float32 log-sum-exp [T, query_heads] of the scores, for `merge_attention`.
            sparse: Attends only to selected blocks. The queries of a sequence select together, by their mean.
        """
        states = states_of(sequences, self._store)
        return self._store.attend(layer, states, queries, counts, scale, causal, return_lse, sparse)

    def close(self) -> None:
        """Frees the memory. The cache and its sequences raise an error from then on."""
        self._store.close()


def store_of(cache: KVCache) -> KVStore:
    return cache._store
