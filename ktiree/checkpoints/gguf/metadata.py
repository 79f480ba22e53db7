"""Translates a GGUF file's metadata to the keys of `config.json`.

No missing key is guessed. It comes from the tensors, from a model that is recognized by its sizes, or from llama.cpp's
default. Otherwise the file is refused.
"""

import dataclasses
import itertools
import reprlib
from typing import Any, TypeVar

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.gguf.files import own_keys
from ktiree.checkpoints.gguf.overrides import MissingKeyError
from ktiree.errors import warn
from ktiree.modeling.spec import ModelSpec
from ktiree.utils import arguments
from ktiree.weights.tensors import Tensors

_Config = TypeVar("_Config", bound=DecoderConfig)
_REQUIRED: Any = ...
# For each key of a config: the GGUF key, and what llama.cpp takes its absence to mean. None is the config's default.
_KEYS: dict[str, tuple[str, Any]] = {
    "num_hidden_layers": ("block_count", _REQUIRED),
    "hidden_size": ("embedding_length", _REQUIRED),
    "intermediate_size": ("feed_forward_length", None),
    "num_attention_heads": ("attention.head_count", _REQUIRED),
    "num_key_value_heads": ("attention.head_count_kv", None),
    "head_dim": ("attention.key_length", None),
    "max_position_embeddings": ("context_length", _REQUIRED),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", _REQUIRED),
    "rope_theta": ("rope.freq_base", 10000),
    "kv_lora_rank": ("attention.kv_lora_rank", _REQUIRED),
    "q_lora_rank": ("attention.q_lora_rank", 0),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), ("expert_count", _REQUIRED)),
    "num_experts_per_tok": ("expert_used_count", _REQUIRED),
    "moe_intermediate_size": ("expert_feed_forward_length", _REQUIRED),
    "shared_expert_intermediate_size": ("expert_shared_feed_forward_length", 0),
    "first_k_dense_replace": ("leading_dense_block_count", 0),
    "norm_topk_prob": ("expert_weights_norm", False),
    "n_group": ("expert_group_count", 1),
    "topk_group": ("expert_group_used_count", 1),
    "routed_scaling_factor": ("expert_weights_scale", 1),
    "index_n_heads": ("attention.indexer.head_count", _REQUIRED),
    "index_head_dim": ("attention.indexer.key_length", _REQUIRED),
    "index_topk": ("attention.indexer.top_k", _REQUIRED),
    "hc_mult": ("hyper_connection.count", _REQUIRED),
    "hc_sinkhorn_iters": ("hyper_connection.sinkhorn_iterations", _REQUIRED),
    "hc_eps": ("hyper_connection.epsilon", _REQUIRED),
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
# These keys change the arithmetic too, so a family that does not read one accepts only this value.
_NEUTRAL = {
    **dict.fromkeys(("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "expert_shared_count"), 0),
    **dict.fromkeys(("attention.sliding_window", "attention.sliding_window_pattern", "attention.key_length_swa"), 0),
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "attention.temperature_scale"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "router_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("attention.shared_kv_layers", "embedding_length_per_layer_input", "full_attention_interval"), 0),
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp", "attention.recurrent_layers"), 0),
    **dict.fromkeys(("rope.dimension_sections", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "attention.causal"), 1),
    "hidden_activation": "silu",
}
# Each of these sizes is the length of an axis of a tensor, in the first layer that has it.
_SIZES_IN_TENSORS = {
    "embedding_length": ("attn_norm", 0),
    "feed_forward_length": ("ffn_up", 0),
    "attention.kv_lora_rank": ("attn_kv_a_norm", 0),
    "attention.q_lora_rank": ("attn_q_a", 0),
    "expert_count": ("ffn_gate_inp", 0),
    "expert_feed_forward_length": ("ffn_down_exps", -1),
    "expert_shared_feed_forward_length": ("ffn_down_shexp", -1),
}
_GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}
_MAX_LISTED_LAYERS = 2**16


class Metadata:
    """The keys of a file's architecture, without its name before them. It notes which of them a family has read."""

    def __init__(self, keys: dict[str, Any], tensors: Tensors) -> None:
        arguments.require("token_embd.weight" in tensors.stored, "the tensor token_embd.weight is missing")
        is_rotated = any(key.startswith("prism.hadamard.") for key in keys)
        arguments.require(not is_rotated, "rotated weights (prism.hadamard) are not supported")
        self._architecture, self._tensors, self._unread = keys["general.architecture"], tensors, own_keys(keys)
        self._values = dict(self._unread)
        self._layers = list(itertools.takewhile(self._is_main_layer, itertools.count()))
        if "block_count" in self._values:  # The last ones may be for multi-token prediction.
            self._values["block_count"] = self.size("block_count") - self.size("nextn_predict_layers", 0)
        if self._values.get("feed_forward_length") == 0:  # Ollama's mark for a model without dense layers.
            del self._values["feed_forward_length"]
        self._values = self._sizes_in_tensors() | self._values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    @property
    def has_experts(self) -> bool:
        return bool(self._values.get("expert_count"))

    @property
    def dense_layers(self) -> list[int]:
        return [layer for layer in self.layers_with("ffn_gate.weight") if not self._has(layer, "ffn_gate_inp.weight")]

    def layers_with(self, tensor: str) -> list[int]:
        return [layer for layer in self._layers if self._has(layer, tensor)]

    def has_tensors_under(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors.stored)

    def where_used(self, key: str) -> Any:
        """Reads a key that may list a value for each layer, with 0 for the layers that have no use for it."""
        value = self.get(key, 0)
        used = set(value) - {0} if isinstance(value, list) else {value}
        arguments.require(len(used) <= 1, f"{self._architecture}.{key} must be the same in all layers that use it")
        return next(iter(used), 0) or None

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._unread.pop(key, None)
        if key not in self._values and default is _REQUIRED:
            raise MissingKeyError(f"{self._architecture}.{key}")
        return self._values.get(key, default)

    def size(self, key: str, default: int = _REQUIRED) -> int:
        return arguments.integer(f"{self._architecture}.{key}", self.get(key, default), 0, 2**64)

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Reads a key that has one value for all layers, or one for each."""
        value, count = self.get(key, default), min(self.size("block_count"), _MAX_LISTED_LAYERS)
        return value[:count] if isinstance(value, list) else [value] * count

    def listed(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Reads a list whole, with any entries for the layers of a draft head. A single value holds for all layers."""
        return value if isinstance(value := self.get(key, default), list) else self.per_layer(key, default)

    def heads_where(self, flags: list[bool]) -> dict[str, Any]:
        """Returns the counts of heads that the flagged layers have, or those of the first layer if none is."""
        found = {}
        for field in ("num_attention_heads", "num_key_value_heads"):
            counts = self.per_layer(key := _KEYS[field][0])
            own = [count for count, flag in zip(counts, flags, strict=False) if flag] or counts[:1]
            arguments.require(
                own and own == own[:1] * len(own),
                f"{self._architecture}.{key} must be the same in all layers of a type",
            )
            found[field] = own[0]
        return found

    def weight_size(self, stem: str, axis: int = 0) -> int:
        """Returns the length of an axis of a weight, in the first layer that has it, or 0 if none does."""
        layers = self.layers_with(f"{stem}.weight")
        return self._tensors.stored[f"blk.{layers[0]}.{stem}.weight"].value_shape[axis] if layers else 0

    def layer_types(self, key: str, marked: str, period: int = _REQUIRED) -> list[str]:
        """Reads a flag for each layer that is of the type `marked`, or else the period of the full-attention layers."""
        flags = self.per_layer(key, period)
        if not isinstance(self.get(key, period), bool | list):
            flags = [(index + 1) % max(self.size(key, period), 1) for index in range(len(flags))]
        return [marked if flag else "full_attention" for flag in flags]

    def setdefault(self, key: str, value: Any) -> None:
        """Gives the value that llama.cpp has for a missing key in this architecture."""
        self._values.setdefault(key, value)

    def discard(self, key: str) -> None:
        self._values.pop(key, None)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses a file in which the key has any other value."""
        problem = f"{self._architecture}.{key} is not supported, unless it is {allowed[0]!r}"
        arguments.require(self.get(key, allowed[0]) in (*allowed, []), problem)

    def assume(self, model: str, sizes: dict[str, Any], values: dict[str, Any]) -> None:
        """If the file has the `sizes` of a published model, fills in the `values` that it lacks, with a warning."""
        missing = {key: value for key, value in values.items() if key not in self._values}
        if missing and all(self._values.get(key) == size for key, size in sizes.items()):
            listed = ", ".join(f"{self._architecture}.{key} = {reprlib.repr(value)}" for key, value in missing.items())
            warn(f"the GGUF file lacks some keys, so ktiree takes {listed}, as in {model}, whose sizes it has")
            self._values |= missing

    def rope_parameters(self) -> dict[str, Any]:
        rope = {
            key: self.get(f"rope.scaling.{own}") for key, own in _ROPE_KEYS.items() if f"rope.scaling.{own}" in self
        }
        prefix = f"{self._architecture}.rope.scaling"
        kind = arguments.choice(f"{prefix}.type", rope.get("rope_type", "linear"), ["none", "linear", "yarn"])
        rope["rope_type"] = "default" if kind == "none" else kind
        factor = rope.get("factor", self.get("rope.scale_linear", 0))
        rope["factor"] = arguments.real(f"{prefix}.factor", factor, 0) or 1  # To llama.cpp, zero is no scaling.
        if (tenth := self.get("rope.scaling.yarn_log_multiplier", None)) is not None:
            rope["mscale"] = rope["mscale_all_dim"] = 10 * arguments.real(f"{prefix}.yarn_log_multiplier", tenth, 0)
        if stored := self._tensors.stored.get("rope_freqs.weight"):
            # They describe the model, so they are read even before its weights are downloaded.
            self._tensors.stored["rope_freqs.weight"] = dataclasses.replace(stored, is_blank=False)
            rope["freq_factors"] = self._tensors.vector("rope_freqs.weight").reshape(-1).tolist()
        return rope | {"rotary_dim": self.size("rope.dimension_count", 0) or None, "partial_rotary_factor": 1}

    def config(self, kind: type[_Config], **own: Any) -> _Config:
        """Builds a family's config from the keys that families share, from the tensors, and from its `own` values."""
        if unknown := own.keys() - kind.model_fields.keys():
            raise TypeError(f"{kind.__module__}.{kind.__name__} has no key {unknown.pop()}")
        fields, stored = kind.model_fields.keys() - own.keys(), self._tensors.stored
        if "n_group" in fields and self.size("expert_group_count", 1) > 1:
            self.get("expert_group_used_count")
        values = {
            "vocab_size": stored["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in stored,
            "attention_bias": bool(self.layers_with("attn_q.bias") or self.layers_with("attn_qkv.bias")),
            "mlp_only_layers": self.dense_layers,
            "rope_parameters": self.rope_parameters(),
        }
        if "n_shared_experts" in fields:
            expert_size = max(self.size("expert_feed_forward_length"), 1)
            shared_size = self.size("expert_shared_count", 0) * expert_size
            values["n_shared_experts"] = self.size("expert_shared_feed_forward_length", shared_size) // expert_size
        for field, (key, default) in _KEYS.items():
            if field in fields and (value := self.get(key, default)) is not None:
                values[field] = value
        names = {field: key for field, (key, _) in _KEYS.items()} | {"rotary_dim": "rope.dimension_count"}
        names |= {field: f"rope.scaling.{key}" for field, key in _ROPE_KEYS.items()}
        return kind.parse(values | own, {field: f"{self._architecture}.{key}" for field, key in names.items()})

    def refuse_unread_keys(self, model: ModelSpec) -> None:
        """Refuses a file with a key that the family did not read, and that would change the logits."""
        neutral = {key: default if default == 1 else 0 for key, default in _KEYS.values()} | _NEUTRAL
        neutral["attention.value_length"] = self.get("attention.key_length", 0)
        for key in sorted(self._unread.keys() & neutral.keys()):
            self.expect(key, neutral[key])
        # Without the key, the tensors tell: a softmax router has no bias to correct its scores.
        gating = self.get("expert_gating_func", 0) or (2 if self.layers_with("exp_probs_b.bias") else 1)
        for moe in model.moe_layers.values():
            wanted = getattr(moe.router, "scoring_func", "softmax")
            problem = f"{self._architecture}.expert_gating_func must be {wanted}"
            arguments.require(gating == _GATING_FUNCTIONS[wanted], problem)

    def _has(self, layer: int, tensor: str) -> bool:
        return f"blk.{layer}.{tensor}" in self._tensors.stored

    def _is_main_layer(self, layer: int) -> bool:
        has_norm = self._has(layer, "attn_norm.weight") or self._has(layer, "hc_attn_norm.weight")
        return has_norm and not self._has(layer, "nextn.eh_proj.weight")

    def _sizes_in_tensors(self) -> dict[str, int]:
        sizes = {key: self.weight_size(*place) for key, place in _SIZES_IN_TENSORS.items()}
        sizes |= {"block_count": len(self._layers), "leading_dense_block_count": len(self.dense_layers)}
        sizes["feed_forward_length"] = sizes["feed_forward_length"] or sizes["expert_feed_forward_length"]
        heads, width = self._values.get("attention.head_count"), self.weight_size("attn_output", -1)
        if isinstance(heads, int) and 0 < heads <= width and not sizes["attention.kv_lora_rank"]:
            sizes["attention.key_length"] = width // heads
            sizes["attention.head_count_kv"] = self.weight_size("attn_k", 0) // (width // heads)
        return {key: value for key, value in sizes.items() if value}
