"""A bundle's `manifest.json`, which docs/bundles.md describes."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json, require_inside
from ktiree.errors import CheckpointError
from ktiree.layouts import LAYOUTS, PADDING
from ktiree.modeling.architecture import Architecture
from ktiree.modeling.contents import Contents
from ktiree.weights.packing import Packing, padded

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    contents: Contents
    requested_weights: str | None
    built_by: dict[str, str]  # The versions of "ktiree" and "iree".
    module_interface: int
    modules: dict[str, str]  # The VMFB of each target, and of its `-staged` and `-sparse` kinds.
    files: dict[str, str]  # The SHA-256 of every file but the weights.
    entries: dict[str, int]  # The CRC-32 of each entry of the weights.

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(name.removesuffix("-sparse").removesuffix("-staged") for name in self.modules))

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        packings = fields.pop("contents").packings
        fields |= {
            "architecture": dataclasses.asdict(self.contents.architecture),
            "weights": {name: vars(packing) | {"layout": packing.layout.name} for name, packing in packings.items()},
            "vectors": self.contents.vectors,
        }
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1) + "\n"


def read_manifest(path: Path) -> Manifest:
    fields = read_json(path)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this ktiree reads up to {FORMAT_VERSION}; upgrade it"
        )
    try:
        for name in [*fields["files"], *fields["modules"].values()]:
            require_inside(path, name)
        if fields.pop("checksum") != _checksum(fields) or fields.pop("format_version") != FORMAT_VERSION:
            raise ValueError("it fails its checksum")
        model: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.pop("architecture").items()
        }
        packings = {name: _packing(**entry) for name, entry in fields.pop("weights").items()}
        manifest = Manifest(Contents(Architecture(**model), packings, fields.pop("vectors")), **fields)
        if manifest.entries.keys() != manifest.contents.entry_sizes.keys() or set(manifest.modules.values()) - set(
            manifest.files
        ):
            raise ValueError("it lacks checksums")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged: {reason}") from None
    return manifest


def _packing(layout: str, shape: list[int], group_size: int | None, reordered: bool) -> Packing:
    """Operators trust these sizes."""
    kind, size = LAYOUTS[layout], group_size or PADDING
    if (
        min(shape[-2], size, *shape) < 1
        or bool(group_size) != bool(kind.scale)
        or size % PADDING
        or padded(shape[-1]) % size
    ):
        raise ValueError(f"{layout} cannot hold {shape} in groups of {group_size}")
    return Packing(kind, tuple(shape), group_size, reordered)


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
