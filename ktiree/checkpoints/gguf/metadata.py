"""Reads a GGUF file's metadata as the config of a family. Its keys and tensor names are the same for all."""

import dataclasses
from typing import Any

import numpy as np

from ktiree.checkpoints.gguf.missing_keys import known_values, require_keys, shown_by_tensors
from ktiree.checkpoints.gguf.names import stems_by_role
from ktiree.errors import ArgumentError
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.config_checks import checked_config
from ktiree.modeling.families import Family, family_descriptions
from ktiree.modeling.layer_patterns import FULL, LINEAR, SLIDING
from ktiree.utils import arguments
from ktiree.weights.tensors import Tensors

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
    "logits_cap": "final_logit_softcapping",
    "window": "attention.sliding_window",
    "window_head_dim": "attention.key_length_swa",
    "full_every": "full_attention_interval",
    "query_growth": "attention.temperature_scale",
    "query_growth_period": "attention.temperature_length",
    "index_heads": "attention.indexer.head_count",
    "index_dim": "attention.indexer.key_length",
    "index_tokens": "attention.indexer.top_k",
    "recurrent_key_heads": "ssm.group_count",
    "recurrent_key_dim": "ssm.state_size",
    "recurrent_value_heads": "ssm.time_step_rank",
    "taps": "ssm.conv_kernel",
    "streams": "hyper_connection.count",
    "stream_rank": "hyper_connection.low_rank",
    "sinkhorn_rounds": "hyper_connection.sinkhorn_iterations",
    "least_stream_weight": "hyper_connection.epsilon",
}
# Lists with a flag for each layer: the field that they give, and its entries for false and for true.
_FLAGS = {
    "attention.sliding_window_pattern": ("layer_types", FULL, SLIDING),
    "attention.recurrent_layers": ("layer_types", FULL, LINEAR),
    "attention.indexer.types": ("indexer_types", "shared", "full"),
}
# Keys that change the arithmetic in ways that ktiree lacks, with the value that does not.
_NEUTRAL = {
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "attn_logit_softcapping"), 0),
    **dict.fromkeys(("attention.shared_kv_layers", "embedding_length_per_layer_input"), 0),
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
_DEFAULT_ROPE_THETA = 10000  # llama.cpp's, for every architecture.
_ROPE_DIVISORS = "rope_freqs.weight"
_GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}
_MAX_LISTED = 2**16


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
    table = description["gguf"]
    own_names = _KEYS | table.get("keys", {})
    keys = {field: f"{name}.{key}" for field, key in own_names.items()}
    given = {field: own[key] for field, key in own_names.items() if key in own}
    if extra := [field for field in given if given[field] and field not in description["config"]]:
        raise ArgumentError(f"{keys[extra[0]]} is not supported in a {name} model")
    configurable = description["config"].keys() | {"vocabulary", "tied_embedding", "dense_layers"}
    if "shared_experts" in configurable:
        configurable.add("shared_intermediate")
    # The defaults of `config.json` say nothing about a file. The others are facts of the family.
    facts = {field: value for field, value in description["defaults"].items() if field not in configurable}
    neutral = _NEUTRAL | table.get("neutral", {})
    if "swiglu_limit" in given:
        neutral |= dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), given["swiglu_limit"])
    score = facts.get("route_score", "sigmoid") if facts.get("sigmoid_routes") else "softmax"
    _refuse_missing_features(name, own, neutral, score, tensors)
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ArgumentError("rotated weights (prism.hadamard) are not supported")
    found = shown_by_tensors(tensors, given) | _as_in_a_config(given, own)
    values = {field: value for field, value in found.items() if field in configurable}
    rope = table.get("rope", {}) | _rope_settings(name, own)
    keys |= {setting: f"{name}.rope.scaling.{key}" for setting, key in _ROPE_KEYS.items()}
    values["has_indexer_types"] = "attention.indexer.types" in own

    def size(key: str, older_key: str = "") -> int:
        return arguments.integer(f"{name}.{key}", own.get(key, own.get(older_key, 0)), 0, 2**64)

    if "block_count" in own:
        values["layers"] = size("block_count") - size("nextn_predict_layers")  # Those are for speculation.
    known_fields, known_rope = known_values(table, values, rope, keys)
    require_keys(table, own, values | known_fields, keys)
    values, rope = {"rope_theta": _DEFAULT_ROPE_THETA} | facts | table | known_fields | values, rope | known_rope
    values["rotary_dim"] = size("rope.dimension_count")
    if "latent_rank" in description["config"]:
        keys |= dict.fromkeys(("plain_dim", "value_dim"), f"{name}.attention.key_length_mla")
        keys["rotary_dim"] = f"{name}.rope.dimension_count"
        values["plain_dim"] = size("attention.key_length_mla", "attention.key_length") - values["rotary_dim"]
        values["value_dim"] = size("attention.value_length_mla", "attention.value_length")
    if heads := size("ssm.time_step_rank"):
        keys["recurrent_value_dim"] = f"{name}.ssm.inner_size"
        values["recurrent_value_dim"] = size("ssm.inner_size") // heads
    values.setdefault("query_growth_period", rope.get("original_max_position_embeddings"))
    _add_layer_types(name, own, values, keys)
    window_rope = None
    if "window_head_dim" in description["config"]:
        window_rope = {"rope_theta": own.get("rope.freq_base_swa", _DEFAULT_ROPE_THETA)}
        if size("rope.dimension_count_swa") not in (0, size("attention.key_length_swa")):
            raise ArgumentError(f"{name}.rope.dimension_count_swa is not supported, unless it is the heads' size")
    if "output_groups" in description["config"]:
        window_rope, rope = {"rope_theta": values["rope_theta"]}, {"attention_factor": 1} | rope
        values["rope_theta"] = own["attention.compress_rope_freq_base"]
    model = checked_config(values, keys, rope | {"rope_theta": values["rope_theta"]}, window_rope)
    if not model.latent_rank and size("attention.value_length") not in (0, model.head_dim):
        raise ArgumentError(f"{name}.attention.value_length is not supported, unless it is the keys', {model.head_dim}")

    family = Family.of(
        stems_by_role(table.get("tensors", {})), values | {"has_decay_rates": True, "norms_add_one": False}, keys
    )
    return _with_divisors(model, tensors), family


