"""The storage behind a `KVCache` and its sequences: the pages, and the kernel calls that write and read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError, Error
from ktiree.kvcache.block_tables import Table, blocks_for, stacked
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.kvcache.selection import Queries, Selection
from ktiree.kvcache.sparse import SelectionHistory, Sparse, tail_page
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned, empty, is_aligned
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.process import new_lock
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils import arguments

_CHUNK_TOKENS = 1024


@dataclass(eq=False)
class SequenceState:
    """A sequence's blocks and lengths. To survive Ctrl-C, lengths grow after a store and shrink before a free."""

    allocation: Allocation
    lengths: list[int]  # By layer.
    selections: SelectionHistory | None = None
    is_closed: bool = False

    @property
    def table(self) -> Table:
        self.require_open()
        return self.allocation.tables[0]

    def require_open(self) -> None:
        if self.is_closed:
            raise Error("this sequence is closed")


class KVStore:
    """One cache group with a lock. `append` and `attend` validate their arguments, and take the lock."""

    def __init__(self, group: CacheGroup, execution: ExecutionContext) -> None:
        self.execution, self.lock = execution, new_lock()
        self.layers, self.kv_heads, self.query_heads = group.layers, group.kv_heads, group.query_heads
        self.head_dim, self.value_dim = group.format.key_dim, group.format.value_dim
        self._manager: CacheManager[CacheGroup] | None = CacheManager([group])
        self._every_page = Buffer(np.zeros((1, 1, 1), np.int64))

    @property
    def is_closed(self) -> bool:
        return self._manager is None

    @property
    def manager(self) -> CacheManager[CacheGroup]:
        if self._manager is None:
            raise Error("this KV cache is closed")
        return self._manager

    @property
    def group(self) -> CacheGroup:
        return self.manager.groups[0]

    def append(self, sequence: SequenceState, layer: int, keys: Any, values: Any, *, are_codes: bool = False) -> None:
        layer = arguments.integer("layer", layer, 0, self.layers - 1)
        new_keys = arrays.activations("keys", keys, "T", self.kv_heads, self.head_dim)
        new_values = arrays.activations("values", values, len(new_keys), self.kv_heads, self.value_dim)
        dtype = new_keys.dtype if new_keys.dtype == new_values.dtype else np.dtype(np.float32)
        with self.lock:
            table, group = sequence.table, self.group
            start, end = sequence.lengths[layer], sequence.lengths[layer] + len(new_keys)
            if start == end:
                return
            self.manager.make_writable(sequence.allocation, start, end)
            group.invalidate(layer, table, start, end)
            positions, tables, function = np.arange(start, end), stacked([table]), f"store_{FLOAT_NAMES[dtype]}"
            for first in range(0, len(new_keys), _CHUNK_TOKENS):
                chunk = slice(first, first + _CHUNK_TOKENS)
                inputs = Buffer(aligned(new_keys[chunk], dtype)), Buffer(aligned(new_values[chunk], dtype))
                batch = group.batch(np.zeros_like(positions[chunk]), positions[chunk], tables)
                self.execution.call("attention", function, *inputs, *group.operands, layer, *batch, int(are_codes))
            sequence.lengths[layer] = end

    def attend(
        self,
        layer: int,
        sequences: Sequence[SequenceState],
        queries: Any,
        counts: Any,
        scale: float | None,
        causal: bool,
        return_lse: bool,
        sparse: Sparse | None,
    ) -> Any:
        """Implements `KVCache.attend`."""
        layer = arguments.integer("layer", layer, 0, self.layers - 1)
        heads = arrays.activations("queries", queries, "T", self.query_heads, self.head_dim)
        scale = self.head_dim**-0.5 if scale is None else arguments.real("scale", scale, 0, 1e30)
        sizes = [1] * len(sequences) if counts is None else arrays.integers("counts", counts, len(sequences)).tolist()
        if sum(sizes) != len(heads) or min(sizes, default=0) < 0:
            raise ArgumentError(f"counts must split the {len(heads)} queries among the sequences, but is {sizes}")
        if not isinstance(sparse, Sparse | None):
            raise ArgumentError(f"sparse must be a ktiree.ops.Sparse, not {type(sparse).__name__}")

        result = empty((len(heads), self.query_heads, self.value_dim), heads.dtype)
        lse = empty(result.shape[:2], np.float32)
        with self.lock:
            tables, group = stacked([each.table for each in sequences]), self.group
            pairs = list(zip(sequences, sizes, strict=True))
            positions = [_positions(layer, each.lengths[layer], size, causal) for each, size in pairs]
            if len(heads):
                parts = [_queries(each, layer, size, sparse) for each, size in pairs]
                selection = Selection(self.execution, group, sparse, parts) if sparse else None
                chosen = self._attend(layer, tables, positions, heads, scale, selection, (result, lse))
                for each, part, pages in zip(sequences, parts, chosen, strict=False):
                    if sparse and each.selections and part.tokens:
                        each.selections.record(layer, pages if part.tail else part.stored)
        return (arrays.like(result, queries), arrays.like(lse, queries)) if return_lse else arrays.like(result, queries)

    def close(self) -> None:
        with self.lock:
            manager, self._manager = self._manager, None
            if manager:
                manager.groups[0].close()

    def _attend(
        self,
        layer: int,
        tables: Array,
        positions_of_each: list[Array],
        queries: Array,
        scale: float,
        selection: Selection | None,
        results: tuple[Array, Array],
    ) -> Array:
        """Fills `results`, and returns the pages that each sequence attended to."""
        group, positions = self.group, np.concatenate(positions_of_each)
        owners = np.arange(len(tables)).repeat([len(each) for each in positions_of_each])
        reach = selection.reach if selection else max(1, blocks_for(int(positions.max()) + 1))
        step = group.chunk(self.execution.target, reach * BLOCK_TOKENS, _CHUNK_TOKENS)
        function, search = f"attend_{FLOAT_NAMES[queries.dtype]}", {}
        if selection and selection.is_all_new and len(queries) <= step:  # Fused, since a second call slows decoding.
            function, search = f"pick_and_{function}", selection.operands(range(layer, layer + 1), tables)
            chosen = selection.new_pages()
        else:
            chosen = (selection and selection.pick(queries, layer, tables)) or self._every_page
        for start in range(0, len(queries), step):
            chunk = slice(start, start + step)
            batch = group.batch(owners[chunk], positions[chunk], tables)
            targets = [Buffer(whole[chunk]) for whole in results]
            sizes = min(reach, batch[2].array.shape[1]), scale, self.value_dim
            operands = Buffer(queries[chunk]), *group.operands, layer, *batch, *sizes, *targets
            self.execution.call("attention", function, *operands, *search.values(), chosen)
            for whole, target in zip(results, targets, strict=True):
                if not is_aligned(whole[chunk]):
                    whole[chunk] = target.array
        return np.broadcast_to(chosen.array, (len(tables), *chosen.array.shape[1:]))


def _positions(layer: int, length: int, count: int, causal: bool) -> Array:
    if not causal:
        return np.full(count, length - 1)
    if count > length:
        raise ArgumentError(f"there are {count} queries, but layer {layer} holds only {length} tokens; append first")
    return np.arange(length - count, length)


def _queries(sequence: SequenceState, layer: int, count: int, sparse: Sparse | None) -> Queries:
    """Decides whether a sequence makes a new selection in this call, reuses one, or attends densely."""
    length = sequence.lengths[layer]
    if sparse is None:
        return Queries(count, length)
    if sequence.selections is None or sequence.selections.sparse != sparse:
        sequence.selections = SelectionHistory(sparse, [0] * len(sequence.lengths))
    if sequence.selections.is_due(layer):
        return Queries(count, length, tail=tail_page(sparse, length) if count else None)
    return Queries(count, length, stored=sequence.selections.stored(layer))
