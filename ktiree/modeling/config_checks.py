"""Checks the values that a checkpoint gives for a `ModelConfig`, and works out the rest."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree import arguments
from ktiree.activations import name_in_config
from ktiree.errors import ArgumentError
from ktiree.modeling.config import MOST_EXPERTS, ModelConfig
from ktiree.modeling.layer_patterns import LayerRules, layers_by_kind
from ktiree.modeling.rope import read_rope, yarn_positions

# Far above any real model, so that an absurd file is refused before any work is done.
_LIMITS = {"layers": 1024, "experts": MOST_EXPERTS, "vocabulary": 2**22, "taps": 64}
_LIMITS |= dict.fromkeys(("max_positions", "window", "query_growth_period"), 2**31 - 1)
_LIMITS |= dict.fromkeys(("head_dim", "window_head_dim", "plain_dim", "rotary_dim", "value_dim", "latent_rank"), 4096)
_LIMITS |= dict.fromkeys(("index_dim", "recurrent_key_dim", "recurrent_value_dim"), 4096)
_OTHER_SIZES = 2**18
_ZERO_IS_NONE = ("logits_cap", "swiglu_limit", "query_growth")


@dataclass(frozen=True, kw_only=True)
class _Indirect:
    """What configs give in place of some fields."""

    has_experts: bool = True
    has_window: bool = True
    shared_experts: int = 0
    plain_dim: int = 0  # The channels of a latent head that do not rotate.
    rotary_share: float = 1.0
    embedding_by_root: bool = False  # Its multiplier is the square root of its width.


def checked_config(
    values: dict[str, Any], keys: dict[str, str], rope: dict[str, Any], window_rope: dict[str, Any] | None = None
) -> ModelConfig:
    """Messages call each field by its name in `keys`. Without a `window_rope`, all layers have the same."""
    indirect, rules = _Indirect(**_checked(_Indirect, values, keys)), LayerRules(**_checked(LayerRules, values, keys))
    model = ModelConfig(**_with_implied(_checked(ModelConfig, values, keys), indirect, keys))
    model = dataclasses.replace(model, **layers_by_kind(model, rules, values, keys))
    _require_consistency(model, keys)

    turns, gain, latent_gain = read_rope(rope, model.rotary_dim, model.max_positions)
    window_turns: tuple[float, ...] = ()
    if window_rope:
        window_turns, window_gain, _ = read_rope(
            window_rope, model.window_head_dim or model.rotary_dim, model.max_positions
        )
        if window_gain != gain:
            raise ArgumentError("RoPE's attention factor must be the same in layers with and without a window")
    return dataclasses.replace(
        model,
        rope_turns=turns,
        window_rope_turns=window_turns,
        rope_gain=gain,
        attention_scale=(model.attention_scale or model.head_dim**-0.5) * (latent_gain if model.latent_rank else 1),
        yarn_positions=min(yarn_positions(rope, model.max_positions), _LIMITS["max_positions"]),
    )


def _with_implied(given: dict[str, Any], indirect: _Indirect, keys: dict[str, str]) -> dict[str, Any]:
    if "latent_rank" in given:
        sizes = given | {"plain_dim": indirect.plain_dim}
        if missing := [name for name in ("plain_dim", "rotary_dim", "value_dim") if not sizes.get(name)]:
            raise ArgumentError(f"{keys[missing[0]]} is missing")
        given["head_dim"] = indirect.plain_dim + given["rotary_dim"]
    given.setdefault("kv_heads", given["query_heads"])
    given.setdefault("head_dim", max(1, given["hidden"] // given["query_heads"]))
    given.setdefault("rotary_dim", int(given["head_dim"] * indirect.rotary_share))
    if indirect.embedding_by_root:
        given["embedding_multiplier"] = given["hidden"] ** 0.5
    if not indirect.has_window:
        given["window"] = 0
    if not indirect.has_experts:
        given |= {"experts": 0, "experts_per_token": 0}
    if given.get("experts"):
        given.setdefault("expert_intermediate", given["intermediate"])
        given.setdefault("shared_intermediate", indirect.shared_experts * given["expert_intermediate"])
    return given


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
        elif field.type is float and not (value == 0 and field.name in _ZERO_IS_NONE):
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
    require(
        model.sigmoid_routes or model.chosen_groups == model.route_groups, "softmax routes cannot have {route_groups}"
    )
    if model.route_groups > 1:
        size, rest = divmod(model.experts, model.route_groups)
        require(size >= 2 and not rest, "{experts} must make {route_groups} equal groups of at least 2")
        require(model.experts_per_token <= size * model.chosen_groups, "{chosen_groups} leaves too few experts")
    require(
        model.query_heads % (model.window_kv_heads or 1) == 0, "{query_heads} must be a multiple of {window_kv_heads}"
    )
    require(model.window_head_dim % 2 == 0, "{window_head_dim} must be even")
    require(model.query_growth_period or not model.query_growth, "{query_growth_period} is missing")
    require(not (model.post_norms and model.experts) or model.shared_intermediate, "{shared_intermediate} is missing")
    if model.recurrent_layers:
        require(len(model.recurrent_layers) < model.layers, "at least one layer must have attention")
        require(model.activation == "silu", "{activation} must be silu in a model with a delta net")
        require(model.taps >= 2, "{taps} must be at least 2")
        is_even = model.recurrent_key_heads and model.recurrent_value_heads % model.recurrent_key_heads == 0
        require(is_even, "{recurrent_value_heads} must be a multiple of {recurrent_key_heads}")
    if model.index_tokens:
        require(model.query_rank, "{query_rank} is missing")
        require(model.index_dim >= model.rotary_dim, "{index_dim} must be at least {rotary_dim}")
        require(0 not in model.shared_index_layers, "the first layer must have an indexer")
    # The kernels of these features take whole vectors.
    multiples = {"head_dim": 32} if model.gates_attention else {}
    multiples |= {"recurrent_key_dim": 16, "recurrent_value_dim": 32} if model.recurrent_layers else {}
    multiples |= {"index_heads": 4, "index_dim": 2, "latent_rank": 16, "rotary_dim": 8} if model.index_tokens else {}
    for field, step in multiples.items():
        size = getattr(model, field)
        require(size and size % step == 0, f"{{{field}}} is {size}; only positive multiples of {step} are supported")
