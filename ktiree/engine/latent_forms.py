"""Decides which of a step's tokens take latent attention's expanded form, and which its absorbed one."""

import itertools
from collections.abc import Sequence

from ktiree.modeling.layers import LatentAttention
from ktiree.modeling.spec import ModelSpec

_WORKGROUPS_PER_THREAD = 2


class LatentForms:
    def __init__(self, model: ModelSpec, threads: int) -> None:
        layers = [op for _, op in model.ops if isinstance(op, LatentAttention) and op.fewest_expanded_tokens]
        self.fewest_tokens = max((op.fewest_expanded_tokens or 0 for op in layers), default=None)
        # A workgroup takes one head through one run, so with more threads than heads a sequence is cut into several.
        self._wanted_runs = max((-(-_WORKGROUPS_PER_THREAD * threads // op.num_heads) for op in layers), default=1)

    def expands(self, tokens: int) -> bool:
        """Tells whether a sequence with so many tokens in a step takes the expanded form."""
        return self.fewest_tokens is not None and tokens >= self.fewest_tokens

    def arguments(self, offsets: Sequence[int]) -> dict[str, list[int]]:
        """Returns `expanded_runs` and `absorbed_rows`, flat, for sequences whose rows lie between these offsets.

        Neither may be empty, so each has an item that does nothing.
        """
        if self.fewest_tokens is None:
            return {}
        runs: list[int] = []
        rows: list[int] = []
        for first, end in itertools.pairwise(offsets):
            if not self.expands(count := end - first):
                rows += range(first, end)
                continue
            parts = min(self._wanted_runs, count // self.fewest_tokens)
            for start, stop in itertools.pairwise(first + count * part // parts for part in range(parts + 1)):
                runs += [start, stop - start]
        return {"expanded_runs": runs or [0, 0], "absorbed_rows": rows or [-1]}
