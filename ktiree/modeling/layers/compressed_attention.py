"""DeepSeek-V4's attention, in which one softmax covers a sliding window and the compressed earlier tokens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layers.indexer import POOLING_ROWS, pooled
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder, RMSNorm
from ktiree.modeling.rope import Rope
from ktiree.modeling.step import Step
from ktiree.utils.arguments import multiple, require

_NO_SCORE = -1e30


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Mixer):
    """One head serves as both key and value. With an indexer, each pool also takes in the pool before it."""

    num_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int  # The diagonal blocks of the output projection's first factor.
    o_lora_rank: int  # The outputs of each such block.
    norm: RMSNorm
    rope: Rope  # Rotates the last channels of a head, each with its neighbour.
    sliding_window: int
    compress_ratio: int = 0  # So many tokens are pooled into each compressed row. With 0 there is only the window.

    def __post_init__(self) -> None:
        require(self.num_heads % self.o_groups == 0, "num_attention_heads must be a multiple of o_groups")
        multiple("head_dim", self.head_dim, 16)
        multiple("qk_rope_head_dim", self.rope.rotary_dim, 16)
        for size in [self.head_dim, self.indexer.head_dim] if self.indexer else [self.head_dim]:
            require(self.rope.rotary_dim <= size, f"RoPE cannot rotate {self.rope.rotary_dim} of {size} channels")

    @property
    def caches(self) -> list[CacheShape]:
        shape = CacheShape(self.num_heads, 1, self.head_dim, self.head_dim, True)
        compressed = [shape._replace(pool_size=self.compress_ratio)] if self.compress_ratio else []
        return [shape._replace(window=self.sliding_window), *compressed, *(self.indexer.caches if self.indexer else [])]

    def state(self, residual_width: int) -> dict[str, int]:
        own = {"entry": POOLING_ROWS * self.head_dim} if self.compress_ratio else {}
        return {part: 2 * floats for part, floats in (own | self.indexer.state).items()} if self.indexer else own

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        def angles(*, sign: int = 1, pool_size: int = 1) -> Sequence[Value]:
            # Each channel has its own angle, as the first of a pair takes its neighbour's negative.
            inv_freq = tuple(sign * side * each for each in self.rope.inv_freq for side in (-1, 1))
            return step.angles(dataclasses.replace(self.rope, inv_freq=inv_freq), 2 * len(inv_freq), pool_size)

        def rotated(heads: Heads, norm_weight: Value | None, by: Sequence[Value]) -> Value:
            norm = b.norm_operands((norm_weight, self.norm.eps) if norm_weight else None, heads.head_dim)
            return b.apply("rotate_neighbours", heads.values, *norm, *by)

        def compressed(role: str, shape: CacheShape) -> Value:
            inputs = b.linear(x, f"{role}_key"), b.linear(x, f"{role}_gate"), b.vector(f"{role}_pool_biases")
            rows = b.heads(pooled(b, step, role, shape, *inputs), 1)
            return rotated(rows, b.vector(f"{role}_key_norm"), angles(pool_size=self.compress_ratio))

        y, scale = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", self.norm), self.head_dim**-0.5
        queries = rotated(b.heads(b.linear(y, "query"), self.num_heads), b.filled_vector(self.head_dim, 1.0), angles())
        keys = rotated(b.heads(b.linear(x, "key"), 1), b.vector("key_norm"), angles())
        window = step.cache(self.caches[0])
        window.store(Heads(keys, self.head_dim), keys)
        near = window.attend_with_lse(queries, scale)
        if indexer := self.indexer:
            index_keys = compressed("index", indexer.cache)
            index_queries = rotated(b.heads(b.linear(y, "index_query"), indexer.num_heads), None, angles())
            indexer.select(b, step, index_keys, index_queries, b.linear(x, "index_weights"))
        if self.compress_ratio:
            cache = step.cache(self.caches[1])
            cache.store_rows(compressed("entry", self.caches[1]))
            far = cache.attend_with_lse(queries, scale, self.selected(b, step))
        else:
            far = [near[0], b.filled(x, self.num_heads, _NO_SCORE)]
        heads = Heads(b.apply("join_softmaxes", *near, *far, b.vector("sinks")), self.head_dim)
        rows = b.apply("join_heads", rotated(heads, None, angles(sign=-1)))
        return b.linear(b.with_shape(rows, None, self.num_heads * self.head_dim), "output_groups", consumer="output")

    def load_weights(self, w: WeightLoader) -> None:
        def load_compressor(role: str, head_dim: int) -> None:
            width = 2 * head_dim if self.indexer else head_dim
            w.add_linear(f"{role}_key", width, w.hidden_size, min_bits=8)
            w.add_linear(f"{role}_gate", width, w.hidden_size, min_bits=8)
            w.add_values(f"{role}_pool_biases", w.dequantized(f"{role}_pool_biases", self.compress_ratio, width))
            w.add_norm(f"{role}_key_norm", head_dim)

        channels, groups = self.num_heads * self.head_dim, self.o_groups
        w.add_linear("query_latent", self.q_lora_rank, w.hidden_size)
        w.add_norm("query_latent_norm", self.q_lora_rank)
        w.add_linear("query", channels, self.q_lora_rank, min_bits=6)
        w.add_linear("key", self.head_dim, w.hidden_size, min_bits=8)
        w.add_norm("key_norm", self.head_dim)
        w.add_vector("sinks", self.num_heads)
        w.add_stack("output_groups", w.stack("output_groups", groups, self.o_lora_rank, channels // groups), min_bits=6)
        w.add_linear("output", w.hidden_size, groups * self.o_lora_rank, min_bits=6)
        if self.compress_ratio:
            load_compressor("entry", self.head_dim)
        if indexer := self.indexer:
            load_compressor("index", indexer.head_dim)
            w.add_linear("index_query", indexer.num_heads * indexer.head_dim, self.q_lora_rank, min_bits=8)
            w.add_linear("index_weights", indexer.num_heads, w.hidden_size, min_bits=8)
