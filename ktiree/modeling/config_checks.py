"""Checks the values that a checkpoint gives for a `ModelConfig`, and works out the rest."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.modeling.config import ROUTE_SCORES, ModelConfig
from ktiree.modeling.consistency import require_consistency
from ktiree.modeling.layer_patterns import LayerRules, layers_by_kind
from ktiree.modeling.rope import read_rope, yarn_positions
from ktiree.tables.activations import name_in_config
from ktiree.tables.layouts import MAX_EXPERTS
from ktiree.utils import arguments

# Far above any real model, so that an absurd file is refused before any work is done.
_LIMITS = {"layers": 1024, "experts": MAX_EXPERTS, "vocabulary": 2**22, "taps": 64}
_LIMITS |= dict.fromkeys(("max_positions", "window", "query_growth_period"), 2**31 - 1)
_LIMITS |= dict.fromkeys(("head_dim", "window_head_dim", "plain_dim", "rotary_dim", "value_dim", "latent_rank"), 4096)
_LIMITS |= dict.fromkeys(("recurrent_key_dim", "recurrent_value_dim"), 4096) | {"index_dim": 512}
_LIMITS |= {"streams": 16, "sinkhorn_rounds": 1000, "longest_ngram": 16, "ngram_taps": 16, "ngram_end_token": 2**22}
_OTHER_SIZES = 2**18
_ZERO_IS_NONE = ("logits_cap", "swiglu_limit", "query_growth")
_CHOICES = {"recurrent_gate": ("silu", "sigmoid"), "route_score": tuple(ROUTE_SCORES)}


@dataclass(frozen=True, kw_only=True)
class _Indirect:
    """What configs give in place of some fields."""

    has_experts: bool = True
    has_window: bool = True
    has_rope: bool = True
    shared_experts: int = 0
    plain_dim: int = 0  # The channels of a latent head that do not rotate.
    rotary_share: float = 1.0
    embedding_by_root: bool = False  # Its multiplier is the square root of its width.
    yarn_scales_softmax: bool = True  # YaRN's `mscale_all_dim` multiplies latent attention's scale.


def checked_config(
    values: dict[str, Any], keys: dict[str, str], rope: dict[str, Any], window_rope: dict[str, Any] | None = None
) -> ModelConfig:
    """Messages call each field by its name in `keys`. Without a `window_rope`, all layers have the same."""
    if isinstance(ends := values.get("ngram_end_token"), list) and ends:
        values = values | {"ngram_end_token": ends[0]}
    indirect, rules = _Indirect(**_checked(_Indirect, values, keys)), LayerRules(**_checked(LayerRules, values, keys))
    model = ModelConfig(**_with_implied(_checked(ModelConfig, values, keys), indirect, keys))
    model = dataclasses.replace(model, **layers_by_kind(model, rules, values, keys))
    require_consistency(model, keys, has_rope=indirect.has_rope)
    if model.ngram_layers and values.get("ngram_end_token") is None:
        raise ArgumentError(f"{keys['ngram_end_token']} is missing")

    turns, gain, latent_gain = read_rope(rope, model.rotary_dim, model.max_positions)
    if not (model.latent_rank and indirect.yarn_scales_softmax):
        latent_gain = 1.0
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
        attention_scale=(model.attention_scale or model.head_dim**-0.5) * latent_gain,
        yarn_positions=min(yarn_positions(rope, model.max_positions), _LIMITS["max_positions"]),
    )


def _with_implied(given: dict[str, Any], indirect: _Indirect, keys: dict[str, str]) -> dict[str, Any]:
    if "latent_rank" in given:
        sizes = given | {"plain_dim": indirect.plain_dim}
        needed = "plain_dim", *["rotary_dim"] * indirect.has_rope, "value_dim"
        if missing := [name for name in needed if not sizes.get(name)]:
            raise ArgumentError(f"{keys[missing[0]]} is missing")
        given["head_dim"] = indirect.plain_dim + given.setdefault("rotary_dim", 0)
    given.setdefault("kv_heads", given["query_heads"])
    given.setdefault("head_dim", max(1, given["hidden"] // given["query_heads"]))
    given.setdefault("rotary_dim", int(given["head_dim"] * indirect.rotary_share))
    given.setdefault("ngram_dim", given["hidden"] if "longest_ngram" in given else 0)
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
        elif field.name in _CHOICES:
            checked[field.name] = arguments.choice(key, value, _CHOICES[field.name])
        elif field.name == "decay_bound":
            checked[field.name] = arguments.real(key, value, -1e30, 0)
        elif field.type is int:
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            if size := arguments.integer(key, whole, int(field.default != 0), _LIMITS.get(field.name, _OTHER_SIZES)):
                checked[field.name] = size
        elif field.type is float and not (value == 0 and value is not False and field.name in _ZERO_IS_NONE):
            checked[field.name] = arguments.real(key, value, 1e-30, 1e30)
        elif field.type is bool:
            if value not in (True, False):
                raise ArgumentError(f"{key} must be true or false, not {value!r}")
            checked[field.name] = bool(value)
    return checked
