"""What a bundle is written from: a checkpoint, or another bundle."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ktiree.checkpoints.bundle import Bundle, find_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.manifest import FORMAT_VERSION, Contents
from ktiree.checkpoints.source import find_checkpoint
from ktiree.checkpoints.vocabulary import Vocabulary
from ktiree.engine import parameters
from ktiree.engine.parameters import Share
from ktiree.files import KERNEL_SOURCES, MODEL_FAMILIES, content_hash, stamp
from ktiree.layouts import check_format
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import Kernels
from ktiree.version import __version__
from ktiree.weights.pack import pieces

PIECE_BYTES = 2**22

Pieces = Iterator[tuple[str, Array]]  # An entry's name, and what comes next in it.


@dataclass(frozen=True)
class Source:
    contents: Contents
    requested_weights: str | None
    vocabulary: Vocabulary
    parts: dict[str, Callable[[], Pieces]]  # Each fills whole entries.
    fingerprint: Callable[[], str]


def find_source(model: str, weights: str | None, kernels: Kernels) -> Source:
    check_format(weights)
    if bundle := find_bundle(model):
        bundle.require_weights(weights)
        bundle.check_weights(progress=True)
        return _bundle_source(bundle)
    return checkpoint_source(find_checkpoint(model, progress=True), weights, kernels)


def checkpoint_source(
    checkpoint: Checkpoint, weights: str | None, kernels: Kernels, share: Share | None = None
) -> Source:
    found = parameters.Parameters(checkpoint, weights, kernels, share)

    def packed(name: str) -> Pieces:
        with checkpoint.blamed():
            yield from ((f"{name}.{array}", piece) for array, piece in pieces(found.plans[name], kernels))

    parts: dict[str, Callable[[], Pieces]] = {"vectors": lambda: iter(found.vectors.items())}
    parts |= {name: functools.partial(packed, name) for name in found.plans}
    return Source(
        found.contents, weights, checkpoint.vocabulary(), parts, lambda: fingerprint(checkpoint, weights, share)
    )


def _bundle_source(bundle: Bundle) -> Source:
    """The same weights and tokenizer, to be given new modules."""

    def copied(name: str) -> Pieces:
        entry = bundle.entries[name]
        return ((name, entry[start : start + PIECE_BYTES]) for start in range(0, entry.size, PIECE_BYTES))

    parts: dict[str, Callable[[], Pieces]] = {name: functools.partial(copied, name) for name in bundle.entries}
    held, checksums = bundle.manifest.requested_weights, repr(bundle.manifest.entries)
    return Source(bundle.contents, held, bundle.vocabulary(), parts, lambda: content_hash(checksums))


def fingerprint(checkpoint: Checkpoint, weights: str | None, share: Share | None) -> str:
    """Changes with the checkpoint's weights and config, and with the way in which they would be packed."""
    package = Path(__file__).parents[1]
    recipes = [*MODEL_FAMILIES.glob("*.toml"), KERNEL_SOURCES / "modules/packing.mlir", Path(parameters.__file__)]
    recipes += [*package.glob("weights/*.py"), *package.glob("checkpoints/*.py")]
    stamps = [(file.name, stamp(file)) for file in checkpoint.files]
    return content_hash(
        repr([stamps, weights, share, __version__, FORMAT_VERSION]), *(path.read_bytes() for path in sorted(recipes))
    )
