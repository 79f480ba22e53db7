"""The descriptions of model families in `models/`."""

import tomllib
from dataclasses import dataclass
from typing import Any

from ktiree.files import MODEL_FAMILIES


@dataclass(frozen=True)
class Family:
    tensors: dict[str, list[str]]  # The stems that each role may have, with {layer} left to fill in.
    interleaves_rope: bool  # The rotary rows of a head alternate between its halves.


def family_descriptions() -> dict[str, dict[str, Any]]:
    """By model type. Each file's tables add to those that transformers' models have in common."""
    files = {file.stem: tomllib.loads(file.read_text()) for file in sorted(MODEL_FAMILIES.glob("*.toml"))}
    common = files.pop("_common")
    families: dict[str, dict[str, Any]] = {}
    for name, own in files.items():
        description = own | {table: entries | own.get(table, {}) for table, entries in common.items()}
        families |= dict.fromkeys([name, *own.get("aliases", [])], description)
    return families


def listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
