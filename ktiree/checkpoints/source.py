"""Finds a checkpoint on disk or on the Hugging Face hub."""

import os
from collections.abc import Callable
from pathlib import Path

from ktiree.checkpoints import hub
from ktiree.checkpoints.checkpoint import Checkpoint, GgufCheckpoint, SafetensorsCheckpoint
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.safetensors.files import Wanted, weight_files
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.utils.files import expanded


def find_checkpoint(
    source: object,
    *,
    progress: bool,
    revision: str | None = None,
    wanted: Wanted | None = None,
    check: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Finds a checkpoint on disk or on the hub, and downloads it if need be.

    Args:
        wanted: Only the files with such tensors are downloaded or opened.
        check: Can refuse the checkpoint by its headers, before any weights are downloaded.
    """
    checkpoint = preview(locate(source, revision, wanted))
    if checkpoint.is_downloaded or not checkpoint.hub:
        return checkpoint
    if check:
        check(checkpoint)
    checkpoint.hub.download(checkpoint.files, progress)
    return checkpoint.reopened()


def preview(found: Checkpoint | hub.HubModel) -> Checkpoint:
    """Opens a checkpoint without downloading its weights, which may then read as zeros."""
    if isinstance(found, Checkpoint):
        return found
    if found.is_bundle:
        raise CheckpointError(f"{found.name} is a bundle, and here a checkpoint is needed")
    return found.checkpoint(is_preview=True)


def locate(source: object, revision: str | None = None, wanted: Wanted | None = None) -> Checkpoint | hub.HubModel:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"the model must be a folder, a GGUF file or a hub id, not {source!r}")
    path = expanded(source)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ArgumentError(f"revision must name a branch, a tag or a commit, not {revision!r}")
    if revision and os.path.lexists(path):
        raise ArgumentError(f"{source} is a path, and only a hub id has revisions; leave revision out")
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if gguf_files.is_gguf(path):
            return _local_gguf(path)
        if path.suffix not in (".safetensors", ".json"):
            raise CheckpointError(f"{path} is neither safetensors nor GGUF, and ktiree reads no other kind")
        path = path.parent
    if os.path.isdir(path):  # noqa: PTH112
        folder = path.resolve()
        files = weight_files(folder, wanted or bool) or weight_files(folder)
        if files:
            return SafetensorsCheckpoint(str(folder), folder, files)
        if name := gguf_files.only_model(folder, (file.name for file in folder.glob("*"))):
            return _local_gguf(folder / name)
        raise CheckpointError(f"{folder} holds no safetensors or GGUF files, and ktiree reads no other kind of weights")
    if os.path.exists(path):  # noqa: PTH110
        raise CheckpointError(f"{path} is a pipe or a device, and a model is read out of order; save it to a file")
    if path.suffix.lower() == ".gguf" and ":" not in str(path):
        raise CheckpointError(f"{path} does not exist")
    if not (isinstance(source, str) and (match := hub.HUB_ID.fullmatch(source))):
        raise CheckpointError(f"{source} is neither a folder nor a hub id of the form owner/name")
    return hub.HubModel(match[1], match[2], revision, wanted)


def _local_gguf(shard: Path) -> Checkpoint:
    # The file itself is not resolved: in the hub's cache it links to a name that has no other shards beside it.
    first = shard.parent.resolve() / gguf_files.shard_names(shard.name)[0]
    folder, names = first.parent, [file.name for file in first.parent.glob("*")]
    sidecars = [folder / name for name in gguf_files.draft_heads(first.name, names)]
    if first.name.lower().count(
        f"-{folder.name.lower()}"
    ):  # The hub has each quantization of a large model in a folder.
        names += [f"../{file.name}" for file in folder.parent.glob("*")]
    sidecars += [Path(os.path.normpath(folder / name)) for name in gguf_files.mmprojs(first.name, names)]
    return GgufCheckpoint(str(first), first, sidecars=sidecars)
