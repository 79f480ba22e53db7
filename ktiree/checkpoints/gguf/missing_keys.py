"""What a GGUF file's metadata does not say: from its tensors, from what its model is known to use, or by a guess."""

import itertools
from typing import Any

from ktiree.checkpoints.tensors import Tensors
from ktiree.errors import ArgumentError, warn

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
_GUESSES = {"epsilon": 1e-6, "rope_theta": 10000, "max_positions": 2048}  # Unless the family has better ones.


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


def assumed_values(
    table: dict[str, Any], values: dict[str, Any], rope: dict[str, Any], keys: dict[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields and the RoPE settings that are still missing, by a family's `[gguf]` table. It warns of them."""

    def missing(offered: dict[str, Any], present: dict[str, Any], basis: str) -> dict[str, Any]:
        taken = {name: value for name, value in offered.items() if name not in present}
        if taken:
            listed = ", ".join(f"{keys.get(name, name)} = {value}" for name, value in taken.items())
            warn(f"the GGUF file lacks some keys, so ktiree assumes {listed}, {basis}")
        return taken

    assumed: dict[str, Any] = {}
    assumed_rope: dict[str, Any] = {}
    for model in table.get("models", []):
        if all(values.get(field) == value for field, value in model["recognized_by"].items()):
            basis = f"as in {model['name']}, whose {model.get('likeness', 'experts')} it has"
            assumed = missing(model["values"], values, basis)
            if rope["rope_type"] == "yarn":
                assumed_rope = missing(model.get("yarn", {}), rope, basis)
    guessed = missing(_GUESSES | table.get("guesses", {}), values | assumed, "which is a guess")
    return assumed | guessed, assumed_rope
