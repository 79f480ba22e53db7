"""The keys that all of transformers' decoders have in `config.json`, and the parts of a model that follow from them."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict

from pydantic import Field, model_validator

from ktiree.checkpoints.fields import Count, Flag, LayerCount, Length, Positive, Section, Size, TokenId
from ktiree.checkpoints.rope_parameters import RopeParameters, Theta
from ktiree.modeling.layers import MLP, MtpProjection, Op, RMSNorm, Rope
from ktiree.modeling.spec import Block, DraftHead, Layer, ModelSpec
from ktiree.tables.activations import Activation, name_in_config, named_activation
from ktiree.utils.arguments import require

AttentionType = Literal["full_attention", "sliding_attention"]
# These keys change the arithmetic, so a family that does not declare one accepts only its neutral values.
_NEUTRAL: dict[str, list[Any]] = {
    "swiglu_limit": [None, 0],
    "is_causal": [True],
    "layer_types": [None, "full_attention"],
    "per_layer_config": [None, {}],
}


class HeadSizes(TypedDict):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class DecoderConfig(Section):
    """A family's config adds its own keys, and overrides these where transformers gives it other defaults."""

    default_rope: ClassVar[dict[str, Any]] = {}  # For a config without rope_parameters or rope_scaling.

    vocab_size: Annotated[TokenId, Field(ge=1)]
    hidden_size: Size
    intermediate_size: Size | None = None
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Annotated[Count, Field(le=4096)] | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Annotated[Length, Field(ge=1)] = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: Flag = False
    # transformers 5 writes rope_parameters, in some families one for each type of layer. Version 4 wrote the others.
    rope_parameters: RopeParameters | None = None
    rope_parameters_by_type: dict[str, RopeParameters] = {}  # noqa: RUF012 (pydantic copies defaults)
    rope_scaling: RopeParameters | None = None
    rope_theta: Theta | None = 10000.0
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in _NEUTRAL.keys() & given.keys() - cls.model_fields.keys():
            for value in given[key] if isinstance(given[key], list) else [given[key]]:
                require(value in _NEUTRAL[key], f"{key} = {value!r} is not supported in this family")
        rope = given.get("rope_parameters")
        if rope in (None, {}) and not given.get("rope_scaling"):
            rope = cls.default_rope
        by_type = {key: each for key, each in rope.items() if isinstance(each, dict)} if isinstance(rope, dict) else {}
        return given | {"rope_parameters": None if by_type else rope, "rope_parameters_by_type": by_type}

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        count = self.num_hidden_layers
        for key, types in self:
            is_per_layer = key.endswith("_types") and types is not None
            require(not is_per_layer or len(types) == count, f"{key} must have an entry for each of the {count} layers")
        return self

    @property
    def layer_indices(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def norm(self) -> RMSNorm:
        return RMSNorm(eps=self.rms_norm_eps)

    @property
    def heads(self) -> HeadSizes:
        count = self.num_attention_heads
        head_dim = self.hidden_size // count if self.head_dim is None else self.head_dim
        require(head_dim, "head_dim must be positive")
        return {"num_heads": count, "num_kv_heads": self.num_key_value_heads or count, "head_dim": head_dim}

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("hidden_act", self.hidden_act))

    @property
    def rope(self) -> RopeParameters:
        """Returns the RoPE settings that are not given by type of layer."""
        require(not self.rope_parameters_by_type, "rope_parameters must be an object with one RoPE's settings")
        return self._merged(self.rope_parameters, self.rope_scaling)

    def rope_for(self, layer_type: str) -> RopeParameters | None:
        """Returns the RoPE settings of one type of layer, or None if the config does not give them by type."""
        if not (by_type := self.rope_parameters_by_type):
            return None
        require(layer_type in by_type, f"rope_parameters must have settings for {layer_type}")
        require(
            not (self.rope_scaling and self.rope_scaling.model_fields_set), "rope_scaling must be in rope_parameters"
        )
        return self._merged(by_type[layer_type])

    def build_rope(self, rope: RopeParameters | None = None, head_dim: int = 0, *, partial: bool = False) -> Rope:
        """Builds RoPE for heads of the usual size, or of `head_dim`. Only a `partial` one may leave channels out."""
        rope, head_dim = rope or self.rope, head_dim or self.heads["head_dim"]
        share = 1 if rope.rope_type == "proportional" else rope.partial_rotary_factor or 1
        require(partial or rope.rotary_dim or share == 1, f"partial_rotary_factor = {share} is not supported here")
        size = rope.rotary_dim or int(head_dim * share)
        require(size in range(2, head_dim + 1, 2), f"RoPE cannot rotate {size} of a head's {head_dim} channels")
        return rope.build(size)

    def mlp(self, intermediate_size: int | None = None, *, bias: bool = False) -> MLP:
        size = intermediate_size or self.intermediate_size or 0
        require(size, "intermediate_size is missing")
        return MLP(intermediate_size=size, activation=self.activation, bias=bias)

    def layer(self, *ops: Op) -> Layer:
        """Builds the usual layer, in which each operation has a norm before it."""
        return Layer(tuple(Block(op, pre_norm=self.norm) for op in ops))

    def model(self, layers: Iterable[Layer], **options: Any) -> ModelSpec:
        """Builds the model around these layers. The `options` are further fields of `ModelSpec`."""
        ropes = [self._merged(each) for each in self.rope_parameters_by_type.values()] or [self.rope]
        return ModelSpec(
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_positions=max(self.max_position_embeddings, *(rope.extended_context for rope in ropes)),
            layers=tuple(layers),
            final_norm=self.norm,
            tie_word_embeddings=self.tie_word_embeddings,
            **options,
        )

    def mtp_head(self, *ops: Op, **options: Any) -> DraftHead:
        """Builds a head for multi-token prediction with one layer. The `options` are further fields of `DraftHead`."""
        options = {"projection": MtpProjection(norm=self.norm)} | options
        return DraftHead(hidden_size=self.hidden_size, layers=(self.layer(*ops),), final_norm=self.norm, **options)

    def _merged(self, *sections: RopeParameters | None) -> RopeParameters:
        values = self.model_dump(include={"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"})
        for section in filter(None, sections):
            values |= section.model_dump(exclude_unset=True)
        return RopeParameters.model_construct(**values).replace(max_position_embeddings=self.max_position_embeddings)


def window_for(layer_type: str, sliding_window: int | None) -> int:
    """Returns a layer's sliding window, or 0 if it attends to all tokens."""
    is_sliding = layer_type == "sliding_attention"
    require(sliding_window or not is_sliding, "layer_types = 'sliding_attention' needs a sliding_window")
    return (sliding_window or 0) if is_sliding else 0


def every_nth_is_full(period: int, layers: range) -> list[AttentionType]:
    return ["sliding_attention" if (index + 1) % period else "full_attention" for index in layers]
