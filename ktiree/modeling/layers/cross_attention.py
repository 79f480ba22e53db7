"""Attention that has only queries, and reads another layer's keys and values, as Gemma 4's assistant does."""

from dataclasses import dataclass

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader, in_each_head
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, RMSNorm
from ktiree.modeling.rope import Rope
from ktiree.modeling.step import Step
from ktiree.utils.arguments import require


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Mixer):
    """It reads the model's last layer that is sliding, or the last that is not.

    Its token has no keys yet, so its position is that of the last token that has, and RoPE adds one to that.
    """

    num_heads: int
    head_dim: int
    rope: Rope
    scale: float
    query_norm: RMSNorm
    is_sliding: bool

    def source(self, groups: dict[CacheShape, list[int]]) -> tuple[int, CacheShape]:
        """Returns the layer whose cache it reads, and that cache's shape."""
        found = [(layers[-1], shape) for shape, layers in groups.items() if bool(shape.window) == self.is_sliding]
        require(found, f"the model has no layer {'with' if self.is_sliding else 'without'} a sliding window")
        layer, shape = max(found)
        fits = shape.key_dim == shape.value_dim == self.head_dim and self.num_heads % shape.kv_heads == 0
        require(fits and not shape.pool_size, f"{self.num_heads} heads of {self.head_dim} cannot read layer {layer}")
        return layer, shape

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        (layer, shape), angles = self.source(step.cache_groups), step.angles(self.rope, self.head_dim, offset=1)
        heads = b.heads(
            b.linear(x, "query"), self.num_heads, norm=self.query_norm, norm_role="query_norm", angles=angles
        )
        cache = step.cache(shape, of_layer=layer, query_heads=self.num_heads)
        return cache.attend(b.apply_norm_and_rope(heads), self.scale, None, consumer="output")

    def load_weights(self, w: WeightLoader) -> None:
        heads, size = self.num_heads, self.head_dim
        channels = self.rope.channel_order(size, interleaved=w.map.rope_interleaved)
        query = w.matrix("query", heads * size, w.hidden_size)
        w.add("query", query.rows(in_each_head(channels, heads, size)), min_bits=6)
        w.add_norm("query_norm", size, channels)
        w.add_linear("output", w.hidden_size, heads * size, min_bits=6)
