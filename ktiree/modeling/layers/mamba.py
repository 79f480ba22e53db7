"""Mamba-2: a selective state-space layer, with a recurrent state in place of a KV cache."""

import itertools
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.layers.hyper_connections import norm_each_stream
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.matmuls import only_quantized
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, RMSNorm
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING
from ktiree.utils.arguments import multiple, require


@dataclass(frozen=True, kw_only=True)
class Mamba2(Mixer):
    """Its state is one matrix for each head, and the last inputs of its convolution."""

    num_heads: int
    head_dim: int
    state_size: int
    n_groups: int  # The heads of a group share B and C, and are normalized together.
    conv_kernel_size: int
    conv_bias: bool = True
    norm: RMSNorm
    time_step_limit: tuple[float, float] = (0.0, 1e30)

    def __post_init__(self) -> None:
        require(self.conv_kernel_size >= 2, "Mamba's convolution must have at least 2 taps")
        multiple("the number of Mamba's heads", self.num_heads, self.n_groups)
        multiple("Mamba's head_dim", self.head_dim, PADDING)
        multiple("Mamba's state size", self.state_size, 8)

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_dim(self) -> int:
        """Counts the channels of the heads' inputs, of B and of C together."""
        return self.inner_size + 2 * self.n_groups * self.state_size

    def state(self, residual_width: int) -> dict[str, int]:
        return {"conv": (self.conv_kernel_size - 1) * self.conv_dim, "matrices": self.inner_size * self.state_size}

    def scratch_floats(self, hidden_size: int) -> int:
        return 4 * (self.conv_dim + self.inner_size)

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        inputs, steps, gates = (b.linear(x, role) for role in ("mixed", "step", "output_gate"))
        inputs = step.scan("conv", "convolve_with_bias", inputs, b.vector("convolution"), b.vector("convolution_bias"))
        by_head = map(b.vector, ("decay_rate", "step_offset", "skip"))
        y = step.scan(
            "matrices", "selective_scan", inputs, steps, gates, self.state_size, *by_head, *self.time_step_limit
        )
        y, group_size = b.with_shape(y, None, self.inner_size), self.inner_size // self.n_groups
        if words := b.words_for("output"):
            normed = b.apply("normalize_groups", y, group_size, b.vector("output_norm"), self.norm.eps, words)
            return only_quantized(normed, words)
        with b.resized(group_size):
            return norm_each_stream(b, y, "output_norm", self.norm)

    def load_weights(self, w: WeightLoader) -> None:
        sizes = {"output_gate": self.inner_size, "mixed": self.conv_dim, "step": self.num_heads}
        matrix = w.matrix("input", sum(sizes.values()), w.hidden_size)
        for role, ends in zip(sizes, itertools.pairwise(itertools.accumulate(sizes.values(), initial=0)), strict=True):
            w.add(role, matrix.rows(range(*ends)), min_bits=8 if role == "step" else 6)
        w.add_values("convolution", w.values("convolution", self.conv_dim, self.conv_kernel_size).T)
        if self.conv_bias:
            w.add_bias("convolution", self.conv_dim)
        else:
            w.add_values("convolution_bias", np.zeros(self.conv_dim))
        w.add_values("decay_rate", w.decay_rates(self.num_heads))
        w.add_vector("step_offset", self.num_heads)
        w.add_vector("skip", self.num_heads)
        w.add_values("output_norm", w.reshaped("output_norm", self.inner_size))
        w.add_linear("output", w.hidden_size, self.inner_size, min_bits=6)
