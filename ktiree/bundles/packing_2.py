"""The names that saved prompts have for a checkpoint which was packed by version 2."""

import dataclasses
import zlib

from ktiree.bundles import format_1
from ktiree.bundles.manifest import Manifest
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.parameters import Parameters, Share
from ktiree.errors import CheckpointError
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.pack import pieces


def former_identities(
    checkpoint: Checkpoint, manifest: Manifest, share: Share | None, execution: ExecutionContext
) -> list[str]:
    """They hold the weights' checksums, so this slowly packs each weight that differed as it was packed then."""
    try:
        former = Parameters(checkpoint, manifest.requested_weights, execution, share, as_in_version_2=True)
    except CheckpointError:
        return []  # That version could not load it.
    entries = {name: manifest.entries.get(name, 0) for name in former.contents.entry_sizes}
    for name, plan in former.plans.items():
        if plan.packing != manifest.contents.packings[name]:
            entries |= {f"{name}.{array}": 0 for array in plan.packing.arrays}
            for array, piece in pieces(plan, execution):
                entries[f"{name}.{array}"] = zlib.crc32(piece.tobytes(), entries[f"{name}.{array}"])
    return [dataclasses.replace(manifest, entries=entries).identity, format_1.identity(former.config, entries)]
