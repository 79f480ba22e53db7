"""What a bundle is written from: a checkpoint, or another bundle."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ktiree.bundles.identity import hash_checkpoint, with_rounded_floats
from ktiree.bundles.manifest import FORMAT_VERSION
from ktiree.bundles.reader import Bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.draft_heads import find_draft_head
from ktiree.checkpoints.model_weights import plan_weights
from ktiree.checkpoints.towers import FoundTower, find_tower
from ktiree.errors import CheckpointError, HubError
from ktiree.modeling.contents import Contents
from ktiree.modeling.loader import ExpertShare
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import FORMATS
from ktiree.text.vocabulary import Vocabulary
from ktiree.utils.files import content_hash
from ktiree.utils.progress import Report
from ktiree.utils.threads import REQUESTS_AT_ONCE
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
    checkpoint_hash: Callable[[Report], str] | str | None  # A function reads the whole checkpoint.


def checkpoint_source(
    checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: ExpertShare | None = None
) -> Source:
    contents, found = plan_weights(checkpoint, weights, execution, share)
    readers = 1 if checkpoint.is_downloaded else REQUESTS_AT_ONCE

    def packed(name: str) -> Pieces:
        with checkpoint.blamed():
            yield from ((f"{name}.{array}", piece) for array, piece in pieces(found.plans[name], execution, readers))

    parts: dict[str, Callable[[], Pieces]] = {"vectors": lambda: iter(found.vectors.items())}
    parts |= {name: functools.partial(packed, name) for name in found.plans}
    return Source(
        contents,
        weights,
        checkpoint.vocabulary(),
        parts,
        lambda: fingerprint(checkpoint, weights, share),
        functools.partial(hash_checkpoint, checkpoint) if checkpoint.is_downloaded else None,
    )


def bundle_source(bundle: Bundle) -> Source:
    """Copies a bundle's weights and tokenizer, so that they can be given new modules."""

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
        manifest.checkpoint_hash,
    )


def fingerprint(checkpoint: Checkpoint, weights: str | None, share: ExpertShare | None) -> str:
    """Hashes the checkpoint's file stamps and config, and whatever else decides the bytes that they are packed to."""
    model, tensor_map, mtp, _ = checkpoint.describe()
    tower = _usable_tower(checkpoint)
    facts = {
        "files": checkpoint.stamps(),
        "model": with_rounded_floats(model.to_json()),
        "tensors": dataclasses.asdict(tensor_map),
        "mtp": mtp and dataclasses.asdict(mtp.tensors),
        "vision": tower and [with_rounded_floats(dataclasses.asdict(each)) for each in tower.description],
        "weights": weights,
        "share": share,
        "formats": [(each.name, each.group_sizes, each.unrotated) for each in FORMATS.values()],
        "versions": [FORMAT_VERSION, PACKING_VERSION],
    }
    facts["other_files"] = [other.stamps() for other in packed_together(checkpoint)[1:]]
    return content_hash(json.dumps(facts, sort_keys=True))


def packed_together(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Lists a checkpoint, and any other whose tensors go into its bundle."""
    head = find_draft_head(checkpoint) if checkpoint.named_head or checkpoint.heads_beside else None
    tower = _usable_tower(checkpoint) if checkpoint.towers_beside else None
    return list(dict.fromkeys([checkpoint, *(each.checkpoint for each in (head, tower) if each)]))


def _usable_tower(checkpoint: Checkpoint) -> FoundTower | None:
    try:
        return find_tower(checkpoint)
    except HubError:
        raise
    except CheckpointError:  # `plan_weights` warns of it.
        return None
