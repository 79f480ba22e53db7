"""Packs the segments of a step into the arguments of a model's entry point.

The workers wait meanwhile. So this uses lists, which are faster than NumPy for a few tokens, and reuses its buffers.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.engine.image_arguments import ImageArguments
from ktiree.engine.latent_forms import LatentForms
from ktiree.engine.prompt_images import PromptImages
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.modeling.arguments import group_argument
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import Buffer, ReusableBuffer, empty
from ktiree.runtime.device import Argument

Arguments = dict[str, Argument]  # By the names that `ktiree.modeling.arguments` gives them.

MAX_KEPT_ROWS = 16  # Larger buffers of logits are not kept for the next step.


class Segment(NamedTuple):
    """One sequence's tokens in a step, from position `start` on. The last `rows` of them need logits."""

    allocation: Allocation
    start: int
    tokens: list[int]
    rows: int
    slot: int  # The state slot with the recurrent state before these tokens.
    is_generated: bool = False  # Only generated tokens use sparse attention.
    images: PromptImages | None = None

    def slots(self) -> list[int]:
        """Returns the state slots that each token reads and writes, in turn. It writes that of the next snapshot."""
        slots: list[int] = []
        slot, position, snapshots = self.slot, self.start, self.allocation.snapshots
        for end in sorted(each for each in snapshots if each > self.start):
            slots += [slot, *[snapshots[end]] * (2 * (end - position) - 1)]
            slot, position = snapshots[end], end
        return slots


class Span(NamedTuple):
    """One sequence's tokens in a call of any entry point, with the state slots that each reads and writes."""

    allocation: Allocation
    start: int
    tokens: list[int]
    slots: list[int]


class BatchArguments:
    """Buffers are valid until the next call, which gets the same ones wherever its sizes are the same."""

    def __init__(self) -> None:
        self._integers = defaultdict[str, ReusableBuffer](lambda: ReusableBuffer(np.int64))
        self._floats: dict[tuple[str, int], Buffer] = {}

    def pack(self, spans: Sequence[Span], cache: CacheManager[CacheGroup], **more: list[int]) -> Arguments:
        """Returns the arguments that locate the tokens in the cache, and buffers of `more` integers."""
        lists: dict[str, list[int]] = {"tokens": [], "sequences": [], "positions": []}
        for index, each in enumerate(spans):
            lists["tokens"] += each.tokens
            lists["sequences"] += [index] * len(each.tokens)
            lists["positions"] += range(each.start, each.start + len(each.tokens))
        arguments: Arguments = {}
        if cache.states and cache.states.values:
            lists["sequence_starts"] = [0, *itertools.accumulate(len(each.tokens) for each in spans)]
            lists["state_slots"] = [slot for each in spans for slot in each.slots]
            arguments["states"] = cache.states.values
        for name, values in (lists | more).items():
            shape = (len(values) // 2, 2) if name in ("state_slots", "expanded_runs") else (len(values),)
            arguments[name] = buffer = self._integers[name].with_shape(shape)
            buffer.array.reshape(-1)[:] = values
        width = blocks_for(max(each.start + len(each.tokens) for each in spans))
        for index, group in enumerate(cache.groups):
            name = group_argument("block_tables", index)
            arguments[name] = tables = self._integers[name].with_shape((len(spans), width))
            for row, each in enumerate(spans):
                own = each.allocation.tables[index][:width]
                tables.array[row, : len(own)] = own
                if len(own) < width:
                    tables.array[row, len(own) :] = 0
            arguments[group_argument("pages", index)] = group.pages
            arguments[group_argument("cache_type", index)] = group.format.type_code
        return arguments

    def floats(self, name: str, rows: int, columns: int) -> Buffer:
        """Returns a buffer to fill. Those of few rows share their memory, as drafts change their number each step."""
        if rows > MAX_KEPT_ROWS:
            return Buffer(empty((rows, columns), np.float32))
        if (name, rows) not in self._floats:
            if (name, MAX_KEPT_ROWS) not in self._floats:
                self._floats[name, MAX_KEPT_ROWS] = Buffer(empty((MAX_KEPT_ROWS, columns), np.float32))
            self._floats.setdefault((name, rows), Buffer(self._floats[name, MAX_KEPT_ROWS].array[:rows]))
        return self._floats[name, rows]


class StepArguments:
    """Packs the arguments of a model's own step."""

    def __init__(self, model: ModelSpec, threads: int) -> None:
        self.latent_forms, self._model, self._batch = LatentForms(model, threads), model, BatchArguments()
        self._images = ImageArguments(inputs) if (inputs := model.step_sizes.images) else None

    def pack(self, segments: Sequence[Segment], cache: CacheManager[CacheGroup]) -> Arguments:
        offsets = [0, *itertools.accumulate(len(each.tokens) for each in segments)]
        wanted = [row for each, end in zip(segments, offsets[1:], strict=True) for row in range(end - each.rows, end)]
        spans = [Span(each.allocation, each.start, each.tokens, each.slots()) for each in segments]
        arguments = self._batch.pack(spans, cache, logits_indices=wanted or [0], **self.latent_forms.arguments(offsets))
        arguments["logits"] = self._batch.floats("logits", len(wanted) or 1, self._model.vocab_size)
        if self._model.draft_head:
            arguments["hidden_states"] = self._batch.floats("hidden_states", offsets[-1], self._model.draft_width)
        if self._images:
            parts = [(range(each.start, each.start + len(each.tokens)), each.images) for each in segments]
            arguments |= self._images.pack(parts)
        return arguments
