"""Reads a `config.json` by the description of its family in `models/`."""

from pathlib import Path
from typing import Any

from ktiree import arguments
from ktiree.checkpoints.safetensors.quantization import read_settings
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.config import ModelConfig, checked_config
from ktiree.modeling.families import Family, family_descriptions, listed


def read_config(folder: Path) -> tuple[ModelConfig, Family]:
    path = folder / "config.json"
    config = read_json(path)
    families = family_descriptions()
    try:
        description = families[arguments.choice("model_type", config.get("model_type"), families)]
        rope = _rope_settings(config)
        config |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        _refuse_missing_features(config, description["requires"])
        read_settings(folder, config)
        keys = {
            field: next((key for key in listed(names) if config.get(key) is not None), listed(names)[0])
            for field, names in description["config"].items()
        }
        values = description["defaults"] | {
            field: config[key] for field, key in keys.items() if config.get(key) is not None
        }
        model = checked_config(values, keys, rope | {"rope_theta": values["rope_theta"]})
    except ArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from None
    names = {role: listed(stems) for role, stems in description["tensors"].items()}
    return model, Family(names, bool(values.get("interleaves_rope")))


def _refuse_missing_features(config: dict[str, Any], required: dict[str, Any]) -> None:
    for key, value in required.items():
        found = config.get(key)
        for each in found if isinstance(found, list) else [found]:  # A list has an entry for each layer.
            if each not in (None, value):
                raise ArgumentError(f"{key} = {each!r} is not supported" + f", only {value!r}" * bool(value))


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 writes rope_parameters. Version 4 wrote rope_scaling, and these beside it.
    settings = {
        key: config.get(key) for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    }
    for key in ("rope_parameters", "rope_scaling"):
        given = config.get(key) or {}
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise ArgumentError(f"{key} must be an object with one RoPE's settings")
        settings |= given | ({"rope_type": given["type"]} if given.get("type") and "rope_type" not in given else {})
    return settings
