"""The descriptions of model families in `models/`."""

import dataclasses
import tomllib
from dataclasses import dataclass
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.utils.files import MODEL_FAMILIES


@dataclass(frozen=True)
class Family:
    tensors: dict[str, list[str]]  # The stems that each role may have, with {layer} left to fill in.
    interleaves_rope: bool = False  # The rotary rows of a head alternate between its halves.
    interleaves_index_rope: bool = False
    norms_add_one: bool = False  # A norm's weight is 1 plus its tensor.
    has_decay_rates: bool = False  # Otherwise their tensor holds the logarithms of their negatives.

    @staticmethod
    def of(tensors: dict[str, list[str]], values: dict[str, Any], keys: dict[str, str]) -> "Family":
        """With the flags that are among a config's `values`. Messages call each flag by its name in `keys`."""
        flags = [field.name for field in dataclasses.fields(Family) if field.type is bool]
        for flag in flags:
            if values.get(flag, False) not in (True, False):
                raise ArgumentError(f"{keys[flag]} must be true or false, not {values[flag]!r}")
        return Family(tensors, **{flag: bool(values.get(flag)) for flag in flags})


def family_descriptions() -> dict[str, dict[str, Any]]:
    """By model type. Each file's tables add to those of the one that it `extends`, or else to `_common.toml`'s."""
    files = {file.stem: tomllib.loads(file.read_text()) for file in sorted(MODEL_FAMILIES.glob("*.toml"))}
    common = files.pop("_common")

    def described(own: dict[str, Any]) -> dict[str, Any]:
        base = described(files[own["extends"]]) if "extends" in own else common
        description = own | {table: base[table] | own.get(table, {}) for table in common}
        description["config"] = {field: keys for field, keys in description["config"].items() if keys}
        read = {key for keys in description["config"].values() for key in listed(keys)}
        description["requires"] = {key: value for key, value in description["requires"].items() if key not in read}
        return description

    return {name: described(own) for stem, own in files.items() for name in [stem, *own.get("aliases", [])]}


def listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
