"""A bundle: a folder with a model's packed weights, its text files and a manifest."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from ktiree.checkpoints.architecture import Architecture, Rope
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import CheckpointError
from ktiree.layouts import LAYOUTS
from ktiree.weights.weight import Packing

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.irpa"


@dataclass(frozen=True)
class Contents:
    """The parameters of a model. A packed weight has the entries `<name>.codes` and `<name>.scales`."""

    architecture: Architecture
    packings: dict[str, Packing]
    vectors: list[str]  # The norms' gains, in float32.


def write_manifest(folder: Path, contents: Contents) -> None:
    """Completes a bundle, whose other files must be in place."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "file_sizes": {file.name: file.stat().st_size for file in sorted(folder.iterdir())},
        "architecture": dataclasses.asdict(contents.architecture),
        "weights": {
            name: {"layout": packing.layout.name, "shape": packing.shape, "group_size": packing.group_size}
            for name, packing in contents.packings.items()
        },
        "vectors": contents.vectors,
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))


def read_manifest(folder: Path) -> Contents:
    """What a bundle holds, once all its files have been seen at their full length."""
    manifest = read_json(folder / MANIFEST_FILE)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(f"{folder} has format version {version}, and this ktiree reads {FORMAT_VERSION}")
    try:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        for name, size in manifest["file_sizes"].items():
            if sizes.get(name) != size:
                raise CheckpointError(f"{folder / name} is missing or truncated")
        fields = manifest["architecture"]
        return Contents(
            Architecture(**fields | {"rope": Rope(**fields["rope"])}),
            {
                name: Packing(LAYOUTS[entry["layout"]], tuple(entry["shape"]), entry["group_size"])
                for name, entry in manifest["weights"].items()
            },
            manifest["vectors"],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder / MANIFEST_FILE} is damaged: {error!r}") from None
