"""One sequence of a KV cache."""

import os
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError, CacheFullError, Error
from ktiree.kvcache import dump
from ktiree.kvcache.block_tables import Table, blocks_for, new_table, stacked
from ktiree.kvcache.paged_cache import EVERY_LAYER, PagedCache
from ktiree.kvcache.sparse import Selections, Sparse
from ktiree.layouts import BLOCK_TOKENS
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned
from ktiree.runtime.closing import Closing

if TYPE_CHECKING:
    from ktiree.ops.kv_cache import KVCache

CHUNK_TOKENS = 1024


class Sequence(Closing):
    """The tokens of one sequence in a `KVCache`. Each layer is appended to on its own."""

    def __init__(self, cache: "KVCache", table: Table, lengths: list[int], *, is_lent: bool = False) -> None:
        self._cache, self._table, self._lengths, self._is_lent = cache, table, lengths, is_lent
        self._selections: Selections | None = None
        # The collector can run in the middle of another call, so it only queues the blocks for release.
        self._release = weakref.finalize(self, cache._abandoned.append, (table, is_lent))
        self._release.atexit = False

    def length(self, layer: int = 0) -> int:
        """How many tokens `layer` holds."""
        return self._lengths[arguments.integer("layer", layer, 0, len(self._lengths) - 1)]

    def append(self, layer: int, keys: Any, values: Any) -> None:
        """Stores keys [T, kv_heads, head_dim], already rotated, and values [T, kv_heads, value_dim]."""
        self._append(layer, keys, values, are_codes=False)

    def attend(
        self,
        layer: int,
        queries: Any,
        *,
        scale: float | None = None,
        causal: bool = True,
        return_lse: bool = False,
        sparse: Sparse | None = None,
    ) -> Any:
        """As `KVCache.attend`, for queries [T, query_heads, head_dim], which are the last T positions."""
        counts = arrays.as_array("queries", queries).shape[:1]
        return self._cache.attend(
            layer, [self], queries, counts=counts, scale=scale, causal=causal, return_lse=return_lse, sparse=sparse
        )

    def sparsity(
        self, layer: int, queries: Any, sparse: Sparse, *, scale: float | None = None, causal: bool = True
    ) -> Any:
        """The share [T, query_heads] of dense attention that falls in the blocks that `attend` would use now."""
        with self._cache._lock:
            remembered = self._selections and self._selections.copy()
            kept, whole = (
                np.asarray(self.attend(layer, queries, scale=scale, causal=causal, return_lse=True, sparse=each)[1])
                for each in (sparse, None)
            )
            self._selections = remembered
        with np.errstate(invalid="ignore"):  # An empty sequence loses nothing.
            return arrays.like(np.where(kept == whole, np.float32(1), np.exp(kept - whole)), queries)

    def add_importance(self, layer: int, received: Any) -> None:
        """Adds the attention [N, query_heads] that the first N tokens received to their totals."""
        cache = self._cache
        amounts = arrays.with_shape("received", arrays.floats("received", received), ("N", cache._query_heads))
        with cache._lock:
            if len(amounts) > (length := self.length(layer)):
                raise ArgumentError(f"received has {len(amounts)} tokens, but layer {layer} holds only {length}")
            pages, blocks = self._own_importance(layer, len(amounts))
            padded = np.pad(amounts.astype(np.float32), [(0, -len(amounts) % BLOCK_TOKENS), (0, 0)])
            pages.importance.array[layer, blocks] += padded.reshape(-1, BLOCK_TOKENS, cache._query_heads).swapaxes(1, 2)

    def importance(self, layer: int) -> Array:
        """The float32 totals [T, query_heads]."""
        with self._cache._lock:
            pages, length = self._open_pages(), self.length(layer)
            by_block = pages.importance.array[layer, self._table[: blocks_for(length)]]
        return np.asarray(by_block.swapaxes(1, 2).reshape(-1, pages.query_heads)[:length])

    def clear_importance(self) -> None:
        """Sets the totals of every layer to zero."""
        with self._cache._lock:
            if self._open_pages().tracks_importance:
                pages, blocks = self._own_importance(EVERY_LAYER, max(self._lengths))
                pages.importance.array[:, blocks] = 0

    def read(self, layer: int) -> tuple[Array, Array]:
        """The keys and values that attention uses, as float32 [T, kv_heads, channels]."""
        with self._cache._lock:
            pages, length = self._open_pages(), self.length(layer)
            keys, values = pages.format.decode(pages.pages.array[layer, self._table[: blocks_for(length)]])
        return keys[:length], values[:length]

    def save(self, path: str | os.PathLike[str], *, model: str | None = None) -> None:
        """Writes a file for `KVCache.load`, which must be given the same name for the `model`."""
        with self._cache._lock:
            pages = self._open_pages()
            saved = dump.Saved(self._table, self._lengths, [], self._selections, pages.tracks_importance)
            dump.save(path, pages, saved, checked_name(model))

    def clear(self) -> None:
        """Empties the sequence, and overwrites the blocks that it does not share with zeros."""
        with self._cache._lock:
            pages = self._open_pages()
            own = new_table(block for block in self._table if not pages.pool.is_shared(block))
            pages.pages.array[:, own] = 0
            pages.replace(EVERY_LAYER, own, 0, BLOCK_TOKENS * len(own))
            self.truncate(0)

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens, in every layer."""
        with self._cache._lock:
            pages = self._open_pages()
            length = arguments.integer("length", length, 0, max(self._lengths))
            if length < max(self._lengths):
                self._selections = None
            self._lengths = [min(length, held) for held in self._lengths]
            if not self._is_lent:
                pages.pool.truncate(self._table, length)

    def fork(self) -> "Sequence":
        """A sequence with the same tokens. The two share blocks until one of them writes."""
        if self._is_lent:
            raise ArgumentError("a sequence with the caller's own blocks is forked by naming those blocks in another")
        with self._cache._lock:
            fork = Sequence(self._cache, self._open_pages().pool.share(self._table), list(self._lengths))
            fork._selections = self._selections and self._selections.copy()
            return fork

    def close(self) -> None:
        """Returns the blocks to the cache, as dropping the sequence also does."""
        with self._cache._lock:
            self._release()

    def _append(self, layer: int, keys: Any, values: Any, *, are_codes: bool) -> None:
        cache = self._cache
        layer = arguments.integer("layer", layer, 0, cache._layers - 1)
        new_keys = arrays.activations("keys", keys, "T", cache._kv_heads, cache._head_dim)
        new_values = arrays.activations("values", values, len(new_keys), cache._kv_heads, cache._value_dim)
        dtype = new_keys.dtype if new_keys.dtype == new_values.dtype else np.dtype(np.float32)
        with cache._lock:
            pages = self._open_pages()
            start, end = self._lengths[layer], self._lengths[layer] + len(new_keys)
            if start == end:
                return
            if not self._is_lent:
                pages.make_writable(self._table, start, end)
            elif end > BLOCK_TOKENS * len(self._table):
                raise CacheFullError(f"the sequence's own {len(self._table)} blocks cannot hold {end} tokens")
            pages.replace(layer, self._table, start, end)
            positions, tables = np.arange(start, end), stacked([self._table])
            for first in range(0, len(new_keys), CHUNK_TOKENS):
                chunk = slice(first, first + CHUNK_TOKENS)
                inputs = Buffer(aligned(new_keys[chunk], dtype)), Buffer(aligned(new_values[chunk], dtype))
                batch = pages.batch(np.zeros_like(positions[chunk]), positions[chunk], tables)
                function = f"store_{FLOAT_NAMES[dtype]}"
                cache._execution.call("attention", function, *inputs, *pages.operands, layer, *batch, int(are_codes))
            self._lengths[layer] = end

    def _take_back(self, layer: int, length: int) -> None:
        self._lengths[layer] = length
        self.truncate(max(self._lengths))

    def _open_pages(self) -> PagedCache:
        if not self._release.alive:
            raise Error("this sequence is closed")
        return self._cache._open_pages()

    def _own_importance(self, layers: int | slice, tokens: int) -> tuple[PagedCache, Table]:
        """Prepares for a change to the first tokens' totals, and gives their blocks."""
        pages = self._open_pages()
        if not self._is_lent:
            pages.make_writable(self._table, 0, tokens)
        pages.tracks_importance = True
        pages.outdate(layers, blocks := self._table[: blocks_for(tokens)], keys_changed=False)
        return pages, blocks

    def _selections_for(self, sparse: Sparse) -> Selections:
        if self._selections is None or self._selections.sparse != sparse:
            self._selections = Selections(sparse, [0] * len(self._lengths))
        return self._selections

    def _positions(self, layer: int, count: int, causal: bool) -> Any:
        self._open_pages()
        length = self._lengths[layer]
        if not causal:
            return np.full(count, length - 1)
        if count > length:
            raise ArgumentError(
                f"there are {count} queries, but layer {layer} holds only {length} tokens; append first"
            )
        return np.arange(length - count, length)


def checked_name(model: object) -> str | None:
    if model is None or isinstance(model, str):
        return model
    raise ArgumentError(f"model must be a string, not {type(model).__name__}")
