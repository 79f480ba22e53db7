"""A bundle's `manifest.json`, which docs/bundles.md describes."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.bundles.migration import migrated
from ktiree.checkpoints.small_files import read_json, require_inside
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.contents import Contents
from ktiree.modeling.program import KINDS, EntryPoints
from ktiree.modeling.spec import ModelSpec
from ktiree.tables.layouts import LAYOUTS, PADDING, SUPERBLOCK
from ktiree.weights.packing import Packing, padded

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Manifest:
    format_version: int  # Of the folder. The other fields are always those of the latest.
    contents: Contents
    requested_weights: str | None
    built_by: dict[str, str]  # The versions of "ktiree" and "iree".
    module_interface: int
    modules: dict[str, str]  # The VMFB of each target, and of its `-staged`, `-sparse` and `-vision` kinds.
    entry_points: dict[str, EntryPoints]  # For each module, for callers in other languages.
    files: dict[str, str]  # The SHA-256 of every file but the weights.
    entries: dict[str, int]  # The CRC-32 of each entry of the weights.
    checkpoint_hash: str | None  # Of the tensors that the bundle was made from, if that is known.

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(re.sub(f"(-({'|'.join(KINDS)}))+$", "", name) for name in self.modules))

    def require_options(self, name: object, weights: str | None, draft_head: object = None) -> None:
        """Refuses a format of weights or a draft head that would need the checkpoint."""
        if draft_head is not None:
            raise ArgumentError(f"{name} is a bundle, so give the draft head to `ktiree bundle` instead")
        if weights not in (None, held := self.requested_weights):
            raise ArgumentError(
                f"{name} was bundled with {held or 'its original'} weights, and cannot become {weights}; "
                "leave weights out, or bundle the checkpoint again"
            )

    def to_json(self) -> str:
        fields = dict(vars(self))
        fields |= fields.pop("contents").to_json()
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
        if fields.pop("checksum") != _checksum(fields) or version not in range(1, FORMAT_VERSION + 1):
            raise ValueError("it fails its checksum")
        if version != FORMAT_VERSION:
            fields = migrated(fields)
        packings = {name: _packing(**entry) for name, entry in fields.pop("weights").items()}
        contents = Contents(packings, fields.pop("vectors"), ModelSpec.from_json(fields.pop("model")))
        manifest = Manifest(contents=contents, **fields)
        unchecked_modules = set(manifest.modules.values()) - manifest.files.keys()
        if manifest.entries.keys() != contents.entry_sizes.keys() or unchecked_modules:
            raise ValueError("it lacks checksums")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged: {reason}") from None
    return manifest


def _packing(layout: str, shape: list[int], group_size: int | None, reordered: bool) -> Packing:
    """Checks a matrix's sizes, which the kernels will trust."""
    kind, size = LAYOUTS[layout], group_size or PADDING
    if (
        min(shape[-2], size, *shape) < 1
        or bool(group_size) != bool(kind.scale)
        or size % PADDING
        or padded(shape[-1]) % size
        or size // PADDING * kind.extra_bytes % 2
        or (kind.is_rotated and size != SUPERBLOCK)
    ):
        raise ValueError(f"{layout} cannot hold {shape} in groups of {group_size}")
    return Packing(kind, tuple(shape), group_size, reordered)


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
