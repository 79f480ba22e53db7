"""A paged KV cache, its sequences, and attention over them."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError, CacheFullError, Error
from ktiree.layouts import BLOCK_TOKENS
from ktiree.runtime import arrays, cache_dump
from ktiree.runtime.block_tables import blocks_for
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned, empty, is_aligned
from ktiree.runtime.closing import Closing
from ktiree.runtime.paged_cache import PagedCache
from ktiree.runtime.pages import PageFormat
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Runtime, kernels_of

_CHUNK_TOKENS = 1024
_MOST = 4096  # Layers, heads or channels.


class KVCache(Closing):
    """Keys and values for any number of sequences, which share `max_tokens` in blocks of 64.

    Memory is taken only as blocks are used. `value_dim` defaults to `head_dim`, and `dtype` is "f16", "q8_0" or "q4_0".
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
        runtime: Runtime | None = None,
    ) -> None:
        self._kernels = kernels_of(runtime)
        self._layers = arguments.integer("layers", layers, 1, _MOST)
        self._kv_heads = arguments.integer("kv_heads", kv_heads, 1, _MOST)
        self._query_heads = arguments.integer("query_heads", query_heads, 1, _MOST)
        self._head_dim = arguments.integer("head_dim", head_dim, 1, _MOST)
        self._value_dim = self._head_dim if value_dim is None else arguments.integer("value_dim", value_dim, 1, _MOST)
        if self._query_heads % self._kv_heads:
            raise ArgumentError(f"query_heads ({query_heads}) must be a multiple of kv_heads ({kv_heads})")
        capacity = arguments.integer("max_tokens", max_tokens, 1)
        format = PageFormat(dtype, self._head_dim, self._value_dim)
        self._pages: PagedCache | None = PagedCache(self._layers, self._kv_heads, format, capacity)
        self._abandoned: list[tuple[list[int], bool]] = []
        self._lock = Lock()

    def sequence(self, *, blocks: Any = None, length: int = 0) -> "Sequence":
        """Starts an empty sequence.

        Args:
            blocks: The caller's own block table, which may end in -1s. The sequence keeps to those blocks.
            length: How many tokens those blocks hold already, in every layer.
        """
        with self._lock:
            pool = self._open_pages().pool
            table = [] if blocks is None else arrays.integers("blocks", blocks, "N").tolist()
            while table and table[-1] == -1:
                table.pop()
            length = arguments.integer("length", length, 0, BLOCK_TOKENS * len(table))
            pool.lend(table)
            return Sequence(self, table, [length] * self._layers, is_lent=blocks is not None)

    def load(self, path: str | os.PathLike[str], *, model: str | None = None) -> "Sequence":
        """A sequence that was saved from a cache of this shape and type, with the same `model`."""
        with self._lock:
            saved = cache_dump.load(path, self._open_pages(), _checked_name(model))
            return Sequence(self, saved.table, saved.lengths)

    def attend(
        self,
        layer: int,
        sequences: Iterable["Sequence"],
        queries: Any,
        *,
        counts: Any = None,
        scale: float | None = None,
        causal: bool = True,
        return_lse: bool = False,
    ) -> Any:
        """Attention for several sequences, from queries [T, query_heads, head_dim].

        The queries are the last `counts[i]` positions of each sequence in turn; by default one each.
        `scale` defaults to `head_dim ** -0.5`. The result is [T, query_heads, value_dim].

        Args:
            causal: If false, every query sees all of its sequence. An empty one gives zeros.
            return_lse: Also returns the float32 log-sum-exp [T, query_heads] of the scores, for `merge_attention`.
        """
        layer = arguments.integer("layer", layer, 0, self._layers - 1)
        heads = arrays.activations("queries", queries, "T", self._query_heads, self._head_dim)
        scale = self._head_dim**-0.5 if scale is None else arguments.real("scale", scale, 0, 1e30)
        members = list(sequences) if isinstance(sequences, Iterable) else None
        if members is None or not all(isinstance(member, Sequence) and member._cache is self for member in members):
            raise ArgumentError("sequences must be a list of this cache's sequences")
        sizes = [1] * len(members) if counts is None else arrays.integers("counts", counts, len(members)).tolist()
        if sum(sizes) != len(heads) or min(sizes, default=0) < 0:
            raise ArgumentError(f"counts must split the {len(heads)} queries among the sequences, but is {sizes}")

        result = empty((len(heads), self._query_heads, self._value_dim), heads.dtype)
        lse = empty(result.shape[:2], np.float32)
        with self._lock:
            pages = self._open_pages()
            spans = [member._positions(layer, size, causal) for member, size in zip(members, sizes, strict=True)]
            owners, positions = np.repeat(range(len(members)), sizes), np.concatenate([[], *spans]).astype(np.int64)
            step = pages.chunk(
                self._kernels.target, self._query_heads, int(positions.max(initial=0)) + 1, _CHUNK_TOKENS
            )
            for start in range(0, len(heads), step):
                chunk = slice(start, start + step)
                batch = pages.batch(owners[chunk], positions[chunk], [member._table for member in members])
                targets = Buffer(result[chunk]), Buffer(lse[chunk])
                operands = Buffer(heads[chunk]), *pages.operands, layer, *batch, scale, self._value_dim, *targets
                self._kernels.call("attention", f"attend_{FLOAT_NAMES[heads.dtype]}", *operands)
                for whole, target in zip((result, lse), targets, strict=True):
                    if not is_aligned(whole[chunk]):
                        whole[chunk] = target.array
        return (arrays.like(result, queries), arrays.like(lse, queries)) if return_lse else arrays.like(result, queries)

    def close(self) -> None:
        """Frees the memory. The cache and its sequences raise an error from then on."""
        with self._lock:
            self._pages = None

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


