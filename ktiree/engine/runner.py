"""Calls a model's module: once for each step, or stage by stage with the routed experts in between."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ktiree.bundles.modules import ModelModule
from ktiree.engine.head_runner import HeadRunner
from ktiree.engine.scratch import max_logit_rows
from ktiree.engine.step_arguments import MAX_KEPT_ROWS, Arguments, Segment, StepArguments
from ktiree.engine.step_size import step_tokens_at
from ktiree.errors import Error
from ktiree.kvcache.block_tables import blocks_for, stacked
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import CacheManager
from ktiree.kvcache.selection import Queries, Selection
from ktiree.kvcache.sparse import Sparse, tail_page
from ktiree.modeling.arguments import group_argument
from ktiree.modeling.contents import Contents
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.device import Call
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import BLOCK_TOKENS

_FEW_TOKENS = 2  # A step this small is memory-bound, like decoding.

# One layer's routed experts, spread over the hosts of an `ExpertGroup`. It takes x, the routes' ids and their weights.
Experts = Callable[[Array, Array, Array], Array]


class _Loaded(NamedTuple):
    """The resources that closing a model frees."""

    compiled: ModelModule
    cache: CacheManager[CacheGroup]
    experts: Sequence[Experts]


class _StageBuffers:
    """The buffers that pass between the stages of a step."""

    def __init__(self, tokens: int, model: ModelSpec) -> None:
        def new(name: str, **dynamic: int) -> Buffer:
            return Buffer(model.step_sizes.zeros(name, dynamic | {"tokens": tokens}))

        self.tokens = tokens
        self.residuals = [new("residual"), new("next_residual")]  # A stage reads one and writes the other.
        self.expert_input, self.expert_output = new("expert_input"), new("expert_output")
        self.arguments: Arguments = {
            "expert_input": self.expert_input,
            "expert_output": self.expert_output,
            "stream_weights": new("stream_weights", residual_streams=model.connection.num_streams),
            "selected": new("selected", index_topk=model.indexer.top_k if model.indexer else 1),
        }
        top_ks = [moe.router.top_k for moe in model.moe_layers.values()]
        routes = {top_k: (new("expert_ids", top_k=top_k), new("expert_weights", top_k=top_k)) for top_k in set(top_ks)}
        self.routes = [routes[top_k] for top_k in top_ks]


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
        self._arguments = StepArguments(self.model, len(execution.whole.masks))
        self.latent_forms = self._arguments.latent_forms
        self._loaded: _Loaded | None = _Loaded(compiled, cache, experts)
        has_head = "draft" in compiled.entry_points
        self.draft_head = HeadRunner(self.model, compiled, execution, cache) if has_head else None
        self._stage_buffers: _StageBuffers | None = None
        self._last_call: Call | None = None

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
        arguments = self._arguments.pack(segments, self.cache)
        for index in range(len(self.cache.groups)) if self.sparse else ():
            arguments |= self._sparse_arguments(index, segments)
        if self._open().experts:
            self._run_stages(sum(len(each.tokens) for each in segments), arguments)
        else:
            call = self.call_for([len(each.tokens) for each in segments], arguments)
            call.device.run(call)
        if self.draft_head and isinstance(hidden_states := arguments["hidden_states"], Buffer):
            self.draft_head.follow_step(segments, hidden_states.array)
        logits = arguments["logits"]
        assert isinstance(logits, Buffer)
        rows = iter([logits]) if len(logits.array) == 1 else map(Buffer, logits.array[:, None])
        return [list(itertools.islice(rows, each.rows)) for each in segments]

    def call_for(self, counts: Sequence[int], arguments: Arguments) -> Call:
        """Returns the call for a step whose sequences have so many tokens. It is the last one, if that is the same."""
        compiled, last = self.compiled, self._last_call
        device = self.execution.decoders if sum(counts) <= _FEW_TOKENS else self.execution.workers
        is_absorbed = "absorbed_step" in compiled.entry_points and not self.latent_forms.expands(max(counts))
        name = "absorbed_step" if is_absorbed else "step"
        ordered = compiled.in_order(name, arguments)
        if not (last and (last.device, last.name, last.arguments) == (device, name, ordered)):
            last = Call(device, compiled.module, name, ordered)
        self._last_call = last if sum(counts) <= MAX_KEPT_ROWS else None
        return last

    def close(self) -> None:
        for group in self._loaded.cache.groups if self._loaded else ():
            group.close()
        self._loaded = self.draft_head = self._stage_buffers = self._last_call = None
        self.execution.release_scratch()

    def _run_stages(self, tokens: int, arguments: Arguments) -> None:
        compiled, _, experts = self._open()
        if self._stage_buffers is None or self._stage_buffers.tokens != tokens:
            self._stage_buffers = _StageBuffers(tokens, self.model)
        buffers = self._stage_buffers
        arguments |= buffers.arguments

        def run(stage: int) -> None:
            name = f"stage_{stage}"
            self.execution.workers.call(compiled.module, name, *compiled.in_order(name, arguments))

        with self.execution.lock:
            for stage, (layer, (ids, weights)) in enumerate(zip(experts, buffers.routes, strict=True)):
                residual = buffers.residuals[stage % 2]
                arguments |= {"next_residual": residual, "expert_ids": ids, "expert_weights": weights}
                run(stage)
                buffers.expert_output.array[...] = layer(buffers.expert_input.array, ids.array, weights.array)
                arguments["residual"] = residual
            run(len(experts))

    def _sparse_arguments(self, index: int, segments: Sequence[Segment]) -> Arguments:
        """Prepares a cache group for the segments' tokens, and returns the arguments for its block selection."""
        sparse, group, parts = self.sparse, self.cache.groups[index], []
        assert sparse
        tables = stacked([each.allocation.tables[index] for each in segments])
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
