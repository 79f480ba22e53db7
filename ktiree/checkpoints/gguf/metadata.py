"""Reads a GGUF file's metadata as the config of a family. Its keys and tensor names are the same for all."""

import dataclasses
from typing import Any

from ktiree import arguments
from ktiree.checkpoints.gguf.missing_keys import assumed_values, shown_by_tensors
from ktiree.checkpoints.tensors import Tensors
from ktiree.errors import ArgumentError
from ktiree.modeling.config import ModelConfig, checked_config
from ktiree.modeling.families import Family, family_descriptions, listed

_KEYS = {
    "layers": "block_count",
    "hidden": "embedding_length",
    "intermediate": "feed_forward_length",
    "query_heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_positions": "context_length",
    "epsilon": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "latent_rank": "attention.kv_lora_rank",
    "query_rank": "attention.q_lora_rank",
    "experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "expert_intermediate": "expert_feed_forward_length",
    "first_routed_layer": "leading_dense_block_count",
    "shared_experts": "expert_shared_count",
    "shared_intermediate": "expert_shared_feed_forward_length",
    "renormalize_routes": "expert_weights_norm",
    "route_groups": "expert_group_count",
    "chosen_groups": "expert_group_used_count",
    "route_scale": "expert_weights_scale",
    "attention_scale": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_divisor": "logit_scale",
}
_TENSORS: dict[str, str | list[str]] = {
    "attention_norm": "attn_norm",
    "query": ["attn_q", "attn_q_b"],
    "key": ["attn_k", "attn_k_b"],
    "value": ["attn_v", "attn_v_b"],
    "query_key_value": "attn_qkv",
    "output": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "query_latent": "attn_q_a",
    "query_latent_norm": "attn_q_a_norm",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "key_value": "attn_kv_b",
    "ffn_norm": ["ffn_norm", "post_attention_norm"],
    "router": "ffn_gate_inp",
    "route_bias": "exp_probs_b",
    "shared_router": "ffn_gate_inp_shexp",
    **{role: f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}
# Keys that change the arithmetic in ways that ktiree lacks, with the value that does not.
_NEUTRAL = {
    **dict.fromkeys(("attention.sliding_window", "attention.clamp_kqv", "attention.max_alibi_bias"), 0),
    **dict.fromkeys(("attention.temperature_scale", "attn_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp", "router_logit_softcapping"), 0),
    **dict.fromkeys(("rope.dimension_sections", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "attention.causal"), 1),
    "hidden_activation": "silu",
}
_ROPE_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_ROPE_DIVISORS = "rope_freqs.weight"
_SOFTMAX, _SIGMOID = 1, 2


def read_metadata(metadata: dict[str, Any], tensors: Tensors) -> tuple[ModelConfig, Family]:
    families = [each for each in family_descriptions().values() if "gguf" in each]
    known = dict.fromkeys(each["gguf"]["architecture"] for each in families)
    name = arguments.choice("general.architecture", metadata.get("general.architecture"), known)
    own = own_keys(metadata)
    is_routed = bool(own.get("expert_count")) or any(".ffn_gate_inp." in name for name in tensors.stored)
    # Llama and Mixtral share a name.
    description = max(
        (each for each in families if each["gguf"]["architecture"] == name),
        key=lambda each: ("experts" in each["config"]) == is_routed,
    )
    keys = {field: f"{name}.{key}" for field, key in _KEYS.items()}
    given = {field: own[key] for field, key in _KEYS.items() if key in own}
    if extra := [field for field in given if given[field] and field not in description["config"]]:
        raise ArgumentError(f"{keys[extra[0]]} is not supported in a {name} model")
    configurable = description["config"].keys() | {"vocabulary", "tied_embedding", "dense_layers"}
    if "shared_experts" in configurable:
        configurable.add("shared_intermediate")
    # The defaults of `config.json` say nothing about a file. The others are facts of the family.
    facts = {field: value for field, value in description["defaults"].items() if field not in configurable}
    _refuse_missing_features(name, own, bool(facts.get("sigmoid_routes")), tensors)
    found = shown_by_tensors(tensors, given) | given
    values = facts | description["gguf"] | {field: value for field, value in found.items() if field in configurable}
    rope = _rope_settings(name, own)
    keys |= {setting: f"{name}.rope.scaling.{key}" for setting, key in _ROPE_KEYS.items()}
    assumed, assumed_rope = assumed_values(description["gguf"], values, rope, keys)
    values, rope = values | assumed, rope | assumed_rope

    def size(key: str, older_key: str = "") -> int:
        return arguments.integer(f"{name}.{key}", own.get(key, own.get(older_key, 0)), 0, 2**64)

    if "block_count" in own:
        values["layers"] = size("block_count") - size("nextn_predict_layers")  # Those are for speculation.
    values["rotary_dim"] = size("rope.dimension_count")
    if "latent_rank" in description["config"]:
        keys |= dict.fromkeys(("plain_dim", "value_dim"), f"{name}.attention.key_length_mla")
        keys["rotary_dim"] = f"{name}.rope.dimension_count"
        values["plain_dim"] = size("attention.key_length_mla", "attention.key_length") - values["rotary_dim"]
        values["value_dim"] = size("attention.value_length_mla", "attention.value_length")
    model = checked_config(values, keys, rope | {"rope_theta": values["rope_theta"]})
    if not model.latent_rank and size("attention.value_length") not in (0, model.head_dim):
        raise ArgumentError(f"{name}.attention.value_length is not supported, unless it is the keys', {model.head_dim}")

    names = {role: [f"blk.{{layer}}.{stem}" for stem in listed(stems)] for role, stems in _TENSORS.items()}
    names |= {"embedding": ["token_embd"], "final_norm": ["output_norm"], "head": ["output"]}
    return _with_divisors(model, tensors), Family(names, bool(values.get("interleaves_rope")))


def own_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """The architecture's keys without its name. A list with one value for all layers becomes that value."""
    prefix = f"{metadata.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: value[0] if isinstance(value, list) and len(set(value)) == 1 else value for key, value in own.items()}


def _refuse_missing_features(name: str, own: dict[str, Any], sigmoid_routes: bool, tensors: Tensors) -> None:
    has_route_bias = any(".exp_probs_b." in name for name in tensors.stored)
    gating = own.get("expert_gating_func") or (_SIGMOID if has_route_bias else _SOFTMAX)
    if gating != (_SIGMOID if sigmoid_routes else _SOFTMAX):
        raise ArgumentError(f"{name}.expert_gating_func must be {'sigmoid' if sigmoid_routes else 'softmax'}")
    for key, neutral in _NEUTRAL.items():
        if own.get(key, neutral) not in (neutral, []):
            raise ArgumentError(f"{name}.{key} is not supported")


def _rope_settings(name: str, own: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: own[f"rope.scaling.{theirs}"] for key, theirs in _ROPE_KEYS.items() if f"rope.scaling.{theirs}" in own
    }
    kind = arguments.choice(
        f"{name}.rope.scaling.type", settings.get("rope_type", "linear"), ["none", "linear", "yarn"]
    )
    if tenth := own.get(key := "rope.scaling.yarn_log_multiplier"):
        settings |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * arguments.real(f"{name}.{key}", tenth, 0))
    factor = settings.get("factor") or own.get("rope.scale_linear") or 1
    return settings | {"rope_type": "default" if kind == "none" else kind, "factor": factor}


def _with_divisors(model: ModelConfig, tensors: Tensors) -> ModelConfig:
    """Files list the outcome of Llama 3's scaling."""
    if _ROPE_DIVISORS not in tensors.stored:
        return model
    divisors = tensors.vector(_ROPE_DIVISORS)
    if not tensors.stored[_ROPE_DIVISORS].is_local:
        return model
    if divisors.shape != (len(model.rope_turns),) or divisors.min() <= 0:
        raise ArgumentError(f"the tensor {_ROPE_DIVISORS} must hold {len(model.rope_turns)} positive numbers")
    return dataclasses.replace(model, rope_turns=tuple((model.rope_turns / divisors.astype(float)).tolist()))
