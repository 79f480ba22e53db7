"""A bundle: a folder with a model's packed weights, and a manifest that describes them."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from ktiree.checkpoints.architecture import Architecture, Rope
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import CheckpointError
from ktiree.layouts import LAYOUTS
from ktiree.runtime.archive import map_archive
from ktiree.runtime.buffers import Array
from ktiree.weights.weight import Packing

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.irpa"


@dataclass(frozen=True)
class Contents:
    """The parameters of a model. A packed weight has an entry for each of its arrays, such as `<name>.codes`."""

    architecture: Architecture
    packings: dict[str, Packing]
    vectors: list[str]  # The norms' gains, in float32.

    @property
    def entry_sizes(self) -> dict[str, int]:
        sizes = dict.fromkeys(self.vectors, 4 * self.architecture.hidden)
        for name, packing in self.packings.items():
            sizes |= {f"{name}.{array}": size for array, size in packing.sizes.items()}
        return sizes


@dataclass(frozen=True)
class Bundle:
    contents: Contents
    entries: dict[str, Array]  # Mapped, not read.


def write_manifest(folder: Path, contents: Contents) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "architecture": dataclasses.asdict(contents.architecture),
        "weights": {
            name: vars(packing) | {"layout": packing.layout.name} for name, packing in contents.packings.items()
        },
        "vectors": contents.vectors,
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))


def open_bundle(folder: Path) -> Bundle:
    """Maps a bundle, once every entry has been seen at its full length."""
    manifest = read_json(folder / MANIFEST_FILE)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(f"{folder} has format version {version}, and this ktiree reads {FORMAT_VERSION}")
    try:
        fields = manifest["architecture"]
        packings = {
            name: Packing(LAYOUTS[entry["layout"]], tuple(entry["shape"]), entry["group_size"], entry["reordered"])
            for name, entry in manifest["weights"].items()
        }
        rope = Rope(**fields["rope"] | {"divisors": tuple(fields["rope"]["divisors"])})
        contents = Contents(Architecture(**fields | {"rope": rope}), packings, manifest["vectors"])
        sizes = contents.entry_sizes
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{folder / MANIFEST_FILE} is damaged: {error!r}") from None
    entries = map_archive(folder / WEIGHTS_FILE)
    if {name: entry.size for name, entry in entries.items()} != sizes:
        raise CheckpointError(f"{folder / WEIGHTS_FILE} does not hold what its manifest lists")
    return Bundle(contents, entries)
