"""Grouped-query attention."""

from dataclasses import dataclass

import numpy as np

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layer_cache import Selection
from ktiree.modeling.layers.indexer import BlockIndexer, Indexer, pooled
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader, in_each_head
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder, Residual, RMSNorm
from ktiree.modeling.rope import Rope
from ktiree.modeling.step import Step
from ktiree.utils.arguments import multiple, require


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """RoPE rotates the first channels of each head. An indexer's key is the mean of its pool, as in Qwen4."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float | None = None  # By default, head_dim ** -0.5.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: RMSNorm | None = None  # Normalizes each head of the queries and the keys.
    full_qk_norm: RMSNorm | None = None  # Normalizes them across all heads.
    value_norm: RMSNorm | None = None  # Normalizes each head of the values, without a weight.
    values_are_keys: bool = False  # The key projection also gives the values.
    sliding_window: int = 0  # A query sees so many tokens, its own included. With 0 it sees all.
    sinks: bool = False  # Each head's softmax has one more score, which has no value.
    output_gate: bool = False  # A sigmoid scales each channel of the result.
    head_gate: bool = False  # The same for each head.
    value_head_dim: int = 0  # By default, head_dim.
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        require(
            self.num_heads % self.num_kv_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads"
        )
        multiple("head_dim", self.head_dim, 32 if self.output_gate or self.head_gate else 2)
        is_plain = not (
            self.values_are_keys or self.value_norm or self.output_gate or self.head_gate or self.output_bias
        )
        require(
            is_plain or not (self.value_head_dim or self.value_scale != 1), "these values cannot differ from the keys"
        )
        if isinstance(self.indexer, BlockIndexer):
            require(self.indexer.num_heads == self.num_kv_heads, "index_n_heads must equal num_key_value_heads")
        for size in [self.head_dim, self.indexer.head_dim] if self.indexer else [self.head_dim]:
            require(self.rope.rotary_dim <= size, f"RoPE cannot rotate {self.rope.rotary_dim} of {size} channels")

    @property
    def _value_size(self) -> int:
        return self.value_head_dim or self.head_dim

    @property
    def caches(self) -> list[CacheShape]:
        shape = CacheShape(
            self.num_heads, self.num_kv_heads, self.head_dim, self._value_size, window=self.sliding_window
        )
        return (
            [shape._replace(pool_size=int(self.indexer.gathers_rows)), *self.indexer.caches]
            if self.indexer
            else [shape]
        )

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        return super().forward(b, step, x, residual._replace(multiplier=residual.multiplier * self.value_scale))

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        def rotated(y: Value, role: str, count: int) -> Heads:
            if self.full_qk_norm:
                y = b.rms_norm(y, f"{role}_norm", self.full_qk_norm)
            return b.heads(y, count, norm=self.qk_norm, norm_role=f"{role}_norm", angles=angles)

        angles, cache = step.angles(self.rope, self.head_dim), step.cache(self.caches[0])
        query_heads, keys = rotated(b.linear(x, "query"), "query", self.num_heads), b.linear(x, "key")
        values = keys if self.values_are_keys else b.linear(x, "value")
        values = b.apply_norm_and_rope(b.heads(values, self.num_kv_heads, norm=self.value_norm, norm_role="value_norm"))
        cache.store(rotated(keys, "key", self.num_kv_heads), values)
        selected = self._run_indexer(b, step, self.indexer, x) if self.indexer else None
        sinks, gates = b.vector("sinks") if self.sinks else None, self._gates(b, x)
        queries, scale = b.apply_norm_and_rope(query_heads), self.scale or self.head_dim**-0.5
        return cache.attend(queries, scale, selected, sinks=sinks, gates=gates, consumer="output")

    def _gates(self, b: ModelBuilder, x: Value) -> Value | None:
        if self.head_gate:
            heads = b.apply("repeat_channels", b.linear(x, "head_gate"), self.head_dim)
            return b.with_shape(b.apply("join_heads", heads), None, self.num_heads * self.head_dim)
        return b.linear(x, "output_gate") if self.output_gate else None

    def _run_indexer(self, b: ModelBuilder, step: Step, indexer: Indexer, x: Value) -> Selection | None:
        def rotated(y: Value, role: str, count: int, pool_size: int) -> Value:
            angles = step.angles(self.rope, indexer.head_dim, pool_size)
            return b.apply_norm_and_rope(b.heads(y, count, norm=indexer.norm, norm_role=f"{role}_norm", angles=angles))

        keys = b.linear(x, "index_key")
        if indexer.pool_size:
            equal_weights = b.filled(x, indexer.head_dim), b.filled_vector(indexer.pool_size * indexer.head_dim)
            keys = pooled(b, step, "index", indexer.cache, keys, *equal_weights)
        keys = rotated(keys, "index_key", 1, indexer.tokens_per_key)
        queries = rotated(b.linear(x, "index_query"), "index_query", indexer.num_heads, 1)
        if isinstance(indexer, BlockIndexer):
            return indexer.select_pages(b, step, keys, queries)
        indexer.select(b, step, keys, queries, b.filled(x, indexer.num_heads, 1.0))
        return self.selected(b, step)

    def load_weights(self, w: WeightLoader) -> None:
        size, heads, kv_heads = self.head_dim, self.num_heads, self.num_kv_heads
        channels = self.rope.channel_order(size, interleaved=w.map.rope_interleaved)
        query_size = 2 * size if self.output_gate else size  # Each head's gate follows its query.
        outputs = {"query": heads * query_size, "key": kv_heads * size}
        orders = {"query": in_each_head(channels, heads, query_size), "key": in_each_head(channels, kv_heads, size)}
        if not self.values_are_keys:
            outputs["value"], orders["value"] = kv_heads * self._value_size, np.arange(kv_heads * self._value_size)
        start = 0
        for role, order in orders.items():
            rows = range(start, start := start + outputs[role])
            matrix, bias = w.part_of_qkv(role, rows, sum(outputs.values()), has_bias=self.qkv_bias)
            parts = {role: order}
            if role == "query" and self.output_gate:
                parts["output_gate"] = in_each_head(np.arange(size, query_size), heads, query_size)
            for part, part_rows in parts.items():
                is_in_order = np.array_equal(part_rows, np.arange(matrix.shape[0]))
                w.add(part, matrix if is_in_order else matrix.rows(part_rows), min_bits=6 if role == "query" else 8)
                if bias is not None:
                    w.add_values(f"{part}_bias", bias[part_rows])
            if role != "value" and (self.qk_norm or self.full_qk_norm):
                norm_order = channels if self.qk_norm else order
                w.add_norm(f"{role}_norm", len(norm_order), norm_order)
        if self.value_norm:
            w.add_values("value_norm", np.ones(size))
        if self.sinks:
            w.add_vector("sinks", heads)
        if self.head_gate:
            w.add_linear("head_gate", heads, w.hidden_size, min_bits=8)
        w.add_linear("output", w.hidden_size, heads * self._value_size, bias=self.output_bias, min_bits=6)
        if self.indexer:
            self._load_indexer(w, self.indexer)

    def _load_indexer(self, w: WeightLoader, indexer: Indexer) -> None:
        size, roles = indexer.head_dim, ("index_query", "index_key")
        order = self.rope.channel_order(size, interleaved=w.map.index_rope_interleaved)
        for role, matrix in zip(roles, w.pair(roles, (indexer.num_heads * size, size), w.hidden_size), strict=True):
            w.add(role, matrix.rows(in_each_head(order, matrix.shape[0] // size, size)), min_bits=8)
            w.add_norm(f"{role}_norm", size, order)
