"""Residuals that consist of several streams, from which each block's input is mixed."""

from dataclasses import dataclass

import numpy as np

from ktiree.modeling.layers.base import ResidualConnection
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value, tensor
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm


@dataclass(frozen=True, kw_only=True)
class HyperConnections(ResidualConnection):
    """DeepSeek's manifold-constrained hyper-connections: around each block, a doubly stochastic matrix mixes them."""

    sinkhorn_iters: int
    sinkhorn_eps: float
    ends_with_mean: bool = False  # The output head reads the streams' mean, and not a learned mix.

    def read(
        self, b: ModelBuilder, residual: Residual, name: str, norm_role: str, norm: RMSNorm | None
    ) -> tuple[Residual, Value]:
        assert norm
        x, count = b.add(residual), self.num_streams
        if name == "final" and self.ends_with_mean:
            return Residual(x), b.rms_norm(_mix(b, x, b.filled(x, count, 1 / count), count), norm_role, norm)
        mixed, input_weights = self._mix_streams(b, x, name, norm)
        return mixed, b.rms_norm(_mix(b, x, input_weights, count), norm_role, norm)

    def _mix_streams(self, b: ModelBuilder, x: Value, name: str, norm: RMSNorm) -> tuple[Residual, Value]:
        """Returns the streams after the block's matrix, and their weights for a block's input."""
        count = self.num_streams
        matrix = b.vector(f"{name}_streams", count * (2 + count), count, b.hidden_size)
        products, bases = b.apply("project_streams", b.heads(x, count).values, matrix), b.vector(f"{name}_stream_bases")
        settings = b.hidden_size, self.sinkhorn_iters, norm.eps, self.sinkhorn_eps
        input_weights, output_weights, mixing = b.call("weigh_streams", products, bases, *settings)
        return Residual(b.convert(b.apply("mix_streams", x, mixing, count), x.type), 1.0, output_weights), input_weights

    def load_weights(self, w: WeightLoader, name: str, norm_role: str) -> None:
        """Folds the scales into the matrix. The head has only input weights, so its other rows are zeros."""
        w.add_norm(norm_role, w.hidden_size)
        if name == "final" and self.ends_with_mean:
            return
        count = self.num_streams
        sizes = [count] if name == "final" else [count, count, count * count]
        missing = count * (2 + count) - sum(sizes)
        scales = w.values(f"{name}_stream_scales", len(sizes)).repeat(sizes)
        matrix = w.dequantized(f"{name}_streams", sum(sizes), w.residual_width) * scales[:, None]
        w.add_values(f"{name}_streams", np.pad(matrix, [(0, missing), (0, 0)]))
        w.add_values(f"{name}_stream_bases", np.pad(w.values(f"{name}_stream_bases", sum(sizes)), (0, missing)))


@dataclass(frozen=True, kw_only=True)
class DelayedHyperConnections(HyperConnections):
    """DeepSeek-V4.1's: each block weighs the streams for the input of the next. The first reads the first stream."""

    def read(
        self, b: ModelBuilder, residual: Residual, name: str, norm_role: str, norm: RMSNorm | None
    ) -> tuple[Residual, Value]:
        assert norm
        x, count = b.add(residual), self.num_streams
        if not (weights := residual.next_mix):
            first = b.constant([1.0] + [0.0] * (count - 1), tensor("f32", count))
            weights = b.apply("scale_columns", b.filled(x, count, 1.0), first)
        normed = b.rms_norm(_mix(b, x, weights, count), norm_role, norm)
        if name == "final":
            return Residual(x), normed
        mixed, next_mix = self._mix_streams(b, x, name, norm)
        return mixed._replace(next_mix=next_mix), normed

    def load_weights(self, w: WeightLoader, name: str, norm_role: str) -> None:
        if name == "final":
            w.add_norm(norm_role, w.hidden_size)
        else:
            super().load_weights(w, name, norm_role)


@dataclass(frozen=True, kw_only=True)
class GatedHyperConnections(ResidualConnection):
    """Qwen4's streams. A block's input is their mean, after a norm and a gate of low `rank`."""

    rank: int

    def read(
        self, b: ModelBuilder, residual: Residual, name: str, norm_role: str, norm: RMSNorm | None
    ) -> tuple[Residual, Value]:
        assert norm
        x, count = b.add(residual), self.num_streams
        normed = b.with_quantized(norm_each_stream(b, x, norm_role, norm), f"{name}_stream_down")
        narrow = b.apply("silu_of_mean", b.linear(normed, f"{name}_stream_down"), float(count))
        gates = b.linear(b.with_shape(narrow, None, self.rank), f"{name}_stream_up")
        mean = _mix(b, b.gated(normed, gates, b.hidden_size, consumer=None), b.filled(x, count, 1 / count), count)
        if name == "final":
            return Residual(x), mean
        output_weights = b.apply("share_of_mean", b.linear(normed, f"{name}_stream_shares"), float(count))
        consumer = "up" if name == "ffn" and b.has("up") else "output"  # A staged module has no routed experts.
        return Residual(x, 1.0, output_weights), b.with_quantized(mean, consumer)

    def load_weights(self, w: WeightLoader, name: str, norm_role: str) -> None:
        w.add_norm(norm_role, width := w.residual_width)
        roles = f"{name}_stream_down", f"{name}_stream_shares"
        if name == "final":
            w.add_linear(roles[0], self.rank, width, min_bits=8)
        else:
            for role, matrix in zip(roles, w.pair(roles, (self.rank, self.num_streams), width), strict=True):
                w.add(role, matrix, min_bits=8)
        w.add_linear(f"{name}_stream_up", width, self.rank, min_bits=8)


def norm_each_stream(b: ModelBuilder, x: Value, role: str, norm: RMSNorm) -> Value:
    """Normalizes each residual stream by itself, with its own weights."""
    count = (x.shape[1] or 0) // b.hidden_size
    streams = b.apply("join_outer_axes", b.heads(x, count).values)
    units = b.apply("rms_norm", streams, b.filled_vector(b.hidden_size, 1.0), norm.eps)
    return b.convert(b.apply("scale_columns", join_rows(b, units, x, count, b.hidden_size), b.vector(role)), x.type)


def join_rows(b: ModelBuilder, rows: Value, like: Value, count: int, width: int) -> Value:
    """Concatenates every `count` rows, which gives as many rows as `like` has."""
    joined = b.apply("join_heads", b.apply("split_outer_axis", rows, b.size(like, 0), count))
    return b.with_shape(joined, None, count * width)


def _mix(b: ModelBuilder, x: Value, weights: Value, count: int) -> Value:
    return b.with_shape(b.apply("mix_streams", x, weights, count), x.shape[0], b.hidden_size)
