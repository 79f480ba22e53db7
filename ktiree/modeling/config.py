"""The settings of a checkpoint under the names that all families share, and the layers that they describe."""

from dataclasses import dataclass

from ktiree.activations import named_activation
from ktiree.modeling.spec import (
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LayerSpec,
    Mixer,
    MixtureOfExperts,
    Mlp,
    ModelSpec,
    QueryGrowth,
    RmsNorm,
    Rope,
    SigmoidRouter,
    SoftmaxRouter,
)

MOST_EXPERTS = 2**14
_LATENT_NORM = RmsNorm(epsilon=1e-6)  # The norms of latent attention ignore the config's epsilon.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A size of 0 means that there is no such part. Bundles of format 1 store these, so a new field needs a default."""

    layers: int
    hidden: int
    vocabulary: int
    max_positions: int = 2048
    yarn_positions: int = 0  # What YaRN stretches the context to, which configs need not repeat.
    tied_embedding: bool = False
    epsilon: float = 1e-6
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float = 0.0
    post_norms: bool = False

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
    query_growth: float = 0.0
    query_growth_period: int = 0
    index_heads: int = 0
    index_dim: int = 0
    index_tokens: int = 0
    shared_index_layers: tuple[int, ...] = ()

    recurrent_layers: tuple[int, ...] = ()
    recurrent_key_heads: int = 0
    recurrent_key_dim: int = 0
    recurrent_value_heads: int = 0
    recurrent_value_dim: int = 0
    taps: int = 0
    cycles_key_heads: bool = False

    intermediate: int  # Of a dense layer.
    activation: str = "silu"
    swiglu_limit: float = 0.0
    swiglu_alpha: float = 0.0
    ungated: bool = False
    mlp_biases: bool = False  # Of dense layers.
    dense_layers: tuple[int, ...] = ()
    experts: int = 0
    expert_intermediate: int = 0
    expert_biases: bool = False  # Of the routed experts and of their router.
    scales_experts: bool = False
    experts_per_token: int = 0
    renormalize_routes: bool = False
    sigmoid_routes: bool = False  # With a bias that only steers the choice. Otherwise a softmax.
    route_groups: int = 1
    chosen_groups: int = 1
    route_scale: float = 1.0
    shared_intermediate: int = 0
    gates_shared: bool = False

    def spec(self) -> ModelSpec:
        """The model, layer by layer."""
        norm = RmsNorm(epsilon=self.epsilon)
        dense, routed = self._mlp(self.intermediate, biases=self.mlp_biases), self._experts()
        layers = tuple(
            LayerSpec(
                mixer_norm=norm,
                mixer=self._mixer(layer, norm),
                ffn_norm=norm,
                ffn=dense if layer in self.dense_layers else routed,
                residual_multiplier=self.residual_multiplier,
                post_norm=norm if self.post_norms else None,
            )
            for layer in range(self.layers)
        )
        return ModelSpec(
            hidden=self.hidden,
            vocabulary=self.vocabulary,
            max_positions=max(self.max_positions, self.yarn_positions),
            layers=layers,
            final_norm=norm,
            tied_embedding=self.tied_embedding,
            embedding_multiplier=self.embedding_multiplier,
            logits_divisor=self.logits_divisor,
            logits_cap=self.logits_cap,
        )

    def _mixer(self, layer: int, norm: RmsNorm) -> Mixer:
        if layer in self.recurrent_layers:
            return GatedDeltaNet(
                key_heads=self.recurrent_key_heads,
                key_dim=self.recurrent_key_dim,
                value_heads=self.recurrent_value_heads,
                value_dim=self.recurrent_value_dim,
                taps=self.taps,
                norm=norm,
                cycles_key_heads=self.cycles_key_heads,
            )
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
        )

    def _latent_attention(self, layer: int) -> LatentAttention:
        growth = QueryGrowth(rate=self.query_growth, period=self.query_growth_period)
        indexer = Indexer(
            heads=self.index_heads,
            head_dim=self.index_dim,
            top_k=self.index_tokens,
            key_norm=_LATENT_NORM,
            is_shared=layer in self.shared_index_layers,
        )
        return LatentAttention(
            query_heads=self.query_heads,
            plain_dim=self.head_dim - self.rotary_dim,
            value_dim=self.value_dim,
            latent_rank=self.latent_rank,
            query_rank=self.query_rank,
            latent_norm=_LATENT_NORM,
            scale=self.attention_scale,
            rope=Rope(turns=self.rope_turns, gain=self.rope_gain),
            output_bias=self.output_bias,
            query_growth=growth if growth.rate else None,
            indexer=indexer if indexer.top_k else None,
        )

    def _mlp(self, intermediate: int, *, biases: bool = False) -> Mlp:
        activation = named_activation(
            self.activation, self.swiglu_limit or None, self.swiglu_alpha or None, gated=not self.ungated
        )
        return Mlp(intermediate=intermediate, activation=activation, biases=biases)

    def _experts(self) -> MixtureOfExperts:
        return MixtureOfExperts(
            experts=self.experts,
            expert=self._mlp(self.expert_intermediate, biases=self.expert_biases),
            router=self._router(),
            shared_expert=self._mlp(self.shared_intermediate) if self.shared_intermediate else None,
            gates_shared_expert=self.gates_shared,
        )

    def _router(self) -> SoftmaxRouter | SigmoidRouter:
        if not self.sigmoid_routes:
            return SoftmaxRouter(
                top_k=self.experts_per_token,
                renormalize=self.renormalize_routes,
                bias=self.expert_biases,
                scale=self.route_scale,
                scales_experts=self.scales_experts,
            )
        return SigmoidRouter(
            top_k=self.experts_per_token,
            renormalize=self.renormalize_routes,
            groups=self.route_groups,
            chosen_groups=self.chosen_groups,
            scale=self.route_scale,
        )
