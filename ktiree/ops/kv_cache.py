"""A paged KV cache, its sequences, and attention over them."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError, Error
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer, aligned, empty, is_aligned
from ktiree.runtime.closing import Closing
from ktiree.runtime.paged_cache import PagedCache, attention_chunk
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Runtime, kernels_of

_CHUNK_TOKENS = 1024
_MOST = 4096  # Layers, heads or channels.


class KVCache(Closing):
    """Keys and values for any number of sequences, which share `max_tokens` in blocks of 64.

    Memory is taken only as blocks are used. `value_dim` defaults to `head_dim`.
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
        arguments.choice("dtype", dtype, ["f16"])
        if self._query_heads % self._kv_heads:
            raise ArgumentError(f"query_heads ({query_heads}) must be a multiple of kv_heads ({kv_heads})")
        capacity = arguments.integer("max_tokens", max_tokens, 1)
        self._pages: PagedCache | None = PagedCache(
            self._layers, self._kv_heads, self._head_dim, self._value_dim, capacity
        )
        self._abandoned: list[list[int]] = []
        self._lock = Lock()

    def sequence(self) -> "Sequence":
        """Starts an empty sequence."""
        with self._lock:
            self._open_pages()
            return Sequence(self, [], [0] * self._layers)

    def attend(
        self,
        layer: int,
        sequences: Iterable["Sequence"],
        queries: Any,
        *,
        counts: Any = None,
        scale: float | None = None,
    ) -> Any:
        """Causal attention for several sequences, from queries [T, query_heads, head_dim].

        The queries are the last `counts[i]` positions of each sequence in turn; by default one each.
        `scale` defaults to `head_dim ** -0.5`. The result is [T, query_heads, value_dim].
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
        with self._lock:
            pages = self._open_pages()
            spans = [member._last_positions(layer, size) for member, size in zip(members, sizes, strict=True)]
            if not len(heads):
                return arrays.like(result, queries)
            owners, positions = np.repeat(range(len(members)), sizes), np.concatenate(spans)
            step = attention_chunk(self._kernels.target, self._query_heads, int(positions.max()) + 1, _CHUNK_TOKENS)
            for start in range(0, len(heads), step):
                chunk = slice(start, start + step)
                batch = pages.batch(owners[chunk], positions[chunk], [member._table for member in members])
                part = Buffer(result[chunk])
                operands = Buffer(heads[chunk]), pages.keys, pages.values, layer, *batch, scale, self._value_dim, part
                self._kernels.call("attention", f"attend_{FLOAT_NAMES[heads.dtype]}", *operands)
                if not is_aligned(result[chunk]):
                    result[chunk] = part.array
        return arrays.like(result, queries)

    def close(self) -> None:
        """Frees the memory. The cache and its sequences raise an error from then on."""
        with self._lock:
            self._pages = None

    def _open_pages(self) -> PagedCache:
        if self._pages is None:
            raise Error("this KV cache is closed")
        while self._abandoned:
            self._pages.pool.truncate(self._abandoned.pop(), 0)
        return self._pages


class Sequence(Closing):
    """The tokens of one sequence in a `KVCache`. Each layer is appended to on its own."""

    def __init__(self, cache: KVCache, table: list[int], lengths: list[int]) -> None:
        self._cache, self._table, self._lengths = cache, table, lengths
        # The collector can run in the middle of another call, so it only queues the blocks for release.
        self._release = weakref.finalize(self, cache._abandoned.append, table)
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
            pages.make_writable(self._table, start, end)
            positions = np.arange(start, end)
            for first in range(0, len(new_keys), _CHUNK_TOKENS):
                chunk = slice(first, first + _CHUNK_TOKENS)
                inputs = Buffer(aligned(new_keys[chunk], dtype)), Buffer(aligned(new_values[chunk], dtype))
                batch = pages.batch(np.zeros_like(positions[chunk]), positions[chunk], [self._table])
                function = f"store_{FLOAT_NAMES[dtype]}"
                cache._kernels.call("attention", function, *inputs, pages.keys, pages.values, layer, *batch)
            self._lengths[layer] = end

    def attend(self, layer: int, queries: Any, *, scale: float | None = None) -> Any:
        """Causal attention for queries [T, query_heads, head_dim], which are the last T positions."""
        counts = arrays.as_array("queries", queries).shape[:1]
        return self._cache.attend(layer, [self], queries, counts=counts, scale=scale)

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens, in every layer."""
        with self._cache._lock:
            pages = self._open_pages()
            length = arguments.integer("length", length, 0, max(self._lengths))
            self._lengths = [min(length, held) for held in self._lengths]
            pages.pool.truncate(self._table, length)

    def fork(self) -> "Sequence":
        """A sequence with the same tokens. The two share blocks until one of them writes."""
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

    def _last_positions(self, layer: int, count: int) -> Any:
        self._open_pages()
        length = self._lengths[layer]
        if count > length:
            raise ArgumentError(
                f"there are {count} queries, but layer {layer} holds only {length} tokens; append first"
            )
        return np.arange(length - count, length)
