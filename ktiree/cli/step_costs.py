"""The bytes and operations that a step needs, by the kernel that has them on a tuned target."""

from collections import defaultdict
from dataclasses import dataclass

from ktiree.engine.runner import ModelRunner
from ktiree.layouts import BLOCK_TOKENS
from ktiree.modeling.contents import expert_names
from ktiree.weights.packing import Packing

_AFTER_MIXER = ("output", "router", "gate", "up", "down")


@dataclass
class Cost:
    bytes: float = 0  # Of weights and pages, each counted once.
    operations: float = 0  # A multiplication and its addition are two.

    def add_matmul(self, packing: Packing, rows: int, share: float = 1) -> None:
        """Each row meets this `share` of a stack's matrices, chosen evenly."""
        self.bytes += sum(packing.sizes.values()) * (1 - (1 - share) ** rows)
        stack = packing.shape[0] if len(packing.shape) > 2 else 1
        self.operations += 2 * rows * share * stack * packing.shape[-2] * packing.shape[-1]


def step_costs(runner: ModelRunner, tokens: int, start: int) -> dict[str, Cost]:
    """For so many tokens of one sequence from the position `start` on, of which the last needs logits."""
    model, costs = runner.model, defaultdict[str, Cost](Cost)
    shares = {
        name: ffn.router.top_k / ffn.experts
        for layer, ffn in model.routed_layers.items()
        for name in expert_names(layer)
    }
    for name, packing in runner.contents.packings.items():
        if name == "embedding" and not model.tied_embedding:
            continue
        is_late = name.startswith(f"layers.{len(model.layers) - 1}.") and name.endswith(_AFTER_MIXER)
        rows = 1 if is_late or not name.startswith("layers.") else tokens
        if name.endswith(("gate", "up")):
            kernel = "gate_up" if name in shares else "dense_gate_up"
        else:
            kernel = "project" if name in shares else "multiply"
        costs[kernel].add_matmul(packing, rows, shares.get(name, 1))
    for group in runner.cache.groups:
        costs["attend"].bytes += 2 * group.format.size / BLOCK_TOKENS * group.layers * group.kv_heads * (start + tokens)
        scores = group.layers * group.query_heads * tokens * (start + (tokens + 1) / 2)
        costs["attend"].operations += 2 * scores * (group.format.key_dim + group.format.value_dim)
    return dict(costs)
