"""The on-disk cache of bundles. Everything in it can be rebuilt."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ktiree.bundles.reader import Bundle, is_unfinished
from ktiree.bundles.sources import checkpoint_source, fingerprint
from ktiree.bundles.writer import write_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.loader import ExpertShare
from ktiree.modeling.program import Build
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import RECIPES
from ktiree.utils.files import cache_folder, content_hash, expanded, writing_to_cache

_OTHER_FOLDERS = ("modules", "microkernels", "tuning")


class Entry(NamedTuple):
    folder: Path
    size: int
    written: float

    @property
    def name(self) -> str:
        return self.folder.name


def cached_bundle(
    checkpoint: Checkpoint,
    weights: str | None,
    build: Build,
    share: ExpertShare | None,
    execution: ExecutionContext,
    progress: bool,
) -> Bundle:
    """Returns the checkpoint's cached bundle, and packs it first if need be. A rank's `share` gets no module."""
    parent = _model_folder(checkpoint.name, weights, share)
    folder = parent / fingerprint(checkpoint, weights, share)
    if bundle := _intact_bundle(folder, progress):
        return bundle

    source = checkpoint_source(checkpoint, weights, execution, share)
    with writing_to_cache(parent):
        if bundle := _intact_bundle(folder, progress):  # Another process may have packed it meanwhile.
            return bundle
        for other in parent.glob("*/"):
            if other != folder or not is_unfinished(other):
                shutil.rmtree(other)
        try:
            return write_bundle(source, folder, [] if share else [build], progress=progress)
        except CheckpointError:
            shutil.rmtree(folder)  # With such a checkpoint it can never be resumed.
            raise


def cache_entries() -> list[Entry]:
    """Lists the packed models, and then the cache's other folders."""
    root = cache_folder()
    folders = [*sorted(root.glob("models/*/")), *(root / name for name in _OTHER_FOLDERS if (root / name).is_dir())]
    return [Entry(folder, _size(folder), folder.stat().st_mtime) for folder in folders]


def entries_named(name: str) -> list[Entry]:
    """Returns the entry with that name, or the entries of the model that was loaded by that name."""
    entries = cache_entries()
    path = expanded(name)
    models = {name, str(path.resolve()), str(path.parent.resolve() / path.name)}
    names = {name, *(_model_folder(model, weights, None).name for model in models for weights in (None, *RECIPES))}
    if found := [entry for entry in entries if entry.name in names]:
        return found
    raise ArgumentError(f"the cache in {cache_folder()} has no entry {name}; see: ktiree cache list")


def remove_entry(entry: Entry) -> None:
    """Deletes an entry, once nobody is writing it. A process that has loaded it keeps running."""
    with writing_to_cache(entry.folder):
        shutil.rmtree(entry.folder)


def _model_folder(name: str, weights: str | None, share: ExpertShare | None) -> Path:
    label = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[:60]
    return cache_folder() / "models" / f"{label}-{weights or 'original'}-{content_hash(name, repr(share))[:8]}"


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be writing here.
            size += path.lstat().st_size if path.is_file() else 0
    return size


def _intact_bundle(folder: Path, progress: bool) -> Bundle | None:
    with contextlib.suppress(CheckpointError):
        (bundle := Bundle(folder)).check_weights(progress=progress)
        return bundle
    return None
