"""The settings of a checkpoint under the names that all families share, and the layers that they describe."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree import arguments
from ktiree.activations import name_in_config, named_activation
from ktiree.errors import ArgumentError
from ktiree.modeling.rope import read_rope, yarn_positions
from ktiree.modeling.spec import (
    GroupedAttention,
    LatentAttention,
    LayerSpec,
    MixtureOfExperts,
    Mlp,
    ModelSpec,
    RmsNorm,
    Rope,
    SigmoidRouter,
    SoftmaxRouter,
)

# Far above any real model, so that an absurd file is refused before any work is done.
MOST_EXPERTS = 2**14
_LIMITS = {"layers": 1024, "experts": MOST_EXPERTS, "vocabulary": 2**22, "max_positions": 2**31 - 1}
_LIMITS |= dict.fromkeys(("head_dim", "plain_dim", "rotary_dim", "value_dim", "latent_rank"), 4096)
_OTHER_SIZES = 2**18
_LATENT_EPSILON = 1e-6  # The norms of latent attention ignore the config's.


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
    latent_rank: int = 0
    query_rank: int = 0
    value_dim: int = 0

    intermediate: int  # Of a dense layer.
    activation: str = "silu"
    ungated: bool = False
    mlp_biases: bool = False  # Of dense layers.
    dense_layers: tuple[int, ...] = ()
    experts: int = 0
    expert_intermediate: int = 0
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
        norm, mixer = RmsNorm(epsilon=self.epsilon), self._attention()
        dense, routed = self._mlp(self.intermediate, biases=self.mlp_biases), self._experts()
        layers = tuple(
            LayerSpec(
                mixer_norm=norm,
                mixer=mixer,
                ffn_norm=norm,
                ffn=dense if layer in self.dense_layers else routed,
                residual_multiplier=self.residual_multiplier,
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
        )

    def _attention(self) -> GroupedAttention | LatentAttention:
        rope, norm = Rope(turns=self.rope_turns, gain=self.rope_gain), RmsNorm(epsilon=self.epsilon)
        if self.latent_rank:
            return LatentAttention(
                query_heads=self.query_heads,
                plain_dim=self.head_dim - self.rotary_dim,
                value_dim=self.value_dim,
                latent_rank=self.latent_rank,
                query_rank=self.query_rank,
                latent_norm=RmsNorm(epsilon=_LATENT_EPSILON),
                scale=self.attention_scale,
                rope=rope,
                output_bias=self.output_bias,
            )
        return GroupedAttention(
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.attention_scale,
            rope=rope,
            qkv_biases=self.input_biases,
            output_bias=self.output_bias,
            head_norm=norm if self.head_norms else None,
            row_norm=norm if self.row_norms else None,
        )

    def _mlp(self, intermediate: int, *, biases: bool = False) -> Mlp:
        activation = named_activation(self.activation, gated=not self.ungated)
        return Mlp(intermediate=intermediate, activation=activation, biases=biases)

    def _experts(self) -> MixtureOfExperts:
        return MixtureOfExperts(
            experts=self.experts,
            expert=self._mlp(self.expert_intermediate),
            router=self._router(),
            shared_expert=self._mlp(self.shared_intermediate) if self.shared_intermediate else None,
            gates_shared_expert=self.gates_shared,
        )

    def _router(self) -> SoftmaxRouter | SigmoidRouter:
        if not self.sigmoid_routes:
            return SoftmaxRouter(top_k=self.experts_per_token, renormalize=self.renormalize_routes)
        return SigmoidRouter(
            top_k=self.experts_per_token,
            renormalize=self.renormalize_routes,
            groups=self.route_groups,
            chosen_groups=self.chosen_groups,
            scale=self.route_scale,
        )


@dataclass(frozen=True, kw_only=True)
class _Indirect:
    """What configs give in place of some fields."""

    first_routed_layer: int = 0
    routed_every: int = 1
    shared_experts: int = 0
    plain_dim: int = 0  # The channels of a latent head that do not rotate.
    rotary_share: float = 1.0


def checked_config(values: dict[str, Any], keys: dict[str, str], rope: dict[str, Any]) -> ModelConfig:
    """Checks a config's values and works out the rest. Messages call each field by its name in `keys`."""
    given, indirect = _checked(ModelConfig, values, keys), _Indirect(**_checked(_Indirect, values, keys))
    if "latent_rank" in given:
        if missing := [name for name in ("plain_dim", "rotary_dim", "value_dim") if not values.get(name)]:
            raise ArgumentError(f"{keys[missing[0]]} is missing")
        given["head_dim"] = indirect.plain_dim + given["rotary_dim"]
    given.setdefault("kv_heads", given["query_heads"])
    given.setdefault("head_dim", max(1, given["hidden"] // given["query_heads"]))
    given.setdefault("rotary_dim", int(given["head_dim"] * indirect.rotary_share))
    if "experts" in given:
        given.setdefault("expert_intermediate", given["intermediate"])
        given.setdefault("shared_intermediate", indirect.shared_experts * given["expert_intermediate"])
    model = ModelConfig(**given)
    _require_consistency(model, keys)

    listed = values.get("dense_layers", [])
    if not isinstance(listed, list):
        raise ArgumentError(f"{keys['dense_layers']} must be a list of layers, not {listed!r}")
    routed = range(indirect.routed_every - 1, model.layers if model.experts else 0, indirect.routed_every)
    dense = (i for i in range(model.layers) if i not in routed or i < indirect.first_routed_layer or i in listed)
    turns, gain, latent_gain = read_rope(rope, model.rotary_dim, model.max_positions)
    scale = (model.attention_scale or model.head_dim**-0.5) * (latent_gain if model.latent_rank else 1)
    stretched = min(yarn_positions(rope, model.max_positions), _LIMITS["max_positions"])
    return dataclasses.replace(
        model,
        dense_layers=tuple(dense),
        rope_turns=turns,
        rope_gain=gain,
        attention_scale=scale,
        yarn_positions=stretched,
    )


def _checked(kind: Any, values: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        key, value = keys.get(field.name, field.name), values.get(field.name)
        if value is None:
            if field.default is dataclasses.MISSING:
                raise ArgumentError(f"{key} is missing")
        elif field.name == "activation":
            checked[field.name] = name_in_config(key, value)
        elif field.type is int:
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            if size := arguments.integer(key, whole, int(field.default != 0), _LIMITS.get(field.name, _OTHER_SIZES)):
                checked[field.name] = size
        elif field.type is float:
            checked[field.name] = arguments.real(key, value, 1e-30, 1e30)
        elif field.type is bool:
            if value not in (True, False):
                raise ArgumentError(f"{key} must be true or false, not {value!r}")
            checked[field.name] = bool(value)
    return checked


def _require_consistency(model: ModelConfig, keys: dict[str, str]) -> None:
    def require(holds: object, problem: str) -> None:
        if not holds:
            raise ArgumentError(problem.format_map({name: name for name in vars(model)} | keys))

    require(model.query_heads % model.kv_heads == 0, "{query_heads} must be a multiple of {kv_heads}")
    require(model.latent_rank or model.head_dim % 2 == 0, f"heads must have an even size, not {model.head_dim}")
    rotates = model.rotary_dim in range(2, model.head_dim + 1, 2)
    require(rotates, f"RoPE cannot rotate {model.rotary_dim} of a head's {model.head_dim} channels")
    require(model.experts_per_token <= model.experts, "{experts_per_token} must not exceed {experts}")
    require(model.experts_per_token or not model.experts, "{experts_per_token} is missing")
    require(model.chosen_groups <= model.route_groups, "{chosen_groups} must not exceed {route_groups}")
    if model.route_groups > 1:
        size, rest = divmod(model.experts, model.route_groups)
        require(size >= 2 and not rest, "{experts} must make {route_groups} equal groups of at least 2")
        require(model.experts_per_token <= size * model.chosen_groups, "{chosen_groups} leaves too few experts")
