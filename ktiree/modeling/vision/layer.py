"""A layer of a vision tower: attention among an image's patches, and an MLP."""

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
class PatchWindow:
    """Limits a layer's attention to the `radius` patches before and after each, in the order in which they go."""

    radius: int
    by_columns: bool = False  # The squares of patches go column by column, and not row by row.
    sinks: bool = False  # Each head has one more score, which has no value.


@dataclass(frozen=True, kw_only=True)
class VisionLayer:
    num_heads: int
    num_kv_heads: int = 0  # By default, as many as `num_heads`.
    head_dim: int
    norm: Norm
    mlp: MLP
    rope: AxialRope | None = None
    scale: float | None = None  # By default, head_dim ** -0.5.
    attention_bias: bool = False
    qk_norm: bool = False  # An RMSNorm of each head of the queries and the keys.
    value_norm: bool = False  # The same for the values, without a weight.
    post_norms: bool = False  # The results of attention and of the MLP are normalized too.
    layer_scales: bool = False  # Each channel of those results has a learned factor.

    def __post_init__(self) -> None:
        multiple("the number of the tower's heads", self.num_heads, max(self.kv_heads, 1))
        multiple("the tower's head_dim", self.head_dim, 2)
        require(not self.rope or 2 * len(self.rope.axes) == self.head_dim, "the tower's RoPE does not fit its heads")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def cache(self) -> CacheShape:
        """Heads are filled up with zeros to whole groups, which attention multiplies twice as fast."""
        return CacheShape(self.num_heads, self.kv_heads, padded(self.head_dim), padded(self.head_dim))

    def store(self, b: ModelBuilder, cache: LayerCache, x: Value) -> None:
        """Adds the keys and values of some patches to the cache."""
        _, normed = self.norm.apply(b, Residual(x), "attention_norm")
        keys = self._heads(b, normed, "key", self.qk_norm, self.rope)
        cache.store(Heads(keys, padded(self.head_dim)), self._heads(b, normed, "value", self.value_norm, None))

    def forward(self, b: ModelBuilder, cache: LayerCache, x: Value, window: PatchWindow | None) -> Value:
        """Computes the layer for some patches, once the keys and values of all are in the cache."""
        _, normed = self.norm.apply(b, Residual(x), "attention_norm")
        queries, scale = self._heads(b, normed, "query", self.qk_norm, self.rope), self.scale or self.head_dim**-0.5
        sinks = b.vector("sinks") if window and window.sinks else None
        if padding := padded(self.head_dim) - self.head_dim:
            heads, _ = cache.attend_with_lse(queries, scale, sinks=sinks, padding=padding)
            heads = b.apply("resize_heads", heads, self.head_dim)
            attended = b.with_shape(b.apply("join_heads", heads), None, self.num_heads * self.head_dim)
        else:
            attended = cache.attend(queries, scale, None, sinks=sinks, consumer="output")
        x, normed = self.norm.apply(b, self._pending(b, x, b.linear(attended, "output"), "attention"), "ffn_norm")
        return b.add(self._pending(b, x, self.mlp.compute(b, normed), "ffn"))

    def _pending(self, b: ModelBuilder, x: Value, result: Value, block: str) -> Residual:
        if self.post_norms:
            _, result = self.norm.apply(b, Residual(result), f"{block}_post_norm")
        if self.layer_scales:
            result = b.convert(b.apply("scale_columns", result, b.vector(f"{block}_scale")), x.type)
        return Residual(x, dense=result)

    def _heads(self, b: ModelBuilder, x: Value, role: str, has_norm: bool, rope: AxialRope | None) -> Value:
        norm, angles = RMSNorm(eps=self.norm.eps) if has_norm else None, rope.angles(b) if rope else ()
        count = self.num_heads if role == "query" else self.kv_heads
        heads = b.heads(b.linear(x, role), count, norm=norm, norm_role=f"{role}_norm", angles=angles)
        values = b.apply_norm_and_rope(heads)
        return (
            b.apply("resize_heads", values, padded(self.head_dim)) if padded(self.head_dim) > self.head_dim else values
        )

    def load_weights(self, w: WeightLoader, window: PatchWindow | None) -> None:
        size, width = self.head_dim, self.num_heads * self.head_dim
        channels, rows = np.array(w.map.channel_order or range(size)), range(0)
        for role, heads in {"query": self.num_heads, "key": self.kv_heads, "value": self.kv_heads}.items():
            rows = range(rows.stop, rows.stop + heads * size)
            matrix, bias = w.part_of_qkv(role, rows, width + 2 * self.kv_heads * size, has_bias=self.attention_bias)
            order = np.arange(len(rows)) if role == "value" else in_each_head(channels, heads, size)
            w.add(role, matrix.rows(order))
            if bias is not None:
                w.add_values(f"{role}_bias", bias[order])
            if role != "value" and self.qk_norm:
                w.add_norm(f"{role}_norm", size, channels)
        if self.value_norm:
            w.add_values("value_norm", np.ones(size))
        if window and window.sinks:
            w.add_vector("sinks", self.num_heads)
        w.add_linear("output", w.hidden_size, width, bias=self.attention_bias)
        self.mlp.load_weights(w)
        for block in ("attention", "ffn"):
            self.norm.load_weights(w, f"{block}_norm", w.hidden_size)
            if self.post_norms:
                self.norm.load_weights(w, f"{block}_post_norm", w.hidden_size)
            if self.layer_scales:
                w.add_vector(f"{block}_scale", w.hidden_size)