class Sequence(Closing):
    """The tokens of one sequence in a `KVCache`. Each layer is appended to on its own."""

    def __init__(self, cache: KVCache, table: list[int], lengths: list[int], *, is_lent: bool = False) -> None:
        self._cache, self._table, self._lengths, self._is_lent = cache, table, lengths, is_lent
        # The collector can run in the middle of another call, so it only queues the blocks for release.
        self._release = weakref.finalize(self, cache._abandoned.append, (table, is_lent))
        self._release.atexit = False

    def length(self, layer: int = 0) -> int:
        """How many tokens `layer` holds."""
        return self._lengths[arguments.integer("layer", layer, 0, len(self._lengths) - 1)]

    def append(self, layer: int, keys: Any, values: Any) -> None:
        """Stores keys [T, kv_heads, head_dim], already rotated, and values [T, kv_heads, value_dim]."""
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
            positions = np.arange(start, end)
            for first in range(0, len(new_keys), _CHUNK_TOKENS):
                chunk = slice(first, first + _CHUNK_TOKENS)
                inputs = Buffer(aligned(new_keys[chunk], dtype)), Buffer(aligned(new_values[chunk], dtype))
                batch = pages.batch(np.zeros_like(positions[chunk]), positions[chunk], [self._table])
                function = f"store_{FLOAT_NAMES[dtype]}"
                cache._kernels.call("attention", function, *inputs, *pages.operands, layer, *batch)
            self._lengths[layer] = end

    def attend(
        self, layer: int, queries: Any, *, scale: float | None = None, causal: bool = True, return_lse: bool = False
    ) -> Any:
        """As `KVCache.attend`, for queries [T, query_heads, head_dim], which are the last T positions."""
        counts = arrays.as_array("queries", queries).shape[:1]
        return self._cache.attend(
            layer, [self], queries, counts=counts, scale=scale, causal=causal, return_lse=return_lse
        )

    def read(self, layer: int) -> tuple[Array, Array]:
        """The keys and values that attention uses, as float32 [T, kv_heads, channels]."""
        with self._cache._lock:
            pages, length = self._open_pages(), self.length(layer)
            keys, values = pages.format.decode(pages.pages.array[layer, self._table[: blocks_for(length)]])
        return keys[:length], values[:length]

    def save(self, path: str | os.PathLike[str], *, model: str | None = None) -> None:
        """Writes a file for `KVCache.load`, which must be given the same name for the `model`."""
        with self._cache._lock:
            cache_dump.save(
                path, self._open_pages(), cache_dump.Saved(self._table, self._lengths, []), _checked_name(model)
            )

    def clear(self) -> None:
        """Empties the sequence, and overwrites the blocks that it does not share with zeros."""
        with self._cache._lock:
            pages = self._open_pages()
            pages.pages.array[:, [block for block in self._table if not pages.pool.is_shared(block)]] = 0
            self.truncate(0)

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens, in every layer."""
        with self._cache._lock:
            pages = self._open_pages()
            length = arguments.integer("length", length, 0, max(self._lengths))
            self._lengths = [min(length, held) for held in self._lengths]
            if not self._is_lent:
                pages.pool.truncate(self._table, length)

    def fork(self) -> "Sequence":
        """A sequence with the same tokens. The two share blocks until one of them writes."""
        if self._is_lent:
            raise ArgumentError("a sequence with the caller's own blocks is forked by naming those blocks in another")
        with self._cache._lock:
            return Sequence(self._cache, self._open_pages().pool.share(self._table), list(self._lengths))

    def close(self) -> None:
        """Returns the blocks to the cache, as dropping the sequence also does."""
        with self._cache._lock:
            self._release()

    def _open_pages(self) -> PagedCache:
        if not self._release.alive:
            raise Error("this sequence is closed")
        return self._cache._open_pages()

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


def _checked_name(model: object) -> str | None:
    if model is None or isinstance(model, str):
        return model
    raise ArgumentError(f"model must be a string, not {type(model).__name__}")
