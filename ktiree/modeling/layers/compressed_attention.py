"""DeepSeek-V4's attention, in which one softmax covers a sliding window and the compressed earlier tokens."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layer_cache import LayerCache
from ktiree.modeling.layers.indexer import POOLING_ROWS, Indexer, pooled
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

    normalizes_queries: ClassVar[bool] = True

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
    def _entries(self) -> CacheShape:
        return CacheShape(self.num_heads, 1, self.head_dim, self.head_dim, True, pool_size=self.compress_ratio)

    @property
    def caches(self) -> list[CacheShape]:
        window = self._entries._replace(window=self.sliding_window, pool_size=0)
        return [window, *[self._entries] * bool(self.compress_ratio), *(self.indexer.caches if self.indexer else [])]

    def state(self, residual_width: int) -> dict[str, int]:
        own = {"entry": POOLING_ROWS * self.head_dim} if self.compress_ratio else {}
        return {part: 2 * floats for part, floats in (own | self.indexer.state).items()} if self.indexer else own

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        y, scale = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", self.norm), self.head_dim**-0.5
        query_norm = b.filled_vector(self.head_dim, 1.0) if self.normalizes_queries else None
        queries = self._rotated(b, step, b.heads(b.linear(y, "query"), self.num_heads), query_norm)
        keys = self._rotated(b, step, b.heads(b.linear(x, "key"), 1), b.vector("key_norm"))
        window = step.cache(self.caches[0])
        window.store(Heads(keys, self.head_dim), keys)
        near = window.attend_with_lse(queries, scale)
        if self.compress_ratio:
            far = self._compress(b, step, x, y).attend_with_lse(queries, scale, self.selected(b, step))
        else:
            far = [near[0], b.filled(x, self.num_heads, _NO_SCORE)]
        heads = Heads(b.apply("join_softmaxes", *near, *far, b.vector("sinks")), self.head_dim)
        rows = b.apply("join_heads", self._rotated(b, step, heads, sign=-1))
        return b.linear(b.with_shape(rows, None, self.num_heads * self.head_dim), "output_groups", consumer="output")

    def _compress(self, b: ModelBuilder, step: Step, x: Value, query_latents: Value) -> LayerCache:
        """Adds the finished pools to the caches, runs any indexer, and returns the cache of the compressed rows."""

        def compressed(role: str, shape: CacheShape) -> Value:
            inputs = b.linear(x, f"{role}_key"), b.linear(x, f"{role}_gate"), b.vector(f"{role}_pool_biases")
            rows = b.heads(pooled(b, step, role, shape, *inputs), 1)
            return self._rotated(b, step, rows, b.vector(f"{role}_key_norm"), pool_size=self.compress_ratio)

        if indexer := self.indexer:
            index_keys = compressed("index", indexer.cache)
            indexer.select(b, step, index_keys, *self._index_queries(b, step, indexer, x, query_latents))
        (cache := step.cache(self._entries)).store_rows(compressed("entry", self._entries))
        return cache

    def _index_queries(self, b: ModelBuilder, step: Step, indexer: Indexer, x: Value, latents: Value) -> list[Value]:
        """Returns the indexer's queries, and the weights of its heads."""
        heads = b.heads(b.linear(latents, "index_query"), indexer.num_heads)
        return [self._rotated(b, step, heads), b.linear(x, "index_weights")]

    def _rotated(
        self,
        b: ModelBuilder,
        step: Step,
        heads: Heads,
        norm_weight: Value | None = None,
        *,
        sign: int = 1,
        pool_size: int = 1,
    ) -> Value:
        # Each channel has its own angle, as the first of a pair takes its neighbour's negative.
        inv_freq = tuple(sign * side * each for each in self.rope.inv_freq for side in (-1, 1))
        angles = step.angles(dataclasses.replace(self.rope, inv_freq=inv_freq), 2 * len(inv_freq), pool_size)
        norm = b.norm_operands((norm_weight, self.norm.eps) if norm_weight else None, heads.head_dim)
        return b.apply("rotate_neighbours", heads.values, *norm, *angles)

    def load_weights(self, w: WeightLoader) -> None:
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
            self._load_compressors(w)
        if (indexer := self.indexer) and not indexer.is_shared:
            w.add_linear("index_query", indexer.num_heads * indexer.head_dim, self.q_lora_rank, min_bits=8)
            w.add_linear("index_weights", indexer.num_heads, w.hidden_size, min_bits=8)

    def _load_compressors(self, w: WeightLoader) -> None:
        for role, head_dim in (
            {"entry": self.head_dim} | ({"index": self.indexer.head_dim} if self.indexer else {})
        ).items():
            width = 2 * head_dim if self.indexer else head_dim
            w.add_linear(f"{role}_key", width, w.hidden_size, min_bits=8)
            w.add_linear(f"{role}_gate", width, w.hidden_size, min_bits=8)
            w.add_values(f"{role}_pool_biases", w.dequantized(f"{role}_pool_biases", self.compress_ratio, width))
            w.add_norm(f"{role}_key_norm", head_dim)