def _as_in_a_config(given: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Undoes what `own_keys` has done to short lists, and reads the sizes that a file only implies."""
    values = dict(given)
    if isinstance(layer := values.get("ngram_layers"), int):
        values["ngram_layers"] = [layer]
    if isinstance(pool := values.get("pools"), int):
        values["pools"] = [pool] * _MAX_LISTED
    if "index_pool" in values:  # Qwen4 lists it by layer, with zeros for the recurrent ones or for all.
        pools = {each for each in np.atleast_1d(values.pop("index_pool")).tolist() if each}
        values |= {"index_pool": pools.pop() if len(pools) == 1 else sorted(pools)} if pools else {}
    if isinstance(starts := own.get("ple.head_offsets"), list | int) and isinstance(values.get("ngram_dim"), int):
        values["ngram_dim"] *= np.size(starts)
    return values


def _add_layer_types(name: str, own: dict[str, Any], values: dict[str, Any], keys: dict[str, str]) -> None:
    """Puts what a file lists by layer into `values`, as a `config.json` would have it."""
    layers = values["layers"] if values["layers"] in range(_MAX_LISTED) else 0
    for key, (field, *kinds) in _FLAGS.items():
        flags = own.get(key)
        if isinstance(flags, bool | list):
            keys[field] = f"{name}.{key}"
            values[field] = [
                kinds[bool(flag)] for flag in (flags[:layers] if isinstance(flags, list) else [flags] * layers)
            ]
        elif flags is not None:
            keys["full_every"], values["full_every"] = f"{name}.{key}", flags
    heads, types = values.get("kv_heads"), values.get("layer_types")
    if isinstance(heads, list) and values.get("decays_by_row"):
        values |= {"kv_heads": 1, "layer_types": [FULL if count else LINEAR for count in heads[:layers]]}
    if isinstance(heads, list) and types and "window_head_dim" in values:
        by_type = dict(zip(types, heads, strict=False))
        if [by_type.get(type) for type in types] == heads[:layers]:
            values |= {"kv_heads": by_type.get(FULL), "window_kv_heads": by_type.get(SLIDING)}


def own_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """The architecture's keys without its name. A list with one value for all layers becomes that value."""
    prefix = f"{metadata.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: value[0] if isinstance(value, list) and len(set(value)) == 1 else value for key, value in own.items()}


def _refuse_missing_features(
    name: str, own: dict[str, Any], neutral_values: dict[str, Any], score: str, tensors: Tensors
) -> None:
    # Without the key, or with zero, the tensors tell: in these families a softmax router has no selection bias.
    has_route_bias = any(".exp_probs_b." in name for name in tensors.stored)
    if (gating := own.get("expert_gating_func", 0)) == 0:
        gating = _GATING["sigmoid" if has_route_bias else "softmax"]
    if gating != _GATING[score]:
        raise ArgumentError(f"{name}.expert_gating_func must be {score}")
    for key, neutral in neutral_values.items():
        if neutral != "any" and own.get(key, neutral) not in (neutral, []):
            raise ArgumentError(f"{name}.{key} is not supported")


def _rope_settings(name: str, own: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: own[f"rope.scaling.{theirs}"] for key, theirs in _ROPE_KEYS.items() if f"rope.scaling.{theirs}" in own
    }
    kind = arguments.choice(
        f"{name}.rope.scaling.type", settings.get("rope_type", "linear"), ["none", "linear", "yarn"]
    )
    if (tenth := own.get(key := "rope.scaling.yarn_log_multiplier")) is not None:
        settings |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * arguments.real(f"{name}.{key}", tenth, 0))
    given = settings.get("factor", own.get("rope.scale_linear", 0))
    factor = arguments.real(f"{name}.rope.scaling.factor", given, 0) or 1  # To llama.cpp, zero is no scaling.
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
