"""Reads a `config.json` by the description of its family in `models/`."""

from pathlib import Path
from typing import Any

from ktiree.checkpoints.safetensors.quantization import read_settings
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.config_checks import checked_config
from ktiree.modeling.families import Family, family_descriptions, listed
from ktiree.modeling.layer_patterns import FULL, SLIDING
from ktiree.utils import arguments

_IN_ROPE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "llama_4_scaling_beta")
# Zero would make ktiree derive these sizes from others, which is not what it means in transformers.
_NEVER_ZERO = ("kv_heads", "window_kv_heads", "window_head_dim", "rotary_dim")
_OF_FULL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def read_config(folder: Path) -> tuple[ModelConfig, Family]:
    path = folder / "config.json"
    whole, families = read_json(path), family_descriptions()
    try:
        config = _text_config(whole)
        description = families[arguments.choice("model_type", config.get("model_type"), families)]
        config |= {
            f"{outer}.{key}": value
            for outer, inner in config.items()
            if isinstance(inner, dict)
            for key, value in inner.items()
        }
        rope, window_rope = _ropes(config, description)
        config |= {key: rope[key] for key in _IN_ROPE if key in rope} | _full_layer_sizes(config, description)
        config |= {f"rope_parameters.{key}": value for key, value in rope.items()}
        _refuse_missing_features(config, description["requires"])
        read_settings(folder, whole)
        keys = {field: _key_in(config, listed(names)) for field, names in description["config"].items()}
        values = description["defaults"] | _given_values(config, keys, description["nulls"])
        model = checked_config(values, keys, rope | {"rope_theta": values["rope_theta"]}, window_rope)
        return model, Family.of({role: listed(stems) for role, stems in description["tensors"].items()}, values, keys)
    except ArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from None


def _key_in(config: dict[str, Any], alternatives: list[str]) -> str:
    """Chooses the first alternative that has a value, or else the first that is null, or else the first."""
    return min(alternatives, key=lambda key: (config.get(key) is None, key not in config))


def _given_values(config: dict[str, Any], keys: dict[str, str], nulls: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that the config sets. A null means what the family's `nulls` table says, or is refused."""
    values = {}
    for field, key in keys.items():
        if key not in config:
            continue
        if (value := config[key]) is None:
            if (value := nulls.get(key, "refused")) == "refused":
                raise ArgumentError(f"{key} is missing: it is null, which has no meaning in this family")
            if value == "default":
                continue
        elif value == 0 and (field in _NEVER_ZERO or (field == "head_dim" and "latent_rank" not in keys)):
            raise ArgumentError(f"{key} must be positive, not {value!r}")
        values[field] = value
    return values


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model runs as the text model inside it."""
    if (text := config.get("text_config")) is None:
        return dict(config)
    if not isinstance(text, dict):
        raise ArgumentError(f"text_config must be an object, not {text!r}")
    tied = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
    return {"model_type": config.get("model_type")} | text | tied


def _full_layer_sizes(config: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """transformers writes Gemma 4's keys for full layers as a `per_layer_config`. This undoes that."""
    if (by_layer := config.get("per_layer_config")) in (None, {}):
        return {}
    types = config.get("layer_types")
    if "window_head_dim" in description["config"] and isinstance(by_layer, dict) and isinstance(types, list):
        first = next(iter(by_layer.values()))
        expected = {str(layer).lstrip("0"): first for layer, type in enumerate(types) if type == FULL}
        is_uniform = {layer.lstrip("0"): sizes for layer, sizes in by_layer.items()} == expected
        if is_uniform and isinstance(first, dict) and first.keys() <= _OF_FULL_LAYERS.keys():
            sizes = config | first
            return {theirs: sizes[key] for key, theirs in _OF_FULL_LAYERS.items() if key in sizes}
    raise ArgumentError("per_layer_config is supported only for the heads of all of Gemma 4's full layers")


def _refuse_missing_features(config: dict[str, Any], required: dict[str, Any]) -> None:
    for key, value in required.items():
        found = config.get(key, value)
        if found is None and value is True:  # A null turns a feature off.
            raise ArgumentError(f"{key} = null is not supported, only true")
        for each in found if isinstance(found, list) else [found]:  # A list has an entry for each layer.
            if each not in (None, value):
                raise ArgumentError(f"{key} = {each!r} is not supported" + f", only {value!r}" * bool(value))


def _ropes(config: dict[str, Any], description: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The settings of RoPE, and those of layers with a window if the family gives them their own."""
    if "output_groups" in description["config"]:
        return _compressed_ropes(config, description["defaults"]["pooled_rope_theta"])
    usual = description["defaults"].get("rope", {})
    given = config.get("rope_parameters")
    if given in (None, {}):
        given = {} if config.get("rope_scaling") else usual
    if SLIDING not in usual:
        return _rope_settings(config | {"rope_parameters": given}), None
    if not isinstance(given, dict) or given.keys() != {FULL, SLIDING}:
        raise ArgumentError(f"rope_parameters must have settings for {FULL} and for {SLIDING}")
    full, sliding = (_rope_settings({"rope_parameters": given[type]}) for type in (FULL, SLIDING))
    if any(
        each.get("rope_type") != "proportional" and each.get("partial_rotary_factor") not in (None, 1)
        for each in (full, sliding)
    ):
        raise ArgumentError("partial_rotary_factor is supported here only with the rope_type 'proportional'")
    return full, sliding


def _compressed_ropes(config: dict[str, Any], usual_theta: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """DeepSeek-V4 scales only the RoPE of layers with pooled entries, and without YaRN's gain."""
    if config.get("rope_parameters.main") and config.get("rope_parameters.compress"):
        pooled, plain = (
            _rope_settings(config | {"rope_parameters": config[f"rope_parameters.{kind}"], "rope_scaling": None})
            for kind in ("compress", "main")
        )
        return pooled, plain
    theta = arguments.real("compress_rope_theta", config.get("compress_rope_theta", usual_theta), 1.001)
    pooled = {"attention_factor": 1} | _rope_settings(config) | {"rope_theta": theta}
    return pooled, {key: config[key] for key in ["rope_theta"] if key in config}


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 writes rope_parameters. Version 4 wrote rope_scaling, and these beside it.
    settings = {key: config[key] for key in _IN_ROPE if key in config}
    for key in ("rope_parameters", "rope_scaling"):
        if (given := config.get(key)) is None:
            continue
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise ArgumentError(f"{key} must be an object with one RoPE's settings")
        settings |= given | ({"rope_type": given["type"]} if "type" in given and "rope_type" not in given else {})
    return settings
