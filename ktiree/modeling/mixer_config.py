"""The part of a `ModelConfig` that describes its layers' mixers."""

from dataclasses import dataclass

from ktiree.modeling.mixer_specs import (
    CompressedAttention,
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Mixer,
    QueryGrowth,
    RmsNorm,
    Rope,
)

_LAYER_NORM = RmsNorm(epsilon=1e-6)  # That of latent attention's indexer ignores the config's epsilon.


@dataclass(frozen=True, kw_only=True)
class MixerConfig:
    query_heads: int
    kv_heads: int = 0
    head_dim: int = 0
    attention_scale: float = 0.0
    input_biases: bool = False  # Of queries, keys and values.
    output_bias: bool = False
    head_norms: bool = False  # Queries and keys are normalized head by head,
    row_norms: bool = False  # or across all heads.
    rotary_dim: int = 0  # The first channels of a head, or with latent attention the last.
    rope_turns: tuple[float, ...] = ()  # Per position, for each pair of rotary channels.
    rope_gain: float = 1.0
    value_norm: bool = False
    values_are_keys: bool = False  # In layers without a window.
    sinks: bool = False
    gates_attention: bool = False

    window_layers: tuple[int, ...] = ()
    window: int = 0
    window_kv_heads: int = 0  # These three replace the other layers', if they are given.
    window_head_dim: int = 0
    window_rope_turns: tuple[float, ...] = ()

    latent_rank: int = 0
    query_rank: int = 0
    value_dim: int = 0
    latent_epsilon: float = 1e-6  # Most families ignore the config's epsilon there.
    query_growth: float = 0.0
    query_growth_period: int = 0

    output_groups: int = 0  # Only compressed attention has them. Its layers without entries have the windows' RoPE.
    output_rank: int = 0
    indexed_pool_layers: tuple[int, ...] = ()
    indexed_pool: int = 0
    heavy_pool_layers: tuple[int, ...] = ()
    heavy_pool: int = 0

    index_heads: int = 0
    index_dim: int = 0
    index_tokens: int = 0  # Or in compressed attention, entries.
    index_pool: int = 0
    shared_index_layers: tuple[int, ...] = ()

    recurrent_layers: tuple[int, ...] = ()
    recurrent_key_heads: int = 0
    recurrent_key_dim: int = 0
    recurrent_value_heads: int = 0
    recurrent_value_dim: int = 0
    taps: int = 0
    cycles_key_heads: bool = False
    recurrent_gate: str = "silu"
    decays_by_row: bool = False
    decay_bound: float = 0.0

    def mixer(self, layer: int, norm: RmsNorm) -> Mixer:
        if layer in self.recurrent_layers:
            return GatedDeltaNet(
                key_heads=self.recurrent_key_heads,
                key_dim=self.recurrent_key_dim,
                value_heads=self.recurrent_value_heads,
                value_dim=self.recurrent_value_dim,
                taps=self.taps,
                norm=norm,
                cycles_key_heads=self.cycles_key_heads,
                has_sigmoid_gate=self.recurrent_gate == "sigmoid",
                decays_by_row=self.decays_by_row,
                decay_bound=self.decay_bound,
            )
        if self.output_groups:
            return self._compressed_attention(layer, norm)
        return self._latent_attention(layer) if self.latent_rank else self._grouped_attention(layer, norm)

    def _grouped_attention(self, layer: int, norm: RmsNorm) -> GroupedAttention:
        kv_heads, head_dim, turns = self.kv_heads, self.head_dim, self.rope_turns
        has_window = layer in self.window_layers
        if has_window:
            kv_heads, head_dim = self.window_kv_heads or kv_heads, self.window_head_dim or head_dim
            turns = self.window_rope_turns or turns
        return GroupedAttention(
            query_heads=self.query_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=self.attention_scale,
            rope=Rope(turns=turns, gain=self.rope_gain),
            qkv_biases=self.input_biases,
            output_bias=self.output_bias,
            head_norm=norm if self.head_norms else None,
            row_norm=norm if self.row_norms else None,
            value_norm=norm if self.value_norm else None,
            values_are_keys=self.values_are_keys and not has_window,
            window=self.window if has_window else 0,
            sinks=self.sinks,
            gates_output=self.gates_attention,
            indexer=self._indexer(layer, norm),
        )

    def _latent_attention(self, layer: int) -> LatentAttention:
        growth = QueryGrowth(rate=self.query_growth, period=self.query_growth_period)
        return LatentAttention(
            query_heads=self.query_heads,
            plain_dim=self.head_dim - self.rotary_dim,
            value_dim=self.value_dim,
            latent_rank=self.latent_rank,
            query_rank=self.query_rank,
            latent_norm=RmsNorm(epsilon=self.latent_epsilon),
            scale=self.attention_scale,
            rope=Rope(turns=self.rope_turns, gain=self.rope_gain),
            output_bias=self.output_bias,
            query_growth=growth if growth.rate else None,
            indexer=self._indexer(layer, _LAYER_NORM),
        )

    def _compressed_attention(self, layer: int, norm: RmsNorm) -> CompressedAttention:
        pool, indexer = self.heavy_pool if layer in self.heavy_pool_layers else 0, None
        if layer in self.indexed_pool_layers:
            pool = self.indexed_pool
            sizes = {"heads": self.index_heads, "head_dim": self.index_dim, "top_k": self.index_tokens}
            indexer = Indexer(**sizes, key_norm=norm, is_shared=False, pool=pool)
        return CompressedAttention(
            query_heads=self.query_heads,
            head_dim=self.head_dim,
            query_rank=self.query_rank,
            output_groups=self.output_groups,
            output_rank=self.output_rank,
            norm=norm,
            scale=self.attention_scale,
            rope=Rope(turns=self.rope_turns if pool else self.window_rope_turns, gain=self.rope_gain),
            window=self.window,
            pool=pool,
            indexer=indexer,
        )

    def _indexer(self, layer: int, key_norm: RmsNorm) -> Indexer | None:
        if not self.index_tokens:
            return None
        return Indexer(
            heads=self.index_heads,
            head_dim=self.index_dim,
            top_k=self.index_tokens // max(self.index_pool, 1),
            key_norm=key_norm,
            is_shared=layer in self.shared_index_layers,
            pool=self.index_pool,
        )
