"""Decides which of a step's tokens take latent attention's expanded form, and which its absorbed one."""

import itertools

import numpy as np

from ktiree.modeling.layers import LatentAttention
from ktiree.modeling.spec import ModelSpec
from ktiree.ops.packed_batch import PackedBatch
from ktiree.runtime.buffers import Buffer, ReusableBuffer

_WORKGROUPS_PER_THREAD = 2


class LatentForms:
    def __init__(self, model: ModelSpec, threads: int) -> None:
        layers = [op for _, op in model.ops if isinstance(op, LatentAttention) and op.fewest_expanded_tokens]
        self.fewest_tokens = max((op.fewest_expanded_tokens or 0 for op in layers), default=None)
        # A workgroup takes one head through one run, so with more threads than heads a sequence is cut into several.
        self._wanted_runs = max((-(-_WORKGROUPS_PER_THREAD * threads // op.num_heads) for op in layers), default=1)
        self._runs, self._rows = ReusableBuffer(np.int64), ReusableBuffer(np.int64)

    def arguments(self, packed: PackedBatch) -> dict[str, Buffer]:
        """Returns `expanded_runs` and `absorbed_rows`. Neither may be empty, so each has an item that does nothing."""
        if self.fewest_tokens is None:
            return {}
        is_expanded, runs = packed.counts >= self.fewest_tokens, []
        for first, count in zip(packed.offsets[:-1][is_expanded], packed.counts[is_expanded], strict=True):
            parts = min(self._wanted_runs, count // self.fewest_tokens)
            ends = first + count * np.arange(parts + 1) // parts
            runs += [(start, end - start) for start, end in itertools.pairwise(ends)]
        rows = np.flatnonzero(~is_expanded[packed.owners])
        return {
            "expanded_runs": self._runs.holding(np.array(runs or [(0, 0)])),
            "absorbed_rows": self._rows.holding(rows if len(rows) else np.array([-1])),
        }
