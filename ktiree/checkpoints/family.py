"""Reads a `config.json` by the description of its family in `models/`."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree import arguments
from ktiree.checkpoints.architecture import Architecture, Rope, checked_architecture
from ktiree.checkpoints.quantization_config import read_settings
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.files import MODEL_FAMILIES


@dataclass(frozen=True)
class Family:
    tensors: dict[str, list[str]]  # The stems that each role may have, with {layer} left to fill in.
    interleaves_rope: bool = False  # The rows of a query or key head alternate between its halves.
    refuses_other_tensors: bool = False  # Where only a tensor shows that the model has a feature.


def family_descriptions() -> dict[str, dict[str, Any]]:
    return {file.stem: tomllib.loads(file.read_text()) for file in sorted(MODEL_FAMILIES.glob("*.toml"))}


def read_config(folder: Path) -> tuple[Architecture, Family]:
    path = folder / "config.json"
    config = read_json(path)
    families = family_descriptions()
    try:
        description = families[arguments.choice("model_type", config.get("model_type"), families)]
        _refuse_missing_features(config, description["requires"])
        read_settings(folder, config)
        keys = description["config"]
        given = {field: config[key] for field, key in keys.items() if config.get(key) is not None}
        architecture = checked_architecture(description.get("defaults", {}) | given, keys, _read_rope(config))
    except ArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from None
    names = {role: [name] if isinstance(name, str) else name for role, name in description["tensors"].items()}
    return architecture, Family(names)


def _refuse_missing_features(config: dict[str, Any], required: dict[str, Any]) -> None:
    for key, value in required.items():
        if config.get(key) not in (None, value):
            raise ArgumentError(f"{key} = {config[key]!r} is not supported, only {value!r}")


def _read_rope(config: dict[str, Any]) -> Rope:
    # transformers 5 writes rope_parameters. Version 4 wrote rope_theta and rope_scaling.
    settings = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(key) or {}, dict):
            raise ArgumentError(f"{key} must be an object")
        settings |= config.get(key) or {}
    if settings["partial_rotary_factor"] not in (None, 1):
        raise ArgumentError("partial_rotary_factor is not supported")

    def number(key: str) -> float:
        return arguments.real(key, settings.get(key), 1e-6, 1e30)

    theta = Rope.theta if settings["rope_theta"] is None else number("rope_theta")
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if arguments.choice("rope_type", kind, ["default", "linear", "llama3"]) == "default":
        return Rope(theta=theta)
    if kind == "linear":
        return Rope(theta=theta, factor=number("factor"))
    low, high = number("low_freq_factor"), number("high_freq_factor")
    if low >= high:
        raise ArgumentError("low_freq_factor must be below high_freq_factor")
    positions = int(number("original_max_position_embeddings"))
    return Rope(theta=theta, factor=number("factor"), original_positions=positions, low_turns=low, high_turns=high)
