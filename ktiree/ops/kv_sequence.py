"""One sequence of a KV cache."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.kvcache import dump
from ktiree.kvcache.block_tables import Table, blocks_for
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import Allocation
from ktiree.kvcache.sparse import Sparse
from ktiree.ops.kv_store import KVStore, SequenceState
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.closing import Closing
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils import arguments


class Sequence(Closing):
    """The tokens of one sequence in a `KVCache`. Each layer is appended to separately."""

    def __init__(self, store: KVStore, state: SequenceState) -> None:
        self._store, self._state = store, state

    def length(self, layer: int = 0) -> int:
        """Returns how many tokens `layer` holds."""
        return self._state.lengths[arguments.integer("layer", layer, 0, self._store.layers - 1)]

    def append(self, layer: int, keys: Any, values: Any) -> None:
        """Stores keys [T, kv_heads, head_dim], already rotated, and values [T, kv_heads, value_dim]."""
        self._store.append(self._state, layer, keys, values)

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
        """Attends queries [T, query_heads, head_dim] as the last T positions. `KVCache.attend` has the keywords."""
        counts = arrays.as_array("queries", queries).shape[:1]
        return self._store.attend(layer, [self._state], queries, counts, scale, causal, return_lse, sparse)

    def sparsity(
        self, layer: int, queries: Any, sparse: Sparse, *, scale: float | None = None, causal: bool = True
    ) -> Any:
        """Returns the share [T, query_heads] of dense attention's weight in the blocks that `attend` would use now."""
        with self._store.lock:
            trial = Sequence(self._store, self._state_with(self._state.allocation))  # Its selections are dropped.
            kept, whole = (
                np.asarray(trial.attend(layer, queries, scale=scale, causal=causal, return_lse=True, sparse=each)[1])
                for each in (sparse, None)
            )
        with np.errstate(invalid="ignore"):  # An empty sequence loses nothing.
            return arrays.like(np.where(kept == whole, np.float32(1), np.exp(kept - whole)), queries)

    def add_importance(self, layer: int, received: Any) -> None:
        """Adds the attention [N, query_heads] that the first N tokens received to their importance scores."""
        heads = self._store.query_heads
        amounts = arrays.with_shape("received", arrays.floats("received", received), ("N", heads))
        with self._store.lock:
            if len(amounts) > (length := self.length(layer)):
                raise ArgumentError(f"received has {len(amounts)} tokens, but layer {layer} holds only {length}")
            blocks = self._writable_importance(layer, len(amounts))
            padded = np.pad(amounts.astype(np.float32), [(0, -len(amounts) % BLOCK_TOKENS), (0, 0)])
            self._store.group.importance.array[layer, blocks] += padded.reshape(-1, BLOCK_TOKENS, heads).swapaxes(1, 2)

    def importance(self, layer: int) -> Array:
        """Returns the float32 importance scores [T, query_heads]."""
        with self._store.lock:
            table, length = self._state.table, self.length(layer)
            by_block = self._store.group.importance.array[layer, table[: blocks_for(length)]]
        return np.asarray(by_block.swapaxes(1, 2).reshape(-1, self._store.query_heads)[:length])

    def clear_importance(self) -> None:
        """Resets the importance scores of every layer to zero."""
        with self._store.lock:
            group = self._open_group()
            if group.tracks_importance:
                group.importance.array[:, self._writable_importance(EVERY_LAYER, max(self._state.lengths))] = 0

    def read(self, layer: int) -> tuple[Array, Array]:
        """Returns the keys and values that attention uses, as float32 [T, kv_heads, channels]."""
        with self._store.lock:
            group, length = self._open_group(), self.length(layer)
            keys, values = group.format.decode(group.pages.array[layer, self._state.table[: blocks_for(length)]])
        return keys[:length], values[:length]

    def save(self, path: str | os.PathLike[str], *, model: str | None = None) -> None:
        """Writes a file for `KVCache.load`, which must be given the same `model` name."""
        with self._store.lock:
            group, state = self._open_group(), self._state
            saved = dump.Saved(state.allocation, state.lengths, [], state.selections, group.tracks_importance)
            dump.save(path, self._store.manager, saved, checked_name(model))

    def clear(self) -> None:
        """Empties the sequence, and overwrites the blocks that it does not share with zeros."""
        with self._store.lock:
            group = self._open_group()
            (own,) = self._store.manager.unshared(self._state.allocation)
            self.truncate(0)
            group.invalidate(EVERY_LAYER, own, 0, BLOCK_TOKENS * len(own))
            group.pages.array[:, own] = 0

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens, in every layer."""
        with self._store.lock:
            self._open_group()
            state = self._state
            length = arguments.integer("length", length, 0, max(state.lengths))
            if length < max(state.lengths):
                state.selections = None
            state.lengths = [min(length, held) for held in state.lengths]
            self._store.manager.truncate(state.allocation, length)

    def fork(self) -> "Sequence":
        """Returns a sequence with the same tokens. The two share their blocks, copy-on-write."""
        if self._state.allocation.is_external:
            raise ArgumentError("cannot fork a sequence with your own block table; start another with the same blocks")
        with self._store.lock:
            self._open_group()
            allocation = self._store.manager.fork(self._state.allocation, max(self._state.lengths))
            return Sequence(self._store, self._state_with(allocation))

    def close(self) -> None:
        """Returns the blocks to the cache, as dropping the sequence also does."""
        with self._store.lock:
            self._state.is_closed = True
            if not self._store.is_closed:
                self._store.manager.free(self._state.allocation)

    def _open_group(self) -> CacheGroup:
        self._state.require_open()
        return self._store.group

    def _state_with(self, allocation: Allocation) -> SequenceState:
        """Returns a copy of this sequence's state that uses the given blocks."""
        state = self._state
        selections = state.selections and state.selections.copy()
        return SequenceState(allocation, list(state.lengths), selections, state.is_closed)

    def _writable_importance(self, layers: int | slice, tokens: int) -> Table:
        """Makes the importance scores of the first `tokens` writable, and returns their blocks."""
        group = self._open_group()
        self._store.manager.make_writable(self._state.allocation, 0, tokens)
        blocks = self._state.table[: blocks_for(tokens)]
        group.tracks_importance = True
        group.invalidate_anchors(layers, blocks, keys_changed=False)
        return blocks


def states_of(sequences: object, store: KVStore) -> list[SequenceState]:
    """Validates a `sequences` argument, and returns each sequence's state."""
    members = list(sequences) if isinstance(sequences, Iterable) else None
    if members is None or not all(isinstance(member, Sequence) and member._store is store for member in members):
        raise ArgumentError("sequences must be a list of this cache's sequences")
    return [member._state for member in members]


def checked_name(model: object) -> str | None:
    if model is None or isinstance(model, str):
        return model
    raise ArgumentError(f"model must be a string, not {type(model).__name__}")
