"""A paged KV cache, and attention over its sequences."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError, Error
from ktiree.kvcache import dump
from ktiree.kvcache.block_tables import Table, blocks_for, stacked
from ktiree.kvcache.paged_cache import EVERY_LAYER, PagedCache
from ktiree.kvcache.pages import PageFormat
from ktiree.kvcache.selection import Choice
from ktiree.kvcache.sparse import Sparse
from ktiree.layouts import BLOCK_TOKENS
from ktiree.ops.kv_sequence import CHUNK_TOKENS, Sequence, checked_name
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, empty, is_aligned
from ktiree.runtime.closing import Closing
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Runtime, execution_of

_MOST = 4096  # Layers, heads or channels.


class KVCache(Closing):
    """Keys and values for any number of sequences, which share `max_tokens` in blocks of 64.

    Memory is taken only as blocks are used. `value_dim` defaults to `head_dim`, and `dtype` is "f16", "q8_0" or "q4_0".
    `shared` names shared memory to keep them in, which the first cache to name it creates.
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
        self._execution = execution_of(runtime)
        self._layers = arguments.integer("layers", layers, 1, _MOST)
        self._kv_heads = arguments.integer("kv_heads", kv_heads, 1, _MOST)
        self._query_heads = arguments.integer("query_heads", query_heads, 1, _MOST)
        self._head_dim = arguments.integer("head_dim", head_dim, 1, _MOST)
        self._value_dim = self._head_dim if value_dim is None else arguments.integer("value_dim", value_dim, 1, _MOST)
        if self._query_heads % self._kv_heads:
            raise ArgumentError(f"query_heads ({query_heads}) must be a multiple of kv_heads ({kv_heads})")
        capacity = arguments.integer("max_tokens", max_tokens, 1)
        format = PageFormat(dtype, self._head_dim, self._value_dim)
        self._pages: PagedCache | None = PagedCache(
            self._layers, self._kv_heads, self._query_heads, format, capacity, shared
        )
        self._every_page = Buffer(np.zeros((1, 1, 1), np.int64))
        self._abandoned: list[tuple[Table, bool]] = []
        self._lock = Lock()

    def sequence(self, *, blocks: Any = None, length: int = 0) -> Sequence:
        """Starts an empty sequence.

        Args:
            blocks: The caller's own block table, which may end in -1s. The sequence keeps to those blocks.
            length: How many tokens those blocks hold already, in every layer.
        """
        with self._lock:
            pages = self._open_pages()
            table = [] if blocks is None else arrays.integers("blocks", blocks, "N").tolist()
            while table and table[-1] == -1:
                table.pop()
            length = arguments.integer("length", length, 0, BLOCK_TOKENS * len(table))
            pages.outdate(EVERY_LAYER, own := pages.pool.lend(table))  # Another process may have written them.
            return Sequence(self, own, [length] * self._layers, is_lent=blocks is not None)

    def load(self, path: str | os.PathLike[str], *, model: str | None = None) -> Sequence:
        """A sequence that was saved from a cache of this shape and type, with the same `model`."""
        with self._lock:
            saved = dump.load(path, self._open_pages(), checked_name(model))
            sequence = Sequence(self, saved.table, saved.lengths)
            sequence._selections = saved.selections
            return sequence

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
        """Attention for several sequences, from queries [T, query_heads, head_dim].

        The queries are the last `counts[i]` positions of each sequence in turn; by default one each.
        `scale` defaults to `head_dim ** -0.5`. The result is [T, query_heads, value_dim].

        Args:
            causal: If false, every query sees all of its sequence. An empty one gives zeros.
            return_lse: Also returns the float32 log-sum-exp [T, query_heads] of the scores, for `merge_attention`.
            sparse: Attends only to selected blocks. The queries of a sequence select together, by their mean.
        """
        layer = arguments.integer("layer", layer, 0, self._layers - 1)
        heads = arrays.activations("queries", queries, "T", self._query_heads, self._head_dim)
        scale = self._head_dim**-0.5 if scale is None else arguments.real("scale", scale, 0, 1e30)
        members = self._own_sequences(sequences)
        sizes = [1] * len(members) if counts is None else arrays.integers("counts", counts, len(members)).tolist()
        if sum(sizes) != len(heads) or min(sizes, default=0) < 0:
            raise ArgumentError(f"counts must split the {len(heads)} queries among the sequences, but is {sizes}")
        if not isinstance(sparse, Sparse | None):
            raise ArgumentError(f"sparse must be a ktiree.ops.Sparse, not {type(sparse).__name__}")

        result = empty((len(heads), self._query_heads, self._value_dim), heads.dtype)
        lse = empty(result.shape[:2], np.float32)
        with self._lock:
            pages = self._open_pages()
            spans = [member._positions(layer, size, causal) for member, size in zip(members, sizes, strict=True)]
            if len(heads):
                self._attend(pages, layer, members, spans, heads, scale, sparse, (result, lse))
        return (arrays.like(result, queries), arrays.like(lse, queries)) if return_lse else arrays.like(result, queries)

    def close(self) -> None:
        """Frees the memory. The cache and its sequences raise an error from then on."""
        with self._lock:
            if self._pages:
                self._pages.close()
            self._pages = None

    def _attend(
        self,
        pages: PagedCache,
        layer: int,
        members: list[Sequence],
        spans: list[Array],
        queries: Array,
        scale: float,
        sparse: Sparse | None,
        results: tuple[Array, Array],
    ) -> None:
        counts, lengths = [len(span) for span in spans], [member._lengths[layer] for member in members]
        owners, positions = np.arange(len(members)).repeat(counts), np.concatenate(spans)
        tables = stacked([member._table for member in members])
        choice = sparse and Choice(
            pages, sparse, layer, [each._selections_for(sparse) for each in members], lengths, counts
        )
        reach = choice.reach if choice else max(1, blocks_for(max(lengths)))
        step = pages.chunk(self._execution.target, reach * BLOCK_TOKENS, CHUNK_TOKENS)
        function = f"attend_{FLOAT_NAMES[queries.dtype]}"
        if choice and choice.is_all_new and len(queries) <= step:  # Decoding, where a second call would show.
            function, selection = f"pick_and_{function}", choice.picking(self._execution, tables)
        else:
            selection = ((choice and choice.pick(self._execution, queries, tables)) or self._every_page,)
        for start in range(0, len(queries), step):
            chunk = slice(start, start + step)
            batch = pages.batch(owners[chunk], positions[chunk], tables)
            targets = [Buffer(whole[chunk]) for whole in results]
            sizes = min(reach, batch[2].array.shape[1]), scale, self._value_dim
            operands = Buffer(queries[chunk]), *pages.operands, layer, *batch, *sizes, *targets, *selection
            self._execution.call("attention", function, *operands)
            for whole, target in zip(results, targets, strict=True):
                if not is_aligned(whole[chunk]):
                    whole[chunk] = target.array
        if choice:
            choice.record()

    def _own_sequences(self, sequences: object) -> list[Sequence]:
        members = list(sequences) if isinstance(sequences, Iterable) else None
        if members is None or not all(isinstance(member, Sequence) and member._cache is self for member in members):
            raise ArgumentError("sequences must be a list of this cache's sequences")
        return members

    def _open_pages(self) -> PagedCache:
        if self._pages is None:
            raise Error("this KV cache is closed")
        while self._abandoned:
            table, is_lent = self._abandoned.pop()
            if is_lent:
                self._pages.pool.take_back(table)
            else:
                self._pages.pool.truncate(table, 0)
        return self._pages
