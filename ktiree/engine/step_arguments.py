"""Packs the segments of a step into the arguments of a model's entry point.

The workers wait meanwhile. So this uses lists, which are faster than NumPy for a few tokens, and reuses its buffers.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.engine.latent_forms import LatentForms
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

    def slots(self) -> list[int]:
        """Returns the state slots that each token reads and writes, in turn. It writes that of the next snapshot."""
        slots: list[int] = []
        slot, position, snapshots = self.slot, self.start, self.allocation.snapshots
        for end in sorted(each for each in snapshots if each > self.start):
            slots += [slot, *[snapshots[end]] * (2 * (end - position) - 1)]
            slot, position = snapshots[end], end
        return slots


class StepArguments:
    """Buffers are valid until the next step, which gets the same ones wherever its sizes are the same."""

    def __init__(self, model: ModelSpec, threads: int) -> None:
        self.latent_forms, self._vocab_size = LatentForms(model, threads), model.vocab_size
        self._integers = defaultdict[str, ReusableBuffer](lambda: ReusableBuffer(np.int64))
        self._logits = ReusableBuffer(np.float32)

    def pack(self, segments: Sequence[Segment], cache: CacheManager[CacheGroup]) -> Arguments:
        offsets = [0, *itertools.accumulate(len(each.tokens) for each in segments)]
        lists: dict[str, list[int]] = {"tokens": [], "sequences": [], "positions": [], "logits_indices": []}
        for index, (each, end) in enumerate(zip(segments, offsets[1:], strict=True)):
            lists["tokens"] += each.tokens
            lists["sequences"] += [index] * len(each.tokens)
            lists["positions"] += range(each.start, each.start + len(each.tokens))
            lists["logits_indices"] += range(end - each.rows, end)
        lists["logits_indices"] = lists["logits_indices"] or [0]
        arguments: Arguments = {"logits": self._logits_for(len(lists["logits_indices"]))}
        if cache.states and cache.states.values:
            lists |= {"sequence_starts": offsets, "state_slots": [slot for each in segments for slot in each.slots()]}
            arguments["states"] = cache.states.values
        for name, values in (lists | self.latent_forms.arguments(offsets)).items():
            shape = (len(values) // 2, 2) if name in ("state_slots", "expanded_runs") else (len(values),)
            arguments[name] = buffer = self._integers[name].with_shape(shape)
            buffer.array.reshape(-1)[:] = values
        width = blocks_for(max(each.start + len(each.tokens) for each in segments))
        for index, group in enumerate(cache.groups):
            name = group_argument("block_tables", index)
            arguments[name] = tables = self._integers[name].with_shape((len(segments), width))
            for row, each in enumerate(segments):
                own = each.allocation.tables[index][:width]
                tables.array[row, : len(own)] = own
                if len(own) < width:
                    tables.array[row, len(own) :] = 0
            arguments[group_argument("pages", index)] = group.pages
            arguments[group_argument("cache_type", index)] = group.format.type_code
        return arguments

    def _logits_for(self, rows: int) -> Buffer:
        shape = rows, self._vocab_size
        return self._logits.with_shape(shape) if rows <= MAX_KEPT_ROWS else Buffer(empty(shape, np.float32))
