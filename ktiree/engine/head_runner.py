"""Calls the entry points of a model's draft head, and keeps its cache in step with the model's.

The head's keys at place p come from the hidden state at p and the token at p + 1. So its cache lags one token behind:
a step's last hidden state waits for the next token, in the sequence's snapshot or, if it has none, here.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.bundles.modules import ModelModule
from ktiree.engine.step_arguments import Arguments, BatchArguments, Segment, Span
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import Array, ReusableBuffer
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import PADDING

_FEW_TOKENS = 16  # So few are memory-bound, like decoding.


class Chain(NamedTuple):
    """A sequence that has `cached` computed tokens, while its next tokens are drafted one after another."""

    allocation: Allocation
    cached: int
    tokens: list[int]  # The one that the model has sampled since, and then the guesses so far.
    hidden_state: Array  # The model's last, and then the head's own.
    number: int  # Tells it from the other chains that are drafted at the same time.


class HeadRunner:
    """Not thread-safe."""

    def __init__(
        self, model: ModelSpec, compiled: ModelModule, execution: ExecutionContext, cache: CacheManager[CacheGroup]
    ) -> None:
        self._compiled, self._execution, self._cache, self._width = compiled, execution, cache, model.draft_width
        self.has_cache = "draft_store" in compiled.entry_points
        self._states = cache.states.values.array if self.has_cache and cache.states and cache.states.values else None
        # Without states: the position after the first of each sequence's last hidden states, and those.
        self._latest = weakref.WeakKeyDictionary[Allocation, tuple[int, Array]]()
        self._storing, self._drafting = BatchArguments(), BatchArguments()
        self._groups, self._logits = ReusableBuffer(np.int64), ReusableBuffer(np.float32)

    def follow_step(self, segments: Sequence[Segment], hidden_states: Array) -> None:
        """Adds the tokens of a step to the head's cache, given their hidden states."""
        spans, inputs, offset = [], [], 0
        for segment in segments:
            allocation, start, tokens = segment.allocation, segment.start, segment.tokens
            own = hidden_states[offset : (offset := offset + len(tokens))]
            waiting = self._hidden_state_before(allocation, start, segment.slot)
            skipped = int(waiting is None)  # No token precedes it, or the cache has that place already.
            if self.has_cache and len(tokens) > skipped:
                spans.append(Span(allocation, start - 1 + skipped, tokens[skipped:], segment.slots()[2 * skipped :]))
                inputs += [own[:-1]] if waiting is None else [waiting[None].copy(), own[:-1]]
            self._keep(segment, own)
        if spans:
            arguments = self._storing.pack(spans, self._cache)
            arguments["hidden_states"] = rows = self._storing.floats("inputs", sum(map(len, inputs)), self._width)
            np.concatenate(inputs, out=rows.array)
            self._call("draft_store", arguments, len(rows.array))

    def begin(self, allocation: Allocation, cached: int, token: int, number: int) -> Chain:
        """Starts to draft after a step, which must have given logits for the last of the `cached` tokens."""
        hidden_state = self._hidden_state_before(allocation, cached, allocation.snapshots.get(cached, 0))
        assert hidden_state is not None
        return Chain(allocation, cached, [token], hidden_state, number)

    def place_of(self, chain: Chain) -> int:
        """Returns the place in the cache that the chain's next call reads up to, and that it may write."""
        return chain.cached - 1 + (len(chain.tokens) - 1 if self.has_cache else 0)

    def run(self, chains: Sequence[Chain], groups: Array) -> tuple[Array, Array]:
        """Returns the logits of these groups of tokens, valid until the next call, and the next hidden states."""
        spans = [Span(each.allocation, self.place_of(each), each.tokens[-1:], self._slots(each)) for each in chains]
        inputs, outputs = (self._drafting.floats(name, len(chains), self._width) for name in ("inputs", "outputs"))
        np.stack([chain.hidden_state for chain in chains], out=inputs.array)
        logits = self._logits.with_shape((len(chains), PADDING * len(groups)))
        arguments = self._drafting.pack(spans, self._cache)
        arguments |= {"hidden_states": inputs, "next_hidden_states": outputs}
        arguments |= {"vocab_groups": self._groups.holding(groups), "draft_logits": logits}
        self._call("draft", arguments, len(chains))
        return logits.array, outputs.array.copy()

    def _call(self, name: str, arguments: Arguments, tokens: int) -> None:
        device = self._execution.decoders if tokens <= _FEW_TOKENS else self._execution.workers
        device.call(self._compiled.module, name, *self._compiled.in_order(name, arguments))

    def _slots(self, chain: Chain) -> list[int]:
        if self._states is None or not self._cache.states:
            return []
        own = self._cache.states.capacity + chain.number
        return [chain.allocation.snapshots[chain.cached] if len(chain.tokens) == 1 else own, own]

    def _hidden_state_before(self, allocation: Allocation, position: int, slot: int) -> Array | None:
        if self._states is not None:
            return self._states[slot, -self._width :] if position else None
        if allocation not in self._latest:
            return None
        first, rows = self._latest[allocation]
        return rows[position - first] if 0 <= position - first < len(rows) else None

    def _keep(self, segment: Segment, hidden_states: Array) -> None:
        """Keeps the hidden state before each position from which the sequence may go on."""
        if self._states is None or not self._cache.states:
            rows = hidden_states[-max(segment.rows, 1) :].copy()
            self._latest[segment.allocation] = segment.start + len(segment.tokens) - len(rows) + 1, rows
            return
        for position, slot in segment.allocation.snapshots.items():
            if position > segment.start:
                if position == 1:  # The head has read nothing yet, and so has not written its part.
                    self._states[slot, -self._cache.states.draft_floats :] = 0
                self._states[slot, -self._width :] = hidden_states[position - 1 - segment.start]