@dataclass(frozen=True, kw_only=True)
class SharedCompressedAttention(CompressedAttention):
    """DeepSeek-V4.1's. Pools do not overlap, and most layers read the compressed rows of the last one that has some.

    One indexer may also keep the best blocks of rows as candidates, among which later indexers choose.
    """

    normalizes_queries = False

    compresses: bool = False
    keeps_candidates: bool = False
    candidate_blocks: int = 0  # With 0, its indexer neither keeps candidates nor is limited to them.
    candidate_block_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.compress_ratio == (self.indexer.pool_size if self.indexer else 0), "compressed rows need an indexer"
        )
        if self.indexer and self.candidate_blocks:
            has_enough = (self.candidate_blocks - 1) * self.candidate_block_size >= self.indexer.top_k
            require(has_enough, "the candidate blocks must hold more rows than index_topk")

    @property
    def caches(self) -> list[CacheShape]:
        return super().caches[: None if self.compresses else 1]

    def state(self, residual_width: int) -> dict[str, int]:
        return {"entry": POOLING_ROWS * self.head_dim} if self.compresses and self.compress_ratio > 1 else {}

    def _compress(self, b: ModelBuilder, step: Step, x: Value, query_latents: Value) -> LayerCache:
        assert self.indexer
        source = max(layer for layer in step.cache_groups[self._entries] if layer <= b.layer_index)
        entries, index = (step.cache(shape, of_layer=source) for shape in (self._entries, self.indexer.cache))
        if self.compresses:
            rows, ratio = b.linear(x, "entry_key"), self.compress_ratio
            if ratio > 1:
                no_biases = b.filled_vector(ratio * self.head_dim)
                rows = pooled(b, step, "entry", self._entries, rows, b.linear(x, "entry_gate"), no_biases)
            rows = b.rms_norm(rows, "entry_key_norm", self.norm)
            entries.store_rows(self._rotated(b, step, b.heads(rows, 1), pool_size=ratio))
            keys = b.heads(b.linear(rows, "index_key"), 1)
            index.store_rows(self._rotated(b, step, keys, b.vector("index_key_norm"), pool_size=ratio))
        if not self.indexer.is_shared:
            self._select(b, step, self.indexer, index, self._index_queries(b, step, self.indexer, x, query_latents))
        return entries

    def _select(self, b: ModelBuilder, step: Step, indexer: Indexer, cache: LayerCache, queries: list[Value]) -> None:
        estimates = indexer.estimate(b, cache, *queries)
        sizes = {"pool": self.compress_ratio, "size": self.candidate_block_size}
        if self.keeps_candidates:  # The newest block is always one of them, and is not listed.
            operands = cache.operands | sizes | {"most": self.candidate_blocks - 1}
            step.candidates = b.apply("keep_candidate_blocks", estimates, *queries, **operands)
        elif self.candidate_blocks and step.candidates:
            estimates = b.apply("hide_other_blocks", estimates, step.candidates, b.read("positions"), **sizes)
        indexer.keep_best(b, step, cache, estimates, *queries)

    def _load_compressors(self, w: WeightLoader) -> None:
        if self.compresses and self.indexer:
            for role in ("entry_key", "entry_gate")[: min(self.compress_ratio, 2)]:
                w.add_linear(role, self.head_dim, w.hidden_size, min_bits=8)
            w.add_norm("entry_key_norm", self.head_dim)
            w.add_linear("index_key", self.indexer.head_dim, self.head_dim, min_bits=8)
            w.add_norm("index_key_norm", self.indexer.head_dim)
