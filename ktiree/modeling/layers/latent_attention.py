"""Multi-head latent attention (MLA), in its absorbed and its expanded form."""

import math
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layer_cache import LayerCache
from ktiree.modeling.layers.indexer import Indexer, pooled
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader, in_each_head
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder, RMSNorm
from ktiree.modeling.rope import Rope
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING
from ktiree.utils.arguments import multiple, require
from ktiree.weights.pack import as_floats

_EXPANSION_COST = 1.5  # Of a product that expands, against one of attention. It includes decoding and converting.


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """All heads attend to one head of latents.

    In the absorbed form, a head's key and value matrices apply to its queries and its results. In the expanded form,
    they apply to all cached latents, which pays if many queries of one sequence then share the narrower heads.

    The indexer is that of DeepSeek-V3.2, and its norm is a LayerNorm.
    """

    num_heads: int
    qk_nope_head_dim: int
    v_head_dim: int
    kv_lora_rank: int
    q_lora_rank: int = 0  # With 0, the queries are projected in one step.
    norm: RMSNorm
    scale: float
    rope: Rope
    temperature_scale: float = 0.0  # Multiplies a query by 1 + scale * ln(1 + position // temperature_length).
    temperature_length: int = 0

    def __post_init__(self) -> None:
        require(self.temperature_length or not self.temperature_scale, "original_max_position_embeddings is missing")
        if self.indexer:
            rotary_dim, size = self.rope.rotary_dim, self.indexer.head_dim
            require(self.q_lora_rank, "q_lora_rank is missing")
            require(rotary_dim <= size, f"RoPE cannot rotate {rotary_dim} of the indexer's {size} channels")
            multiple("kv_lora_rank", self.kv_lora_rank, 16)
            multiple("qk_rope_head_dim", rotary_dim or 16, 16)

    @property
    def caches(self) -> list[CacheShape]:
        shape = CacheShape(self.num_heads, 1, self.kv_lora_rank + self.rope.rotary_dim, self.kv_lora_rank, True)
        return [shape._replace(pool_size=1), *self.indexer.caches] if self.indexer else [shape]

    @property
    def fewest_expanded_tokens(self) -> int | None:
        """Returns from how many tokens of a sequence the expanded form is faster, or None if it never is."""
        rank, channels = self.kv_lora_rank, self.qk_nope_head_dim + self.v_head_dim
        sizes = rank, self.qk_nope_head_dim, self.v_head_dim, self.rope.rotary_dim
        if self.indexer or any(size % PADDING for size in sizes) or channels >= 2 * rank:
            return None
        # Expanding a latent takes rank * channels products, and saves each query 2 * rank - channels.
        return math.ceil(_EXPANSION_COST * rank * channels / (2 * rank - channels))

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        latents = b.heads(b.linear(x, "latent"), 1, norm=self.norm, norm_role="latent_norm")
        angles, cache = step.angles(self.rope, self.rope.rotary_dim), step.cache(self.caches[0])
        cache.store_latents(latents, b.heads(b.linear(x, "rotary_key"), 1, angles=angles) if angles else None)
        y = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", self.norm) if self.q_lora_rank else x
        rotary_rows = b.linear(y, "rotary_query") if angles else None
        if step.can_expand and self.fewest_expanded_tokens:
            return self._attend_in_both_forms(b, step, cache, b.linear(y, "query"), rotary_rows, angles)
        rotary = b.heads(rotary_rows, self.num_heads, angles=angles) if rotary_rows else None
        queries = self._scaled(b, self._absorb(b, b.linear(y, "query", consumer="key"), rotary), b.read("positions"))
        if self.indexer and not self.indexer.is_shared:
            self._run_indexer(b, step, self.indexer, x, y)
        attended = cache.attend(queries, self.scale, self.selected(b, step), consumer="value")
        return b.linear(attended, "value", consumer="output")

    def _attend_in_both_forms(
        self, b: ModelBuilder, step: Step, cache: LayerCache, queries: Value, rotary: Value | None, angles: list[Value]
    ) -> Value:
        """The caller says in `expanded_runs` and `absorbed_rows` which tokens take which form."""
        heads, rows, positions = self.num_heads, b.read("absorbed_rows"), b.read("positions")
        own_angles, own_positions = [step.absorbed(each) for each in angles], step.absorbed(positions)
        own_rotary = b.heads(b.take_rows(rotary, rows), heads, angles=own_angles) if rotary else None
        own_queries = self._scaled(b, self._absorb(b, b.take_rows(queries, rows), own_rotary), own_positions)
        own_cache = cache.for_tokens(step.absorbed(b.read("sequences")), own_positions)
        absorbed = b.linear(own_cache.attend(own_queries, self.scale, None, consumer="value"), "value")

        nope = self._scaled(b, b.heads(queries, heads).values, positions)
        rope = rotary and self._scaled(b, b.apply_norm_and_rope(b.heads(rotary, heads, angles=angles)), positions)
        operands = cache.operands | b.weight("key", "key") | b.weight("value", "value")
        operands |= {
            "runs": b.read("expanded_runs"),
            "absorbed": b.heads(absorbed, heads).values,
            "absorbed_rows": rows,
        }
        operands |= {"scale": self.scale, "workers": cache.workers}
        attended = b.apply("attend_expanded", nope, rope or nope, int(bool(rope)), **operands)
        return b.with_shape(b.apply("join_heads", attended), None, heads * self.v_head_dim)

    def _scaled(self, b: ModelBuilder, queries: Value, positions: Value) -> Value:
        """Applies the temperature, if there is one."""
        if not self.temperature_scale:
            return queries
        return b.apply("grow_queries", queries, positions, self.temperature_scale, self.temperature_length)

    def _absorb(self, b: ModelBuilder, queries: Value, rotary: Heads | None) -> Value:
        """Multiplies each head's query by its key matrix, and appends its rotary channels."""
        if not (rotary and b.is_tiled("key") and b.can_fuse(rotary)):
            absorbed = b.heads(b.linear(queries, "key"), self.num_heads).values
            return b.apply("join_channels", absorbed, b.apply_norm_and_rope(rotary)) if rotary else absorbed
        width = self.kv_lora_rank + rotary.head_dim
        rows = b.apply("multiply", *b.matmul_operands(queries, "key"), self.num_heads, self.qk_nope_head_dim, width)
        heads = b.apply("split_heads", rows, self.num_heads, width)
        return b.apply("rotate_into", heads, rotary.values, **b.norm_and_rope_operands(rotary))

    def _run_indexer(self, b: ModelBuilder, step: Step, indexer: Indexer, x: Value, query_latents: Value) -> None:
        angles, keys = step.angles(self.rope, indexer.head_dim), b.linear(x, "index_key")
        normed = b.rms_norm(b.convert(b.apply("centre", keys), keys.type), "index_key_norm", indexer.norm)
        keys = b.convert(b.apply("add_bias", normed, b.vector("index_key_norm_bias")), keys.type)
        if indexer.pool_size:
            weights = b.linear(x, "index_gate"), b.vector("index_pool_biases")
            keys = pooled(b, step, "index", indexer.cache, keys, *weights)
        keys = b.apply_norm_and_rope(b.heads(keys, 1, angles=angles))
        queries = b.heads(b.linear(query_latents, "index_query"), indexer.num_heads, angles=angles)
        indexer.select(b, step, keys, b.apply_norm_and_rope(queries), b.linear(x, "index_weights"))

    def load_weights(self, w: WeightLoader) -> None:
        heads, rank, nope_dim, rope_dim = self.num_heads, self.kv_lora_rank, self.qk_nope_head_dim, self.rope.rotary_dim
        size, rotary_order = nope_dim + rope_dim, self.rope.channel_order(rope_dim, interleaved=w.map.rope_interleaved)
        if self.q_lora_rank:
            w.add_linear("query_latent", self.q_lora_rank, w.hidden_size)
            w.add_norm("query_latent_norm", self.q_lora_rank)
        query = w.matrix("query", heads * size, self.q_lora_rank or w.hidden_size)
        w.add("query", query.rows(in_each_head(np.arange(nope_dim), heads, size)), min_bits=6)
        latent = w.matrix("latent", rank + rope_dim, w.hidden_size)
        w.add("latent", latent.rows(range(rank)), min_bits=8)
        if rope_dim:
            w.add("rotary_query", query.rows(in_each_head(nope_dim + rotary_order, heads, size)), min_bits=6)
            w.add("rotary_key", latent.rows(rank + rotary_order), min_bits=8)
        w.add_norm("latent_norm", rank)

        if w.has("key_value") or not w.has("key"):
            w.tensors.ignore_duplicates(*w.stems("key"), *w.stems("value"))
            rows = nope_dim + self.v_head_dim
            both, starts = w.matrix("key_value", heads * rows, rank), range(0, heads * rows, rows)
            keys = [as_floats(both.rows(range(at, at + nope_dim)), w.execution, transposed=True) for at in starts]
            values = [both.rows(range(at + nope_dim, at + rows)) for at in starts]
        else:
            keys, values = w.stack("key", heads, rank, nope_dim), w.stack("value", heads, self.v_head_dim, rank)
        w.add_stack("key", keys, min_bits=8)
        w.add_stack("value", values, min_bits=8)
        w.add_linear("output", w.hidden_size, heads * self.v_head_dim, min_bits=6)
        if self.indexer:
            self._load_indexer(w, self.indexer)

    def _load_indexer(self, w: WeightLoader, indexer: Indexer) -> None:
        if indexer.is_shared:  # Some files repeat the shared indexer in this layer.
            stems = [stem for role in ("query", "key", "key_norm", "weights") for stem in w.stems(f"index_{role}")]
            w.tensors.ignore_duplicates(*stems)
            w.tensors.used.update(f"{stem}.bias" for stem in stems)
            return
        heads, size = indexer.num_heads, indexer.head_dim
        order = self.rope.channel_order(size, interleaved=w.map.index_rope_interleaved)
        query = w.matrix("index_query", heads * size, self.q_lora_rank)
        w.add("index_query", query.rows(in_each_head(order, heads, size)), min_bits=8)
        w.add("index_key", w.matrix("index_key", size, w.hidden_size).rows(order), min_bits=8)
        w.add_norm("index_key_norm", size, order)
        bias = w.values("index_key_norm_bias", size, names=[f"{stem}.bias" for stem in w.stems("index_key_norm")])
        w.add_values("index_key_norm_bias", bias[order])
        w.add_linear("index_weights", heads, w.hidden_size, min_bits=8)
        if indexer.pool_size:
            w.add_linear("index_gate", size, w.hidden_size, min_bits=8)
            w.add_values("index_pool_biases", w.dequantized("index_pool_biases", indexer.pool_size, size))
