"""The gated delta net, and Kimi delta attention: linear attention with a recurrent state in place of a KV cache."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, RMSNorm
from ktiree.modeling.step import Step
from ktiree.runtime.buffers import Array
from ktiree.utils.arguments import multiple, require


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    """Its state is one matrix for each value head, and the last inputs of its convolution."""

    scan_kernel: ClassVar[str] = "scan"

    num_key_heads: int
    key_head_dim: int
    num_value_heads: int
    value_head_dim: int
    conv_kernel_size: int
    norm: RMSNorm
    sigmoid_gate: bool = False  # Otherwise the output gate is a SiLU.
    tiled_value_heads: bool = False  # Value head h uses key head h % num_key_heads, and not h // heads_per_key.

    def __post_init__(self) -> None:
        require(self.conv_kernel_size >= 2, "linear_conv_kernel_dim must be at least 2")
        multiple("linear_num_value_heads", self.num_value_heads, self.num_key_heads)
        multiple("linear_key_head_dim", self.key_head_dim, 16)
        multiple("linear_value_head_dim", self.value_head_dim, 32)

    @property
    def value_dim(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def conv_dim(self) -> int:
        """Counts the channels of the queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_head_dim + self.value_dim

    def state(self, residual_width: int) -> dict[str, int]:
        return {"conv": (self.conv_kernel_size - 1) * self.conv_dim, "matrices": self.value_dim * self.key_head_dim}

    def scratch_floats(self, hidden_size: int) -> int:
        return 4 * (self.conv_dim + self.value_dim)

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        sizes = self.num_key_heads, self.key_head_dim, self.num_value_heads, self.value_head_dim
        qkv, gates, decay = self._project(b, x, b.vector("decay_rate"), b.vector("step_offset"))
        betas = b.linear(x, "beta")
        qkv = step.scan("conv", "convolve", qkv, b.vector("convolution"), *sizes)
        scan_sizes, scale = (self.num_key_heads, self.key_head_dim, self.value_head_dim), self.key_head_dim**-0.5
        y = step.scan("matrices", self.scan_kernel, qkv, *scan_sizes, betas, self.tiled_value_heads, scale, *decay)
        norm = b.vector("output_norm"), self.norm.eps
        return b.gated(y, gates, self.value_head_dim, norm=norm, is_silu=not self.sigmoid_gate)

    def _project(self, b: ModelBuilder, x: Value, rates: Value, dt_bias: Value) -> tuple[Value, Value, list[Value]]:
        """Returns the queries, keys and values side by side, the output gates, and the scan's operands for decay."""
        return b.linear(x, "mixed"), b.linear(x, "output_gate"), [b.linear(x, "step"), rates, dt_bias]

    def load_weights(self, w: WeightLoader) -> None:
        heads, per_key = self.num_value_heads, self.num_value_heads // self.num_key_heads
        qkvz = [self.key_head_dim] * 2 + [per_key * self.value_head_dim] * 2
        _load_pair(w, ("mixed", "output_gate"), (self.conv_dim, self.value_dim), qkvz, min_bits=6)
        _load_pair(w, ("beta", "step"), (heads, heads), [per_key, per_key], min_bits=8)
        self._load_rest(w, w.values("convolution", self.conv_dim, self.conv_kernel_size), decays_per_head=1)

    def _load_rest(self, w: WeightLoader, convolution: Array, decays_per_head: int) -> None:
        w.add_values("convolution", convolution.T)
        w.add_values("decay_rate", w.decay_rates(self.num_value_heads).repeat(decays_per_head))
        w.add_vector("step_offset", self.num_value_heads * decays_per_head)
        w.add_vector("output_norm", self.value_head_dim)  # This norm never adds 1, even where the others do.
        w.add_linear("output", w.hidden_size, self.value_dim, min_bits=6)


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttention(GatedDeltaNet):
    """A delta net in which each channel of a key has its own decay, and whose gates have low rank."""

    scan_kernel = "scan_by_row"

    gate_lower_bound: float = 0.0  # The lowest logarithm of a decay. Zero is no bound.

    def _project(self, b: ModelBuilder, x: Value, rates: Value, dt_bias: Value) -> tuple[Value, Value, list[Value]]:
        parts = [b.heads(b.linear(x, f"mixed_{part}"), 1).values for part in ("query", "key", "value")]
        qkv = b.apply("join_heads", functools.reduce(functools.partial(b.apply, "join_channels"), parts))
        gates, dt = (b.linear(b.linear(x, f"{role}_latent", consumer=role), role) for role in ("output_gate", "step"))
        return qkv, gates, [b.apply("decays_by_row", dt, rates, dt_bias, self.gate_lower_bound)]

    def load_weights(self, w: WeightLoader) -> None:
        parts, size, width = ("query", "key", "value"), self.value_head_dim, self.conv_kernel_size
        for part in parts:
            w.add_linear(f"mixed_{part}", self.value_dim, w.hidden_size, min_bits=6)
        for role, min_bits in [("step", 8), ("output_gate", 6)]:
            w.add_linear(f"{role}_latent", size, w.hidden_size, min_bits=8)
            w.add_linear(role, self.value_dim, size, min_bits=min_bits)
        w.add_linear("beta", self.num_value_heads, w.hidden_size, min_bits=8)
        if w.has("convolution"):
            convolution = w.values("convolution", self.conv_dim, width)
        else:
            convolution = np.vstack([w.values(f"{part}_convolution", self.value_dim, width) for part in parts])
        self._load_rest(w, convolution, decays_per_head=size)


def _load_pair(
    w: WeightLoader, roles: tuple[str, str], outputs: tuple[int, int], head_parts: list[int], *, min_bits: int
) -> None:
    """Loads two projections, which may be fused with their rows interleaved by key head.

    `head_parts` counts the rows of each part of one key head. The last part belongs to the second projection.
    """
    by_head = f"{'_and_'.join(roles)}_by_head"
    if w.has(roles[0]) or not w.has(by_head):
        matrices = w.pair(roles, outputs, w.hidden_size)
    else:
        both = w.matrix(by_head, sum(outputs), w.hidden_size)
        parts = np.split(np.arange(sum(outputs)).reshape(-1, sum(head_parts)), np.cumsum(head_parts)[:-1], axis=1)
        matrices = [both.rows(np.concatenate([part.reshape(-1) for part in own])) for own in (parts[:-1], parts[-1:])]
    for role, matrix in zip(roles, matrices, strict=True):
        w.add(role, matrix, min_bits=min_bits)
