"""A layer of a vision tower: attention of every patch to every other, and an MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layer_cache import LayerCache
from ktiree.modeling.layers import MLP
from ktiree.modeling.loader import WeightLoader, in_each_head
from ktiree.modeling.mlir import Value, tensor
from ktiree.modeling.operators import Heads, ModelBuilder, Residual, RMSNorm
from ktiree.modeling.vision.stages import Norm
from ktiree.utils.arguments import multiple, require
from ktiree.weights.packing import padded

ROW, COLUMN = 0, 1


@dataclass(frozen=True, kw_only=True)
class AxialRope:
    """Pair i of a head, its channels i and i + head_dim / 2, rotates by the patch's row or column."""

    inv_freq: tuple[float, ...]
    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        require(len(self.axes) == len(self.inv_freq) and set(self.axes) <= {ROW, COLUMN}, "each pair needs an axis")

    @staticmethod
    def of(pairs: Sequence[tuple[int, float]]) -> "AxialRope":
        """Takes the axis and the frequency of each pair."""
        return AxialRope(inv_freq=tuple(float(each) for _, each in pairs), axes=tuple(axis for axis, _ in pairs))

    def angles(self, b: ModelBuilder) -> list[Value]:
        count = len(self.axes)
        turns = b.constant([each / math.tau for each in self.inv_freq], tensor("f64", count))
        angles = b.call(
            "rope_angles_by_axis", b.read("places"), turns, b.constant(self.axes, tensor("i64", count)), 1.0
        )
        return [b.with_shape(each, None, count) for each in angles]


@dataclass(frozen=True, kw_only=True)
class VisionLayer:
    num_heads: int
    head_dim: int
    norm: Norm
    mlp: MLP
    rope: AxialRope | None = None
    scale: float | None = None  # By default, head_dim ** -0.5.
    attention_bias: bool = False
    qk_norm: bool = False  # An RMSNorm of each head of the queries and the keys.
    value_norm: bool = False  # The same for the values, without a weight.
    post_norms: bool = False  # The results of attention and of the MLP are normalized too.

    def __post_init__(self) -> None:
        multiple("the tower's head_dim", self.head_dim, 2)
        require(not self.rope or 2 * len(self.rope.axes) == self.head_dim, "the tower's RoPE does not fit its heads")

    @property
    def cache(self) -> CacheShape:
        """Heads are filled up with zeros to whole groups, which attention multiplies twice as fast."""
        return CacheShape(self.num_heads, self.num_heads, padded(self.head_dim), padded(self.head_dim))

    def store(self, b: ModelBuilder, cache: LayerCache, x: Value) -> None:
        """Adds the keys and values of some patches to the cache."""
        _, normed = self.norm.apply(b, Residual(x), "attention_norm")
        keys = self._heads(b, normed, "key", self.qk_norm, self.rope)
        cache.store(Heads(keys, padded(self.head_dim)), self._heads(b, normed, "value", self.value_norm, None))

    def forward(self, b: ModelBuilder, cache: LayerCache, x: Value) -> Value:
        """Computes the layer for some patches, once the keys and values of all are in the cache."""
        _, normed = self.norm.apply(b, Residual(x), "attention_norm")
        queries, scale = self._heads(b, normed, "query", self.qk_norm, self.rope), self.scale or self.head_dim**-0.5
        if self.head_dim == padded(self.head_dim):
            attended = cache.attend(queries, scale, None, consumer="output")
        else:
            heads, _ = cache.attend_with_lse(queries, scale, padding=padded(self.head_dim) - self.head_dim)
            heads = b.apply("resize_heads", heads, self.head_dim)
            attended = b.with_shape(b.apply("join_heads", heads), None, self.num_heads * self.head_dim)
        x, normed = self.norm.apply(b, self._pending(b, x, b.linear(attended, "output"), "attention"), "ffn_norm")
        return b.add(self._pending(b, x, self.mlp.compute(b, normed), "ffn"))

    def _pending(self, b: ModelBuilder, x: Value, result: Value, block: str) -> Residual:
        if self.post_norms:
            _, result = self.norm.apply(b, Residual(result), f"{block}_post_norm")
        return Residual(x, dense=result)

    def _heads(self, b: ModelBuilder, x: Value, role: str, has_norm: bool, rope: AxialRope | None) -> Value:
        norm, angles = RMSNorm(eps=self.norm.eps) if has_norm else None, rope.angles(b) if rope else ()
        heads = b.heads(b.linear(x, role), self.num_heads, norm=norm, norm_role=f"{role}_norm", angles=angles)
        values = b.apply_norm_and_rope(heads)
        return (
            b.apply("resize_heads", values, padded(self.head_dim)) if padded(self.head_dim) > self.head_dim else values
        )

    def load_weights(self, w: WeightLoader) -> None:
        size, width = self.head_dim, self.num_heads * self.head_dim
        channels = np.array(w.map.channel_order or range(size))
        for index, role in enumerate(("query", "key", "value")):
            rows = range(index * width, (index + 1) * width)
            matrix, bias = w.part_of_qkv(role, rows, 3 * width, has_bias=self.attention_bias)
            order = np.arange(width) if role == "value" else in_each_head(channels, self.num_heads, size)
            w.add(role, matrix.rows(order))
            if bias is not None:
                w.add_values(f"{role}_bias", bias[order])
            if role != "value" and self.qk_norm:
                w.add_norm(f"{role}_norm", size, channels)
        if self.value_norm:
            w.add_values("value_norm", np.ones(size))
        w.add_linear("output", w.hidden_size, width, bias=self.attention_bias)
        self.mlp.load_weights(w)
        for block in ("attention", "ffn"):
            self.norm.load_weights(w, f"{block}_norm", w.hidden_size)
            if self.post_norms:
                self.norm.load_weights(w, f"{block}_post_norm", w.hidden_size)
