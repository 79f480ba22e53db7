"""Fills in what a GGUF file's metadata lacks, from its tensors or from what its model is known to use."""

import itertools
from typing import Any

from ktiree.checkpoints.gguf.overrides import MissingKeyError
from ktiree.errors import ArgumentError, warn
from ktiree.weights.tensors import Tensors

# Each size is the length of an axis of the first of these tensors that any layer has.
_SIZES = {
    "hidden": ("attn_norm", 0),
    "intermediate": ("ffn_up", 0),
    "latent_rank": ("attn_kv_a_norm", 0),
    "query_rank": ("attn_q_a", 0),
    "experts": ("ffn_gate_inp", 0),
    "expert_intermediate": ("ffn_down_exps", -1),
    "shared_intermediate": ("ffn_down_shexp", -1),
}
_FEATURES = {
    "input_biases": ("attn_q.bias", "attn_qkv.bias"),
    "output_bias": ("attn_output.bias",),
    "head_norms": ("attn_q_norm.weight",),
    "scales_experts": ("expert_scales",),
}
# llama.cpp has no default for these either.
_ALWAYS_REQUIRED = ("context_length", "attention.head_count", "attention.layer_norm_rms_epsilon")
_REQUIRED_WITH = {
    "experts": ("expert_used_count",),
    "ngram_layers": (
        *("ple.ngram_size", "ple.heads_per_ngram", "ple.conv_kernel", "ple.eos_token_id"),
        *("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes", "embedding_length_per_layer_input"),
    ),
}


def shown_by_tensors(tensors: Tensors, given: dict[str, Any]) -> dict[str, Any]:
    """Fields of `ModelConfig`. The metadata's, which are `given`, win over these."""
    stored = tensors.stored
    if (embedding := stored.get("token_embd.weight")) is None:
        raise ArgumentError("the tensor token_embd.weight is missing")

    def has(layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in stored

    def size(stem: str, axis: int) -> int | None:
        layer = next((layer for layer in layers if has(layer, f"{stem}.weight")), None)
        return None if layer is None else stored[f"blk.{layer}.{stem}.weight"].value_shape[axis]

    def is_main_layer(layer: int) -> bool:
        return (has(layer, "attn_norm.weight") or has(layer, "hc_attn_norm.weight")) and not has(
            layer, "nextn.eh_proj.weight"
        )

    layers = list(itertools.takewhile(is_main_layer, itertools.count()))
    shown: dict[str, Any] = {field: size(*place) for field, place in _SIZES.items()}
    shown["intermediate"] = shown["intermediate"] or shown["expert_intermediate"]
    shown |= {field: any(has(0, name) for name in names) for field, names in _FEATURES.items()}
    heads, width, keys = given.get("query_heads"), size("attn_output", -1), size("attn_k", 0)
    if isinstance(heads, int) and width and 0 < heads <= width and not shown["latent_rank"]:
        shown["head_dim"] = width // heads
        shown["kv_heads"] = keys and keys // shown["head_dim"]
    return {field: value for field, value in shown.items() if value is not None} | {
        "layers": len(layers),
        "dense_layers": [
            layer for layer in layers if has(layer, "ffn_gate.weight") and not has(layer, "ffn_gate_inp.weight")
        ],
        "values_are_keys": any(has(layer, "attn_k.weight") and not has(layer, "attn_v.weight") for layer in layers),
        "vocabulary": embedding.shape[0],
        "tied_embedding": "output.weight" not in stored,
    }


def known_values(
    table: dict[str, Any], values: dict[str, Any], rope: dict[str, Any], keys: dict[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the missing fields and RoPE settings of a model that a family's `[gguf]` table recognizes, and warns."""
    for model in table.get("models", []):
        if any(values.get(field) != size for field, size in model["recognized_by"].items()):
            continue
        fields = {name: value for name, value in model["values"].items() if name not in values}
        yarn = model.get("yarn", {}) if rope["rope_type"] == "yarn" else {}
        settings = {name: value for name, value in yarn.items() if name not in rope}
        if fields or settings:
            listed = ", ".join(f"{keys.get(name, name)} = {value}" for name, value in (fields | settings).items())
            warn(f"the GGUF file lacks some keys, so ktiree takes {listed}, as in {model['name']}, whose sizes it has")
        return fields, settings
    return {}, {}


def require_keys(table: dict[str, Any], own: dict[str, Any], values: dict[str, Any], keys: dict[str, str]) -> None:
    """Refuses a file that lacks a key for which llama.cpp has no default, unless its value is known otherwise."""
    required = [*_ALWAYS_REQUIRED, *table.get("required", [])]
    for field, needed in _REQUIRED_WITH.items():
        required += needed if values.get(field) else ()
    if values.get("route_groups", 1) not in (0, 1):
        required.append("expert_group_used_count")
    for key in required:
        full_key = f"{table['architecture']}.{key}"
        fields = [field for field in keys if keys[field] == full_key]
        if not (any(field in values for field in fields) if fields else key in own):
            raise MissingKeyError(full_key)
