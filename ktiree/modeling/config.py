"""The settings of a checkpoint under the names that all families share, and the layers that they describe."""

from dataclasses import dataclass

from ktiree.modeling.mixer_config import MixerConfig
from ktiree.modeling.mixer_specs import RmsNorm
from ktiree.modeling.spec import (
    GatedStreams,
    HyperConnections,
    LayerSpec,
    MixtureOfExperts,
    Mlp,
    ModelSpec,
    NgramEmbedding,
    SigmoidRouter,
    SoftmaxRouter,
    Streams,
)
from ktiree.tables.activations import named_activation

ROUTE_SCORES = {"sigmoid": "sigmoid", "sqrtsoftplus": "root_softplus"}  # Our function for a config's name.


@dataclass(frozen=True, kw_only=True)
class ModelConfig(MixerConfig):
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

    streams: int = 0
    stream_rank: int = 0  # Only gated streams have one. The others are mixed by hyper-connections.
    sinkhorn_rounds: int = 0
    least_stream_weight: float = 0.0
    streams_end_with_mean: bool = False

    ngram_layers: tuple[int, ...] = ()
    longest_ngram: int = 0
    heads_per_ngram: int = 0
    ngram_dim: int = 0  # Of all heads together.
    ngram_taps: int = 0
    ngram_end_token: int = 0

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
    route_score: str = "sigmoid"  # What such routes take in its place.
    listed_route_layers: tuple[int, ...] = ()
    route_groups: int = 1
    chosen_groups: int = 1
    route_scale: float = 1.0
    shared_intermediate: int = 0
    gates_shared: bool = False

    def spec(self) -> ModelSpec:
        """The model, layer by layer."""
        norm = RmsNorm(epsilon=self.epsilon)
        dense = self._mlp(self.intermediate, biases=self.mlp_biases)
        layers = tuple(
            LayerSpec(
                mixer_norm=norm,
                mixer=self.mixer(layer, norm),
                ffn_norm=norm,
                ffn=dense if layer in self.dense_layers else self._experts(layer),
                residual_multiplier=self.residual_multiplier,
                post_norm=norm if self.post_norms else None,
                ngrams=self._ngrams(norm) if layer in self.ngram_layers else None,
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
            streams=self._streams(),
        )

    def _streams(self) -> Streams | None:
        if not self.streams:
            return None
        if self.stream_rank:
            return GatedStreams(count=self.streams, rank=self.stream_rank)
        return HyperConnections(
            count=self.streams,
            rounds=self.sinkhorn_rounds,
            least=self.least_stream_weight,
            ends_with_mean=self.streams_end_with_mean,
        )

    def _ngrams(self, norm: RmsNorm) -> NgramEmbedding:
        heads = (self.longest_ngram - 1) * self.heads_per_ngram
        return NgramEmbedding(
            longest=self.longest_ngram,
            heads=heads,
            head_dim=self.ngram_dim // heads,
            taps=self.ngram_taps,
            end_token=self.ngram_end_token,
            norm=norm,
        )

    def _mlp(self, intermediate: int, *, biases: bool = False) -> Mlp:
        activation = named_activation(
            self.activation, self.swiglu_limit or None, self.swiglu_alpha or None, gated=not self.ungated
        )
        return Mlp(intermediate=intermediate, activation=activation, biases=biases)

    def _experts(self, layer: int) -> MixtureOfExperts:
        return MixtureOfExperts(
            experts=self.experts,
            expert=self._mlp(self.expert_intermediate, biases=self.expert_biases),
            router=self._router(layer),
            shared_expert=self._mlp(self.shared_intermediate) if self.shared_intermediate else None,
            gates_shared_expert=self.gates_shared,
        )

    def _router(self, layer: int) -> SoftmaxRouter | SigmoidRouter:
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
            score=ROUTE_SCORES[self.route_score],
            is_listed=layer in self.listed_route_layers,
        )
