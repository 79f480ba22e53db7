"""The forward pass over a paged cache: one compiled call per step, or its stages with the experts in between."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ktiree.bundles.modules import full_cache_shape
from ktiree.errors import Error
from ktiree.kvcache.block_tables import Table, blocks_for, stacked
from ktiree.kvcache.paged_cache import EVERY_LAYER, PagedCache
from ktiree.kvcache.selection import Span, dense_operands, search_operands
from ktiree.kvcache.sparse import Sparse, tail_page
from ktiree.layouts import BLOCK_TOKENS
from ktiree.modeling.architecture import Architecture
from ktiree.modeling.contents import Contents
from ktiree.ops.gated import PartialSums
from ktiree.ops.packed_batch import PackedBatch
from ktiree.runtime.buffers import Array, Buffer, Staging, empty
from ktiree.runtime.chain import Call, Chain
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module
from ktiree.targets import Target

_CHUNK_TOKENS = 512  # Bounds the scratch memory, and how long Ctrl-C waits.
_MOST_LOGITS = 2**23  # Per step.


class Segment(NamedTuple):
    """Tokens that go on from `start` in the blocks of `table`, of which the last `rows` need logits."""

    table: Table
    start: int
    tokens: list[int]
    rows: int
    is_generated: bool = False  # Only those attend sparsely.


class Experts(Protocol):
    """One layer's routed experts, on shards or on other hosts."""

    @property
    def part_count(self) -> int: ...
    def start(self, chain: Chain, x: Buffer, ids: Buffer, weights: Buffer, parts: PartialSums) -> None:
        """Has the parts of the result written, after what is in the chain and before what follows."""


class _OneToken:
    """The arguments of `decode`, which stay in place from step to step."""

    def __init__(self, cache: PagedCache) -> None:
        shapes = (1,), (1,), (1,), (1, cache.pool.capacity)
        self.buffers = [Buffer(np.zeros(shape, np.int64)) for shape in shapes]
        self._token, _, self._position, self._table = (
            each.array.reshape(-1).data.cast("B").cast("q") for each in self.buffers
        )

    def hold(self, segment: Segment) -> None:
        self._token[0], self._position[0] = segment.tokens[0], segment.start
        self._table[: len(segment.table)] = segment.table


class _Handover:
    """What passes between the stages of a step."""

    def __init__(self, tokens: int, model: Architecture, part_counts: set[int]) -> None:
        self.tokens = tokens
        self.residuals = [Buffer(empty((tokens, model.hidden), np.float32)) for _ in range(2)]  # They take turns.
        routes = tokens, model.experts_per_token
        self.routed = (
            Buffer(empty((tokens, model.hidden), np.float32)),
            Buffer(empty(routes, np.int64)),
            Buffer(empty(routes, np.float32)),
        )
        self.parts = {count: PartialSums(count, tokens, model.hidden) for count in part_counts}


