"""Calls a model's module: once for each step, or stage by stage with the routed experts in between."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ktiree.bundles.modules import ModelModule
from ktiree.engine.latent_forms import LatentForms
from ktiree.engine.scratch import max_logit_rows
from ktiree.engine.step_size import step_tokens_at
from ktiree.errors import Error
from ktiree.kvcache.block_tables import Table, blocks_for, stacked
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.kvcache.selection import Queries, Selection
from ktiree.kvcache.sparse import Sparse, tail_page
from ktiree.modeling.arguments import StepSizes, group_argument
from ktiree.modeling.contents import Contents
from ktiree.modeling.spec import ModelSpec
from ktiree.ops.gated import PartialSums
from ktiree.ops.packed_batch import PackedBatch
from ktiree.runtime.buffers import Array, Buffer, ReusableBuffer, empty
from ktiree.runtime.chain import Chain
from ktiree.runtime.device import Argument, Call, Device
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.tables.targets import Target

_FEW_TOKENS = 2  # A step this small is memory-bound, like decoding.

Arguments = dict[str, Argument]  # By the names that `ktiree.modeling.arguments` gives them.


class Segment(NamedTuple):
    """One sequence's tokens in a step, from position `start` on. The last `rows` of them need logits."""

    allocation: Allocation
    start: int
    tokens: list[int]
    rows: int
    slot: int  # The state slot with the recurrent state before these tokens.
    is_generated: bool = False  # Only generated tokens use sparse attention.

    def slots(self) -> Array:
        """Returns the state slots that each token reads and writes. It writes the slot of the next snapshot."""
        snapshots = self.allocation.snapshots
        ends = sorted(position for position in snapshots if position > self.start)
        written = np.repeat([snapshots[end] for end in ends], np.diff([self.start, *ends]))
        return np.stack([[self.slot, *written[:-1]], written], axis=1)


class Experts(Protocol):
    """One layer's routed experts, spread over the hosts of an `ExpertGroup`."""

    @property
    def part_count(self) -> int: ...
    def start(self, chain: Chain, x: Buffer, ids: Buffer, weights: Buffer, parts: PartialSums) -> None:
        """Queues the experts on the chain. They write their partial sums before the chain's next call."""


class _Loaded(NamedTuple):
    """The resources that closing a model frees."""

    compiled: ModelModule
    cache: CacheManager[CacheGroup]
    experts: Sequence[Experts]


class _DecodeArguments:
    """The arguments of the `decode` entry point, which are updated in place for each step."""

    def __init__(self, sizes: StepSizes, target: Target, cache: CacheManager[CacheGroup], logits: Buffer) -> None:
        def new(name: str, group: int = 0) -> Buffer:
            buffer = Buffer(np.zeros(sizes.decode_shape(target, name, group), int))
            self.arguments[group_argument(name, group)] = buffer
            return buffer

        self.arguments: Arguments = {"logits": logits, "sequence_starts": Buffer(np.arange(2))}
        token, _, position, slots = map(new, ("tokens", "sequences", "positions", "state_slots"))
        self._layer_tables: list[tuple[Array, Array]] = []  # Each group's tables, and the first block of each layer.
        for index, group in enumerate(cache.groups):
            pages = Buffer(group.pages.array, declared_shape=sizes.decode_shape(target, "pages", index))
            self.arguments[group_argument("pages", index)] = pages
            first_blocks = group.capacity * np.arange(group.layers)[:, None]
            self._layer_tables.append((new("block_tables", index).array, first_blocks))
        if cache.states and cache.states.values:
            self.arguments["states"] = Buffer(
                cache.states.values.array, declared_shape=sizes.decode_shape(target, "states")
            )
        # Assigning a scalar is several times faster through a memoryview than through NumPy.
        views = (each.array.reshape(-1).data.cast("B").cast("q") for each in (token, position, slots))
        self._token, self._position, self._slots = views
        self._held: list[Table] = []

    def update(self, segment: Segment) -> None:
        self._token[0], self._position[0] = segment.tokens[0], segment.start
        if snapshots := segment.allocation.snapshots:
            self._slots[0], self._slots[1] = segment.slot, snapshots[segment.start + 1]
        if segment.allocation.tables != self._held:
            self._held = [table[:] for table in segment.allocation.tables]
            for table, (tables, first_blocks) in zip(self._held, self._layer_tables, strict=True):
                # The module cannot clamp block ids to the cache's size, so expired ones must be valid too.
                tables[:, : len(table)] = np.maximum(table, 0) + first_blocks


