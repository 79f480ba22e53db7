"""Estimates the bytes and operations of a step, for each kernel of a tuned target."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ktiree.engine.runner import ModelRunner
from ktiree.modeling.layers import GatedDeltaNet, LatentAttention, Mamba2, Mixer
from ktiree.modeling.parameters import NGRAM_TABLE, expert_names
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.weights.packing import Packing

_AFTER_MIXER = ("output", "router", "gate", "up", "down")


@dataclass
class Cost:
    bytes: float = 0  # Of weights, pages and states, each counted once.
    operations: float = 0  # A multiply-add counts as two.

    def add_matmul(self, packing: Packing, rows: int, share: float = 1) -> None:
        """Adds a matmul in which each row is routed uniformly to the fraction `share` of the stack's matrices."""
        self.bytes += sum(packing.sizes.values()) * (1 - (1 - share) ** rows)
        stack = packing.shape[0] if len(packing.shape) > 2 else 1
        self.operations += 2 * rows * share * stack * packing.shape[-2] * packing.shape[-1]


def step_costs(runner: ModelRunner, tokens: int, start: int) -> dict[str, Cost]:
    """Returns each kernel's cost for `tokens` tokens from position `start`, with logits for only the last."""
    model, costs = runner.model, defaultdict[str, Cost](Cost)
    expands = runner.target.tuned and runner.latent_forms.expands(tokens)
    shares = {
        name: ffn.router.top_k / ffn.router.num_experts
        for layer, ffn in model.moe_layers.items()
        for name in expert_names(layer)
    }
    for name, packing in runner.contents.without_tower().packings.items():
        if name == NGRAM_TABLE or (name == "embedding" and not model.tie_word_embeddings):
            continue
        if runner.contents.is_of_draft_head(name):
            continue
        role = name.rpartition(".")[2].removeprefix("shared_")
        is_late = name.startswith(f"layers.{len(model.layers) - 1}.") and role in _AFTER_MIXER and not runner.draft_head
        is_expanded = role in ("key", "value") and expands
        rows = 1 if is_late or is_expanded or not name.startswith("layers.") else tokens
        if role in ("gate", "up"):
            kernel = "gate_up" if name in shares else "dense_gate_up"
        else:
            kernel = "project" if name in shares else "multiply"
        costs[kernel].add_matmul(packing, rows, shares.get(name, 1))
    seen = np.arange(start, start + tokens) + 1
    formats = {shape: group.format for shape, group in zip(model.cache_groups, runner.cache.groups, strict=True)}
    for mixer in (op for _, op in model.ops if isinstance(op, Mixer)):
        if isinstance(mixer, GatedDeltaNet):
            costs[mixer.scan_kernel].bytes += 4 * sum(mixer.state(model.residual_width).values())
            costs[mixer.scan_kernel].operations += 7 * tokens * mixer.value_dim * mixer.key_head_dim
        elif isinstance(mixer, Mamba2):
            costs["selective_scan"].bytes += 4 * sum(mixer.state(model.residual_width).values())
            costs["selective_scan"].operations += 5 * tokens * mixer.inner_size * mixer.state_size
        for shape in mixer.caches:
            pool_size = max(shape.pool_size, 1)
            keys, max_keys = seen // pool_size, shape.window or start + tokens
            key_bytes = 2 * formats[shape].size / -(-BLOCK_TOKENS // pool_size) * shape.kv_heads
            if mixer.indexer and shape.pool_size:
                max_keys = mixer.indexer.top_k * mixer.indexer.tokens_per_key // pool_size
            if isinstance(mixer, LatentAttention) and expands:
                channels = mixer.qk_nope_head_dim + mixer.v_head_dim
                products = (channels + mixer.rope.rotary_dim) * int(keys.sum()) + channels * shape.value_dim * int(
                    keys[-1]
                )
                costs["attend_expanded"].bytes += key_bytes * int(keys[-1])
                costs["attend_expanded"].operations += 2 * shape.query_heads * products
            elif shape.value_dim:  # An indexer caches only keys.
                costs["attend"].bytes += key_bytes * min(int(keys[-1]), max_keys + tokens - 1)
                products = shape.query_heads * (shape.key_dim + shape.value_dim) * int(np.minimum(keys, max_keys).sum())
                costs["attend"].operations += 2 * products
            elif keys[-1] > max_keys:
                costs["rate_entries"].bytes += key_bytes * int(keys[-1])
                scored = int(keys[keys > max_keys].sum())
                costs["rate_entries"].operations += 2 * shape.query_heads * shape.key_dim * scored
    return dict(costs)
