"""Finds a checkpoint on disk or on the Hugging Face hub."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.progress import Report, progress_bar

_SMALL_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
    INDEX_FILE,
]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # A hub id or an absolute path, which stays the same when the files change.
    folder: Path


def find_checkpoint(source: object, *, progress: bool) -> Checkpoint:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"the model must be a folder or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if path.suffix not in (".safetensors", ".json"):
            raise CheckpointError(f"{path} is not a safetensors checkpoint, and ktiree reads no other kind")
        path = path.parent
    if os.path.isdir(path):  # noqa: PTH112
        return Checkpoint(str(path.resolve()), path.resolve())
    if isinstance(source, str) and _HUB_ID.fullmatch(source):
        return Checkpoint(source, _download(source, progress))
    raise CheckpointError(f"{source} is neither a folder nor a hub id of the form owner/name")


def _download(hub_id: str, progress: bool) -> Path:
    import huggingface_hub

    with _explained(hub_id):
        silent = _forwarding_bar(lambda done, total: None)
        folder = Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=_SMALL_FILES, tqdm_class=silent))
    read_config(folder)  # A model that cannot run is refused before its weights are fetched.
    names = shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
    # One by one and on this thread: Ctrl-C would have to wait for snapshot_download's threads to finish.
    for number, name in enumerate(names, 1):
        if not (folder / name).exists():
            label = "Downloading" if len(names) == 1 else f"Downloading {number}/{len(names)}"
            with progress_bar(label, shown=progress) as report, _explained(hub_id):
                huggingface_hub.hf_hub_download(hub_id, name, revision=folder.name, tqdm_class=_forwarding_bar(report))
    return folder


def _forwarding_bar(report: Report) -> Any:
    """A class for the hub client's progress bars, which reports instead of drawing."""
    from tqdm import tqdm

    class ForwardingBar(tqdm):  # type: ignore[misc]
        furthest = 0.0  # The client may keep two bars for a file: bytes received, and bytes written.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "mininterval": 3600})

        def update(self, n: float | None = 1) -> None:
            super().update(n or 0)
            ForwardingBar.furthest = max(ForwardingBar.furthest, self.n)
            if self.total:
                report(ForwardingBar.furthest, self.total)

    return ForwardingBar


@contextlib.contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{hub_id} is not a folder, nor a hub model that you can read; check its name") from None
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(f"{hub_id} lacks its safetensors files, and ktiree reads no other kind") from None
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from error
