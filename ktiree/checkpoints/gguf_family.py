"""Reads a GGUF file's metadata as the config of a family. Its keys and tensor names are the same for all."""

import dataclasses
from typing import Any

from ktiree import arguments
from ktiree.checkpoints.architecture import Architecture, Rope, checked_architecture
from ktiree.checkpoints.family import Family, family_descriptions
from ktiree.checkpoints.tensors import Tensors
from ktiree.errors import ArgumentError

_KEYS = {
    "layers": "block_count",
    "hidden": "embedding_length",
    "intermediate": "feed_forward_length",
    "query_heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_positions": "context_length",
    "epsilon": "attention.layer_norm_rms_epsilon",
    "experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "attention_scale": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_divisor": "logit_scale",
}
_TENSORS = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "blk.{layer}.attn_norm",
    "query": "blk.{layer}.attn_q",
    "key": "blk.{layer}.attn_k",
    "value": "blk.{layer}.attn_v",
    "output": "blk.{layer}.attn_output",
    "ffn_norm": "blk.{layer}.ffn_norm",
    "router": "blk.{layer}.ffn_gate_inp",
    "gate": "blk.{layer}.ffn_gate",
    "up": "blk.{layer}.ffn_up",
    "down": "blk.{layer}.ffn_down",
}
_ROPE_DIVISORS = "rope_freqs.weight"


def read_metadata(metadata: dict[str, Any], tensors: Tensors) -> tuple[Architecture, Family]:
    described = {each["gguf"]["architecture"]: each for each in family_descriptions().values() if "gguf" in each}
    name = arguments.choice("general.architecture", metadata.get("general.architecture"), described)
    description, keys = described[name], {field: f"{name}.{key}" for field, key in _KEYS.items()}
    given = {field: metadata[key] for field, key in keys.items() if metadata.get(key)}
    if extra := sorted(given.keys() - description["config"].keys()):
        raise ArgumentError(f"{keys[extra[0]]} is not supported in a {name} model")
    if (embedding := tensors.stored.get("token_embd.weight")) is None:
        raise ArgumentError("the tensor token_embd.weight is missing")
    given |= {"vocabulary": embedding.shape[0], "tied_embedding": "output.weight" not in tensors.stored}
    model = checked_architecture(description.get("defaults", {}) | given, keys, _read_rope(name, metadata))

    for key in (f"{name}.rope.dimension_count", f"{name}.attention.value_length"):
        if metadata.get(key, model.head_dim) != model.head_dim:
            raise ArgumentError(f"{key} = {metadata[key]!r} is not supported, only the heads' size, {model.head_dim}")
    if _ROPE_DIVISORS in tensors.stored:
        divisors = tensors.vector(_ROPE_DIVISORS)
        if divisors.shape != (model.head_dim // 2,) or divisors.min() <= 0:
            raise ArgumentError(f"the tensor {_ROPE_DIVISORS} must hold {model.head_dim // 2} positive numbers")
        model = dataclasses.replace(model, rope=dataclasses.replace(model.rope, divisors=tuple(divisors.tolist())))
    names = {role: [stem] for role, stem in _TENSORS.items()}
    return model, Family(names, description["gguf"]["interleaves_rope"], refuses_other_tensors=True)


def _read_rope(name: str, metadata: dict[str, Any]) -> Rope:
    def number(key: str, default: float) -> float:
        return arguments.real(f"{name}.rope.{key}", metadata.get(f"{name}.rope.{key}") or default, 1e-6, 1e30)

    key = f"{name}.rope.scaling.type"
    scaled = arguments.choice(key, metadata.get(key, "linear"), ["none", "linear"]) == "linear"
    factor = number("scaling.factor", number("scale_linear", 1)) if scaled else 1.0
    return Rope(theta=number("freq_base", Rope.theta), factor=factor)
