"""What a bundle is written from: a checkpoint, or another bundle."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ktiree.bundles import format_1
from ktiree.bundles.identity import hash_checkpoint, with_rounded_floats
from ktiree.bundles.manifest import FORMAT_VERSION
from ktiree.bundles.reader import Bundle, find_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.parameters import Parameters, Share
from ktiree.checkpoints.source import find_checkpoint
from ktiree.modeling.contents import Contents
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import LAYOUTS, check_format
from ktiree.text.vocabulary import Vocabulary
from ktiree.utils.files import content_hash, stamp
from ktiree.utils.progress import Report
from ktiree.weights.pack import pieces

PIECE_BYTES = 2**22
# Raise it when a change to an importer or a quantizer gives other bytes, so that cached models are packed again.
# A test pins the bytes of each version.
PACKING_VERSION = 3

Pieces = Iterator[tuple[str, Array]]  # An entry's name, and what comes next in it.


@dataclass(frozen=True)
class Source:
    contents: Contents
    requested_weights: str | None
    vocabulary: Vocabulary
    parts: dict[str, Callable[[], Pieces]]  # Each fills whole entries.
    fingerprint: Callable[[], str]
    former_identity: Callable[[dict[str, int]], str]  # Given the checksums of the entries.
    checkpoint_hash: Callable[[Report], str | None]  # It may read the whole checkpoint.


def find_source(model: str, weights: str | None, execution: ExecutionContext, revision: str | None = None) -> Source:
    check_format(weights)
    if bundle := find_bundle(model, revision):
        bundle.require_weights(weights)
        bundle.check_weights(progress=True)
        return _bundle_source(bundle)
    source_of = functools.partial(checkpoint_source, weights=weights, execution=execution)
    return source_of(find_checkpoint(model, progress=True, revision=revision, check=source_of))


def checkpoint_source(
    checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: Share | None = None
) -> Source:
    found = Parameters(checkpoint, weights, execution, share)

    def packed(name: str) -> Pieces:
        with checkpoint.blamed():
            yield from ((f"{name}.{array}", piece) for array, piece in pieces(found.plans[name], execution))

    parts: dict[str, Callable[[], Pieces]] = {"vectors": lambda: iter(found.vectors.items())}
    parts |= {name: functools.partial(packed, name) for name in found.plans}
    return Source(
        found.contents,
        weights,
        checkpoint.vocabulary(),
        parts,
        lambda: fingerprint(checkpoint, weights, share),
        functools.partial(format_1.identity, found.config),
        functools.partial(hash_checkpoint, checkpoint),
    )


def _bundle_source(bundle: Bundle) -> Source:
    """The same weights and tokenizer, to be given new modules."""

    def copied(name: str) -> Pieces:
        entry = bundle.entries[name]
        return ((name, entry[start : start + PIECE_BYTES]) for start in range(0, entry.size, PIECE_BYTES))

    parts: dict[str, Callable[[], Pieces]] = {name: functools.partial(copied, name) for name in bundle.entries}
    manifest = bundle.manifest
    return Source(
        bundle.contents,
        manifest.requested_weights,
        bundle.vocabulary(),
        parts,
        lambda: content_hash(bundle.identity.name, str(FORMAT_VERSION)),
        lambda entries: manifest.former_identity,
        lambda report: bundle.checkpoint_hash,
    )


def fingerprint(checkpoint: Checkpoint, weights: str | None, share: Share | None) -> str:
    """Changes with the checkpoint's weights and config, and with whatever decides the bytes that they are packed to."""
    config, family = checkpoint.describe()
    facts = {
        "files": [(file.name, stamp(file)) for file in checkpoint.files],
        "config": with_rounded_floats(dataclasses.asdict(config)),
        "model": with_rounded_floats(config.spec().to_json()),
        "family": dataclasses.asdict(family),
        "weights": weights,
        "share": share,
        "layouts": [dataclasses.asdict(layout) for layout in LAYOUTS.values()],
        "versions": [FORMAT_VERSION, PACKING_VERSION],
    }
    return content_hash(json.dumps(facts, sort_keys=True))
