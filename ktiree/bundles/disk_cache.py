"""The on-disk cache of bundles. Everything in it can be rebuilt."""

import contextlib
import re
import shutil
from pathlib import Path

from ktiree.bundles.reader import Bundle, is_unfinished
from ktiree.bundles.sources import checkpoint_source, fingerprint
from ktiree.bundles.writer import write_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.parameters import Share
from ktiree.errors import CheckpointError
from ktiree.files import cache_folder, content_hash, writing_to_cache
from ktiree.modeling.program import Build
from ktiree.runtime.execution import ExecutionContext


def cached_bundle(
    checkpoint: Checkpoint,
    weights: str | None,
    build: Build,
    share: Share | None,
    execution: ExecutionContext,
    progress: bool,
) -> Bundle:
    """The bundle of the checkpoint as it is now, packed first if need be. One of a `share` gets no module."""
    label = re.sub(r"[^\w.-]", "_", Path(checkpoint.name).name, flags=re.ASCII)[:60]
    slot = (
        cache_folder() / "models" / f"{label}-{weights or 'original'}-{content_hash(checkpoint.name, repr(share))[:8]}"
    )
    folder = slot / fingerprint(checkpoint, weights, share)
    if bundle := _intact_bundle(folder, progress):
        return bundle

    source = checkpoint_source(checkpoint, weights, execution, share)
    with writing_to_cache(slot):
        if bundle := _intact_bundle(folder, progress):  # Another process may have packed it meanwhile.
            return bundle
        for other in slot.glob("*/"):
            if other != folder or not is_unfinished(other):
                shutil.rmtree(other)
        try:
            return write_bundle(source, folder, [] if share else [build], progress=progress)
        except CheckpointError:
            shutil.rmtree(folder)  # With such a checkpoint it can never be resumed.
            raise


def _intact_bundle(folder: Path, progress: bool) -> Bundle | None:
    with contextlib.suppress(CheckpointError):
        (bundle := Bundle(folder)).check_weights(progress=progress)
        return bundle
    return None