class Decoder:
    """Its steps must take turns."""

    def __init__(
        self,
        contents: Contents,
        module: Module,
        target: Target,
        experts: Sequence[Experts],
        execution: ExecutionContext,
        cache: PagedCache,
        context: int,
        sparse: Sparse | None,
    ) -> None:
        """A staged module comes with `experts`, and a sparse one with `sparse`. It may be of any target."""
        self.contents, self.target, self.execution, self.context = contents, target, execution, context
        model = self.architecture = contents.architecture
        self.sparse, cache.tracks_importance = sparse, bool(sparse and sparse.anchor == "dynamic")
        self.most_rows = max(1, _MOST_LOGITS // model.vocabulary)
        self._loaded: tuple[Module, PagedCache, Sequence[Experts]] | None = module, cache, experts
        self._handover: _Handover | None = None
        is_default = cache.format.dtype == "f16" and cache.pages.array.shape == full_cache_shape(model)
        self._one_token = _OneToken(cache) if is_default and module.exports("decode") else None
        self._ids, self._picks = Staging(np.int64), Staging(np.int64)
        self._logits = Buffer(empty((1, model.vocabulary), np.float32))
        self._only_row = [[Buffer(self._logits.array[0])]]

    @property
    def module(self) -> Module:
        return self._open()[0]

    @property
    def cache(self) -> PagedCache:
        return self._open()[1]

    def most_tokens(self, length: int) -> int:
        """For a step whose longest sequence will have this length."""
        return self.cache.chunk(self.target, length, _CHUNK_TOKENS)

    def run(self, segments: Sequence[Segment]) -> list[list[Buffer]]:
        """One step. The rows of logits that each segment needs are valid until the next."""
        module, cache, experts = self._open()
        if self._one_token and len(segments) == 1 and len(segments[0].tokens) == 1:
            self._one_token.hold(segments[0])
            self.execution.workers.call(module, "decode", *self._one_token.buffers, cache.pages, self._logits)
            return self._only_row if segments[0].rows else [[]]
        packed = PackedBatch([len(each.tokens) for each in segments], [each.start for each in segments])
        ids = self._ids.holding(np.array([token for each in segments for token in each.tokens]))
        tables = stacked([each.table for each in segments])
        batch = cache.batch(packed.owners, packed.positions, tables)
        wanted = packed.last_rows([each.rows for each in segments])
        picks = self._picks.holding(wanted if len(wanted) else np.zeros(1, int))
        logits = (
            self._logits if len(wanted) < 2 else Buffer(empty((len(wanted), self.architecture.vocabulary), np.float32))
        )
        search = self._search(self.sparse, segments, packed, tables) if self.sparse else ()
        if experts:
            self._run_stages(module, experts, ids, (*batch, *cache.operands), (picks, logits), search)
        else:
            self.execution.workers.call(module, "step", ids, *batch, picks, *cache.operands, logits, *search)
        rows = map(Buffer, logits.array)
        return [list(itertools.islice(rows, each.rows)) for each in segments]

    def close(self) -> None:
        if self._loaded:
            self.cache.close()
        self._loaded = self._handover = None

    def _search(
        self, sparse: Sparse, segments: Sequence[Segment], packed: PackedBatch, tables: Array
    ) -> tuple[Argument, ...]:
        """The last operands of a sparse module."""
        cache, kept = self.cache, sparse.initial + sparse.pick
        spans, reach = [], 1
        for each, first in zip(segments, packed.offsets.tolist(), strict=False):
            end = each.start + len(each.tokens)
            cache.replace(EVERY_LAYER, each.table, each.start, end)
            if (
                cache.tracks_importance
            ):  # A block's importance is a sum over the next one's tokens, which starts with the first.
                cache.replace(
                    EVERY_LAYER,
                    each.table,
                    BLOCK_TOKENS * max(blocks_for(each.start) - 1, 0),
                    BLOCK_TOKENS * (blocks_for(end) - 1),
                )
            tail = tail_page(sparse, each.start) if each.is_generated else None
            spans.append(Span(first, 1, tail) if tail else Span(0, 0, kept))
            reach = max(reach, blocks_for(end) + kept - spans[-1].tail)
        if any(span.queries for span in spans):
            search = search_operands(self.execution, cache, sparse, range(cache.layers), tables, spans)
        else:
            search = dense_operands(cache, sparse, len(spans))
        return *search, reach, len(packed.owners) * cache.tracks_importance, cache.importance

    def _run_stages(
        self,
        module: Module,
        experts: Sequence[Experts],
        ids: Buffer,
        paging: Sequence[Argument],
        results: Sequence[Buffer],
        search: Sequence[Argument],
    ) -> None:
        if self._handover is None or self._handover.tokens != len(ids.array):
            self._handover = _Handover(len(ids.array), self.architecture, {layer.part_count for layer in experts})
        handover, workers, inputs = self._handover, self.execution.workers, [ids]
        with self.execution.chain() as chain:
            for stage, layer in enumerate(experts):
                residual, parts = handover.residuals[stage % 2], handover.parts[layer.part_count]
                operands = *inputs, *paging, residual, *handover.routed, *search
                chain.then([Call(workers, module, f"stage_{stage}", operands)])
                layer.start(chain, *handover.routed, parts)
                inputs = [residual, parts.all]
            chain.then([Call(workers, module, f"stage_{len(experts)}", (*inputs, *paging, *results, *search))])

    def _open(self) -> tuple[Module, PagedCache, Sequence[Experts]]:
        if self._loaded is None:
            raise Error("this model is closed")
        return self._loaded
