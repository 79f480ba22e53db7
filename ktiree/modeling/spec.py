"""A model as a list of layers, each with its own description.

Bundles store these classes by name and field, and saved prompts are identified by them. So no name may change, and
a new field needs a default that keeps the behaviour from before it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ktiree.activations import Activation

_SWIGLU = Activation()


class CacheShape(NamedTuple):
    """What attention keeps of each token. Layers with the same shape form a cache group."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool = False  # They are the keys' first channels.
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class RmsNorm:
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Rope:
    turns: tuple[float, ...]  # Per position, for each pair of rotary channels.
    gain: float = 1.0

    @property
    def channels(self) -> int:
        return 2 * len(self.turns)


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    """Grouped-query attention. RoPE rotates the first channels of each head."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    qkv_biases: bool = False
    output_bias: bool = False
    head_norm: RmsNorm | None = None  # Normalizes queries and keys head by head.
    row_norm: RmsNorm | None = None  # Normalizes them across all heads.
    value_norm: RmsNorm | None = None  # Head by head, without a weight.
    values_are_keys: bool = False  # As they are before their norm and RoPE.
    window: int = 0  # A query sees so many tokens, its own included. With 0 it sees all.
    sinks: bool = False  # Each head's softmax has one more score, which has no value.
    gates_output: bool = False

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.query_heads, self.kv_heads, self.head_dim, self.head_dim, window=self.window)


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """Multiplies queries by 1 + rate * ln(1 + floor(position / period))."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the tokens that a query attends to, by small keys of its own."""

    heads: int
    head_dim: int
    top_k: int
    key_norm: RmsNorm  # It is centred and has a bias, as a LayerNorm.
    is_shared: bool = False  # The layer has no indexer, and takes the last one's choice.


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention. A head's query and key are `plain_dim` channels and then the rotary ones."""

    query_heads: int
    plain_dim: int
    value_dim: int
    latent_rank: int
    query_rank: int = 0  # With 0, queries are projected in one step.
    latent_norm: RmsNorm
    scale: float
    rope: Rope
    output_bias: bool = False
    query_growth: QueryGrowth | None = None
    indexer: Indexer | None = None

    @property
    def key_dim(self) -> int:
        return self.latent_rank + self.rope.channels

    @property
    def cache_shape(self) -> CacheShape:
        if self.indexer:  # Its keys take the keys' place in a page, which cannot be empty, and the latents the values'.
            return CacheShape(self.query_heads, 1, 1 if self.indexer.is_shared else self.indexer.head_dim, self.key_dim)
        return CacheShape(self.query_heads, 1, self.key_dim, self.latent_rank, True)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """A recurrent mixer. In place of a KV cache it has a matrix for each value head, and its convolution's inputs."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    norm: RmsNorm
    cycles_key_heads: bool = False  # Value head h has key head h % key_heads. Otherwise they come in equal runs.

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim


Mixer = GroupedAttention | LatentAttention | GatedDeltaNet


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


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    experts: int
    expert: Mlp
    router: SoftmaxRouter | SigmoidRouter
    shared_expert: Mlp | None = None
    gates_shared_expert: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer_norm: RmsNorm
    mixer: Mixer
    ffn_norm: RmsNorm
    ffn: Mlp | MixtureOfExperts
    residual_multiplier: float = 1.0
    post_norm: RmsNorm | None = None  # As in Gemma 4, each part's result is normalized, and the layer's is scaled.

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

    @property
    def routed_layers(self) -> dict[int, MixtureOfExperts]:
        """The feed-forward parts that have routed experts, by layer."""
        return {index: layer.ffn for index, layer in enumerate(self.layers) if isinstance(layer.ffn, MixtureOfExperts)}

    @property
    def cache_groups(self) -> dict[CacheShape, list[int]]:
        """The layers of each cache group."""
        groups: dict[CacheShape, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if not isinstance(layer.mixer, GatedDeltaNet):
                groups.setdefault(layer.mixer.cache_shape, []).append(index)
        return groups

    @property
    def recurrent_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.mixer, GatedDeltaNet)]

    @property
    def state_shape(self) -> tuple[int, int]:
        """A sequence's recurrent state, as layers by floats."""
        sizes = [layer.mixer.state_floats for layer in self.layers if isinstance(layer.mixer, GatedDeltaNet)]
        return len(sizes), max(sizes, default=0)

    @property
    def indexer(self) -> Indexer | None:
        """The first, if there is any."""
        mixers = (layer.mixer for layer in self.layers)
        return next((each.indexer for each in mixers if isinstance(each, LatentAttention) and each.indexer), None)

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
        *(ModelSpec, LayerSpec, RmsNorm),
        *(GroupedAttention, LatentAttention, Rope, QueryGrowth, Indexer, GatedDeltaNet),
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