class _StageBuffers:
    """The buffers that pass between the stages of a step."""

    def __init__(self, tokens: int, model: ModelSpec, experts: Sequence[Experts]) -> None:
        def new(name: str, **dynamic: int) -> Buffer:
            return Buffer(model.step_sizes.zeros(name, dynamic | {"tokens": tokens}))

        self.tokens = tokens
        self.residuals = [new("residual"), new("next_residual")]  # A stage reads one and writes the other.
        self.expert_input = new("expert_input")
        self.arguments: Arguments = {
            "stream_weights": new("stream_weights", residual_streams=model.connection.num_streams),
            "selected": new("selected", index_topk=model.indexer.top_k if model.indexer else 1),
        }
        top_ks = [moe.router.top_k for moe in model.moe_layers.values()]
        routes = {top_k: (new("expert_ids", top_k=top_k), new("expert_weights", top_k=top_k)) for top_k in set(top_ks)}
        counts = [layer.part_count for layer in experts]
        parts = {count: PartialSums(count, tokens, model.hidden_size) for count in set(counts)}
        self.by_layer = [(*routes[top_k], parts[count]) for top_k, count in zip(top_ks, counts, strict=True)]


class ModelRunner:
    """Runs the compiled forward pass on a packed batch. Not thread-safe."""

    def __init__(
        self,
        contents: Contents,
        compiled: ModelModule,
        experts: Sequence[Experts],
        execution: ExecutionContext,
        cache: CacheManager[CacheGroup],
        sparse: Sparse | None,
        step_tokens: int,
    ) -> None:
        """Takes a module of any target. A staged module needs `experts`, and a sparse one needs `sparse`."""
        self.contents, self.model, self.target = contents, contents.model, compiled.target
        self.execution, self.sparse = execution, sparse
        self.tracks_importance = bool(sparse and sparse.anchor == "dynamic")
        for group in cache.groups:
            group.tracks_importance = self.tracks_importance
        self.max_rows, self.step_tokens = max_logit_rows(self.model), step_tokens
        self.latent_forms = LatentForms(self.model, len(execution.whole.masks))
        self._loaded: _Loaded | None = _Loaded(compiled, cache, experts)
        self._stage_buffers: _StageBuffers | None = None
        self._tokens, self._logits_indices, self._slots, self._starts = (ReusableBuffer(np.int64) for _ in range(4))
        self._logits = Buffer(empty((1, self.model.vocab_size), np.float32))
        self._only_row = [[self._logits]]
        can_decode = "decode" in compiled.entry_points and cache.groups[0].format.dtype == "f16"
        sizes = self.model.step_sizes
        self._decode_arguments = _DecodeArguments(sizes, self.target, cache, self._logits) if can_decode else None

    @property
    def compiled(self) -> ModelModule:
        return self._open().compiled

    @property
    def cache(self) -> CacheManager[CacheGroup]:
        return self._open().cache

    def max_step_tokens(self, length: int) -> int:
        """Returns the token budget of a step whose longest sequence will have this length."""
        if self.target.tuned:
            return step_tokens_at(self.model, self.step_tokens, length)
        return min(group.chunk(self.target, length, self.step_tokens) for group in self.cache.groups)

    def run(self, segments: Sequence[Segment]) -> list[list[Buffer]]:
        """Runs one step. Returns each segment's rows of logits, each [1, vocabulary] and valid until the next step."""
        decoders = self.execution.decoders
        # In `decode`, the workers always spin.
        if self._decode_arguments and decoders.may_spin and len(segments) == 1 and len(segments[0].tokens) == 1:
            self._decode_arguments.update(segments[0])
            self._call(decoders, "decode", self._decode_arguments.arguments)
            return self._only_row if segments[0].rows else [[]]
        packed = PackedBatch([len(each.tokens) for each in segments], [each.start for each in segments])
        logits_indices = packed.last_rows([each.rows for each in segments])
        logits = self._logits
        if len(logits_indices) > 1:
            logits = Buffer(empty((len(logits_indices), self.model.vocab_size), np.float32))
        arguments: Arguments = {
            "tokens": self._tokens.holding(np.array([token for each in segments for token in each.tokens])),
            "logits_indices": self._logits_indices.holding(logits_indices if len(logits_indices) else np.zeros(1, int)),
            "logits": logits,
            **self.latent_forms.arguments(packed),
        }
        for index, group in enumerate(self.cache.groups):
            tables = stacked([each.allocation.tables[index] for each in segments])
            sequences, positions, reached = group.batch(packed.owners, packed.positions, tables)
            arguments |= {
                "sequences": sequences,
                "positions": positions,
                group_argument("cache_type", index): group.format.type_code,
            }
            arguments |= {group_argument("block_tables", index): reached, group_argument("pages", index): group.pages}
            if self.sparse:
                arguments |= self._sparse_arguments(self.sparse, index, segments, tables)
        if (states := self.cache.states) and states.values:
            arguments["states"] = states.values
            arguments["state_slots"] = self._slots.holding(np.concatenate([each.slots() for each in segments]))
            arguments["sequence_starts"] = self._starts.holding(packed.offsets)
        if self._open().experts:
            self.execution.run_chain(lambda chain: self._queue_stages(chain, len(packed.owners), arguments))
        else:
            self._call(decoders if len(packed.owners) <= _FEW_TOKENS else self.execution.workers, "step", arguments)
        rows = map(Buffer, logits.array[:, None])
        return [list(itertools.islice(rows, each.rows)) for each in segments]

    def close(self) -> None:
        for group in self._loaded.cache.groups if self._loaded else ():
            group.close()
        self._loaded = self._stage_buffers = self._decode_arguments = None
        self.execution.release_scratch()

    def _call(self, device: Device, entry_point: str, arguments: Arguments) -> None:
        compiled = self.compiled
        device.call(compiled.module, entry_point, *compiled.in_order(entry_point, arguments))

    def _queue_stages(self, chain: Chain, tokens: int, arguments: Arguments) -> None:
        compiled, _, experts = self._open()
        if self._stage_buffers is None or self._stage_buffers.tokens != tokens:
            self._stage_buffers = _StageBuffers(tokens, self.model, experts)
        buffers = self._stage_buffers
        arguments |= buffers.arguments

        def queue(stage: int) -> None:
            name = f"stage_{stage}"
            chain.then([Call(self.execution.workers, compiled.module, name, compiled.in_order(name, arguments))])

        for stage, (layer, (ids, weights, parts)) in enumerate(zip(experts, buffers.by_layer, strict=True)):
            residual, x = buffers.residuals[stage % 2], buffers.expert_input
            arguments |= {"next_residual": residual, "expert_input": x, "expert_ids": ids, "expert_weights": weights}
            queue(stage)
            layer.start(chain, x, ids, weights, parts)
            arguments |= {"residual": residual, "partial_sums": parts.all}
        queue(len(experts))

    def _sparse_arguments(self, sparse: Sparse, index: int, segments: Sequence[Segment], tables: Array) -> Arguments:
        """Prepares a cache group for the segments' tokens, and returns the arguments for its block selection."""
        group, parts = self.cache.groups[index], []
        for each in segments:
            table, end = each.allocation.tables[index], each.start + len(each.tokens)
            group.invalidate(EVERY_LAYER, table, each.start, end)
            if self.tracks_importance:
                # A block's importance sums over the next block's tokens, so reset it at the first of them.
                first, last = max(blocks_for(each.start) - 1, 0), blocks_for(end) - 1
                group.invalidate(EVERY_LAYER, table, BLOCK_TOKENS * first, BLOCK_TOKENS * last)
            parts.append(Queries(len(each.tokens), end, tail_page(sparse, each.start) if each.is_generated else None))
        selection = Selection(self.execution, group, sparse, parts)
        search = selection.operands(range(group.layers), tables) | {"importance": group.importance}
        own = {group_argument(name, index): search.pop(name) for name in ("anchors", "streams", "importance")}
        num_scoring_tokens = sum(part.tokens for part in parts) if self.tracks_importance else 0
        return search | own | {"reach": selection.reach, "raters": num_scoring_tokens}

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise Error("this model is closed")
        return self._loaded
