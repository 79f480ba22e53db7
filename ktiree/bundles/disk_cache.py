"""The on-disk cache of bundles. Everything in it can be rebuilt."""

import contextlib
import functools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ktiree.bundles.downloading import downloaded, is_downloaded, packed_bytes, ready_to_pack
from ktiree.bundles.in_memory import pack_into_memory
from ktiree.bundles.packed_model import PackedModel
from ktiree.bundles.reader import Bundle, is_unfinished
from ktiree.bundles.sources import Source, checkpoint_source, fingerprint
from ktiree.bundles.writer import write_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.errors import ArgumentError, CheckpointError, Error, HubError, warn
from ktiree.modeling.loader import ExpertShare
from ktiree.modeling.program import Build
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.topology import available_memory
from ktiree.tables.layouts import RECIPES
from ktiree.utils.files import cache_folder, content_hash, expanded, free_bytes, size_text, writing_to_cache

_OTHER_FOLDERS = ("modules", "microkernels", "tuning")


class Entry(NamedTuple):
    folder: Path
    size: int
    written: float

    @property
    def name(self) -> str:
        return self.folder.name


def cached_model(
    checkpoint: Checkpoint,
    weights: str | None,
    build: Build,
    share: ExpertShare | None,
    execution: ExecutionContext,
    progress: bool,
) -> PackedModel:
    """Returns the checkpoint's cached bundle, and downloads and packs it first if need be.

    A rank's `share` gets no module. If the disk has no room for a bundle, the weights are packed into memory.
    """
    if bundle := current_bundle(checkpoint, weights, share, progress):
        return bundle
    parent = _model_folder(checkpoint.name, weights, share)
    source_of = functools.partial(checkpoint_source, weights=weights, execution=execution, share=share)
    source = source_of(checkpoint)
    with writing_to_cache(parent):
        if bundle := current_bundle(checkpoint, weights, share, progress):  # Another process may have packed it.
            return bundle
        size, held = packed_bytes(source.contents), _size(parent)  # What is there is resumed or replaced.
        if size - held <= free_bytes(parent):
            if not is_downloaded(checkpoint):
                source = source_of(ready_to_pack(checkpoint, parent, max(size - held, 0), progress))
            return _replace_bundle(source, parent, [] if share else [build], progress)
    lack = f"{checkpoint.name} needs {size_text(size)} in {parent}, which has {size_text(free_bytes(parent))} free"
    if size > (memory := available_memory()):
        raise Error(f"{lack}, and the memory has only {size_text(memory)}; make room, or set KTIREE_CACHE")
    if not is_downloaded(checkpoint):
        source = source_of(downloaded(checkpoint, progress))
    warn(f"{lack}, so it is packed into memory at each load; to avoid that, make room, or set KTIREE_CACHE")
    return pack_into_memory(source, execution, progress)


def current_bundle(
    checkpoint: Checkpoint, weights: str | None, share: ExpertShare | None, progress: bool
) -> Bundle | None:
    """Returns the cached bundle of a checkpoint as it is now, if there is one."""
    folder = _model_folder(checkpoint.name, weights, share) / fingerprint(checkpoint, weights, share)
    return _intact_bundle(folder, progress)


def last_bundle(name: str, weights: str | None, progress: bool) -> Bundle | None:
    """Returns what was last packed from the checkpoint of this name, whatever has become of that."""
    bundles = (_intact_bundle(folder, progress) for folder in _model_folder(name, weights, None).glob("*/"))
    return next(filter(None, bundles), None)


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


def _replace_bundle(source: Source, parent: Path, builds: list[Build], progress: bool) -> Bundle:
    folder = parent / source.fingerprint()
    for other in parent.glob("*/"):
        if other != folder or not is_unfinished(other):
            shutil.rmtree(other)
    try:
        bundle = write_bundle(source, folder, builds, progress=progress)
        bundle.with_modules = False  # As when it is opened later: the cache of modules has every kind.
        return bundle
    except CheckpointError as error:
        if not isinstance(error, HubError):
            shutil.rmtree(folder)  # With such a checkpoint it can never be resumed.
        raise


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
        (bundle := Bundle(folder, with_modules=False)).check_weights(progress=progress)
        return bundle
    return None
