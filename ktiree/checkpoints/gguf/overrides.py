"""Reads the JSON file in which a user adds keys to a GGUF model's metadata, without rewriting its weights."""

from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError, CheckpointError


class MissingKeyError(ArgumentError):
    """A GGUF file lacks a key whose value cannot be known."""

    def __init__(self, key: str, reason: str = "") -> None:
        super().__init__(f"{key} is missing{reason}")
        self.key = key


def overrides_path(first_shard: Path) -> Path:
    return first_shard.with_name(f"{first_shard.name}.overrides.json")


def read_overrides(path: Path, architecture: object) -> dict[str, Any]:
    """Returns the keys that replace or add to the model's own, if the file exists."""
    overrides = read_json(path, optional=True)
    prefixes = (f"{overrides.get('general.architecture', architecture)}.", "general.", "tokenizer.")
    for key, value in overrides.items():
        if not key.startswith(prefixes):
            raise CheckpointError(f"{path}: the key {key} must begin with one of {', '.join(prefixes)}")
        types = set(map(type, value if isinstance(value, list) else [value]))
        if len(types) > 1 or not types <= {bool, int, float, str}:
            raise CheckpointError(f"{path}: {key} must be a number, a string, true, false or a list of one such type")
    return overrides
