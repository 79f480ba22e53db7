"""Finds a checkpoint on disk or on the Hugging Face hub."""

import os
from pathlib import Path

from ktiree.checkpoints import hub
from ktiree.checkpoints.checkpoint import Checkpoint, GgufCheckpoint, SafetensorsCheckpoint
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.safetensors.files import Wanted, weight_files
from ktiree.errors import ArgumentError, CheckpointError


def find_checkpoint(source: object, *, progress: bool, wanted: Wanted | None = None) -> Checkpoint:
    """Given `wanted`, only the files with such tensors are downloaded or opened."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"the model must be a folder, a GGUF file or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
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
    if path.suffix.lower() == ".gguf" and ":" not in str(path):
        raise CheckpointError(f"{path} does not exist")
    if not (isinstance(source, str) and (match := hub.HUB_ID.fullmatch(source))):
        raise CheckpointError(f"{source} is neither a folder nor a hub id of the form owner/name")
    path = hub.download(match[1], match[2], wanted, progress)
    if path.is_dir():
        return SafetensorsCheckpoint(source, path, weight_files(path, wanted or bool, complete=False))
    return GgufCheckpoint(source, path)


def _local_gguf(shard: Path) -> Checkpoint:
    # The file itself is not resolved: in the hub's cache it links to a name that has no other shards beside it.
    first = shard.parent.resolve() / gguf_files.shard_names(shard.name)[0]
    return GgufCheckpoint(str(first), first)
