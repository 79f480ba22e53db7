"""A model as a list of layers, each with its own description.

Bundles store these classes by name and field, and saved prompts are identified by them. So no name may change, and
a new field needs a default that keeps the behaviour from before it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling.mixer_specs import (
    CacheShape,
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
from ktiree.tables.activations import Activation
from ktiree.weights.packing import padded

_SWIGLU = Activation()


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """A feed-forward network, or one expert."""

    intermediate: int
    activation: Activation = _SWIGLU
    biases: bool = False  # On each projection.


@dataclass(frozen=True, kw_only=True)
class SoftmaxRouter:
    top_k: int
    renormalize: bool = False
    bias: bool = False
    scale: float = 1.0
    scales_experts: bool = False  # Each has a factor of its own for its routes' weights.


@dataclass(frozen=True, kw_only=True)
class SigmoidRouter:
    """DeepSeek-V3's router: a bias steers the choice, which is among the best groups of experts."""

    top_k: int
    renormalize: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    score: str = "sigmoid"  # Or DeepSeek-V4's "root_softplus".
    is_listed: bool = False  # A table gives each token's experts, and the scores only weigh them.


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    experts: int
    expert: Mlp
    router: SoftmaxRouter | SigmoidRouter
    shared_expert: Mlp | None = None
    gates_shared_expert: bool = False


@dataclass(frozen=True, kw_only=True)
class HyperConnections:
    """A residual of several streams. Around each part of a layer, a doubly stochastic matrix mixes them."""

    count: int
    rounds: int  # Of Sinkhorn's normalization.
    least: float  # It is added to weights and to their sums.
    ends_with_mean: bool = False  # Otherwise with a weighted sum, like any part's input.


@dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """Qwen4's residual of several streams. A part's input is their mean, after a norm and a gate of low `rank`."""

    count: int
    rank: int


Streams = HyperConnections | GatedStreams


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    """Rows of a large table, found by hashes of the last tokens, which are added to the streams before a layer."""

    longest: int  # The n-grams have from 2 to so many tokens.
    heads: int  # Each has its own hash and takes one row.
    head_dim: int
    taps: int  # They are `longest` tokens apart.
    end_token: int  # No n-gram reaches back past it.
    norm: RmsNorm

    @property
    def reach(self) -> int:
        """The earlier tokens that its convolution spans."""
        return (self.taps - 1) * self.longest


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer_norm: RmsNorm
    mixer: Mixer
    ffn_norm: RmsNorm
    ffn: Mlp | MixtureOfExperts
    residual_multiplier: float = 1.0
    post_norm: RmsNorm | None = None  # As in Gemma 4, each part's result is normalized, and the layer's is scaled.
    ngrams: NgramEmbedding | None = None

    @property
    def networks(self) -> list[Mlp]:
        if isinstance(self.ffn, Mlp):
            return [self.ffn]
        return [self.ffn.expert, *filter(None, [self.ffn.shared_expert])]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    hidden: int
    vocabulary: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: RmsNorm
    tied_embedding: bool = False
    embedding_multiplier: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float = 0.0  # Zero is none.
    streams: Streams | None = None

    @property
    def residual_width(self) -> int:
        return self.hidden * (self.streams.count if self.streams else 1)

    @property
    def routed_layers(self) -> dict[int, MixtureOfExperts]:
        """The feed-forward parts that have routed experts, by layer."""
        return {index: layer.ffn for index, layer in enumerate(self.layers) if isinstance(layer.ffn, MixtureOfExperts)}

    @property
    def cache_groups(self) -> dict[CacheShape, list[int]]:
        """The layers of each cache group."""
        groups: dict[CacheShape, list[int]] = {}
        for index, layer in enumerate(self.layers):
            for shape in layer.mixer.caches.values():
                groups.setdefault(shape, []).append(index)
        return groups

    @property
    def recurrent_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.mixer, GatedDeltaNet)]

    @property
    def state_parts(self) -> dict[tuple[int, str], int]:
        """The floats of each part of a sequence's recurrent state, by layer and name, in their order."""
        parts: dict[tuple[int, str], int] = {}
        for index, layer in enumerate(self.layers):
            own = layer.mixer.state
            if ngrams := layer.ngrams:
                own |= {"ngram_tokens": padded(ngrams.longest), "ngram_values": ngrams.reach * self.residual_width}
            parts |= {(index, name): floats for name, floats in own.items()}
        return parts

    @property
    def state_floats(self) -> int:
        return sum(self.state_parts.values())

    @property
    def indexer(self) -> Indexer | None:
        """The first, if there is any."""
        mixers = (layer.mixer for layer in self.layers)
        return next((each.indexer for each in mixers if not isinstance(each, GatedDeltaNet) and each.indexer), None)

    def to_json(self) -> dict[str, Any]:
        """Lists each kind of layer once. Defaults are left out, so that a new field changes no model's JSON."""
        kinds = list(dict.fromkeys(self.layers))
        fields: dict[str, Any] = _encode(dataclasses.replace(self, layers=()))
        return fields | {"layer_kinds": _encode(tuple(kinds)), "layers": [kinds.index(each) for each in self.layers]}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "ModelSpec":
        """Raises `LookupError` or `TypeError` if `fields` are not as `to_json` makes them."""
        fields = dict(fields)
        kinds = fields.pop("layer_kinds")
        model: ModelSpec = _decode(fields | {"layers": [kinds[index] for index in fields["layers"]]})
        return model


_KINDS = {
    kind.__name__: kind
    for kind in (
        *(ModelSpec, LayerSpec, RmsNorm, HyperConnections, GatedStreams, NgramEmbedding),
        *(GroupedAttention, LatentAttention, CompressedAttention, Rope, QueryGrowth, Indexer, GatedDeltaNet),
        *(Mlp, Activation, MixtureOfExperts, SoftmaxRouter, SigmoidRouter),
    )
}


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    given = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    return {"kind": type(value).__name__} | {name: _encode(getattr(value, name)) for name in given}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode(each) for each in value)
    if not isinstance(value, dict):
        return value
    return _KINDS[value["kind"]](**{name: _decode(each) for name, each in value.items() if name != "kind"})
