"""Decides, by the room on disk, whether a checkpoint is downloaded before it is packed or read from the hub."""

from pathlib import Path

from ktiree.bundles.archive import Archive
from ktiree.bundles.manifest import FORMAT_VERSION
from ktiree.bundles.sources import packed_together
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.modeling.contents import Contents
from ktiree.utils.files import are_on_one_filesystem, free_bytes, size_text
from ktiree.utils.progress import note

_SPARE = 1.02  # For a bundle's small files, and the filesystem's own needs.


def packed_bytes(contents: Contents) -> int:
    return Archive(contents, FORMAT_VERSION).size


def download_bytes(checkpoint: Checkpoint) -> int:
    """Counts what is left to download of the files that would be packed."""
    return sum(each.hub.download_bytes(each.files) for each in packed_together(checkpoint) if each.hub)


def is_downloaded(checkpoint: Checkpoint) -> bool:
    return all(each.is_downloaded for each in packed_together(checkpoint))


def downloaded(checkpoint: Checkpoint, progress: bool) -> Checkpoint:
    for each in packed_together(checkpoint):
        if each.hub:
            each.hub.download(each.files, progress)
    return checkpoint.reopened()


def ready_to_pack(checkpoint: Checkpoint, folder: Path, packed: int, progress: bool) -> Checkpoint:
    """Downloads a checkpoint if that leaves room for `packed` bytes in `folder`. Otherwise it is read from the hub."""
    hub = next(each.hub for each in packed_together(checkpoint) if each.hub)
    size = download_bytes(checkpoint)
    if _SPARE * (size + packed * are_on_one_filesystem(hub.folder, folder)) <= free_bytes(hub.folder):
        return downloaded(checkpoint, progress)
    if progress:
        note(f"note: the disk has no room for the download of {size_text(size)}, so it is packed as it arrives")
    return checkpoint.reopened()
