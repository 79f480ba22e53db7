"""Finds a checkpoint on disk or on the Hugging Face hub."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.tensors import INDEX_FILE, weight_files
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.progress import Report, progress_bar

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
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
    folder = _snapshot(hub_id, None, [*_TEXT_FILES, INDEX_FILE], lambda done, total: None)
    read_config(folder)  # A model that cannot run is refused before its weights are fetched.
    if (folder / INDEX_FILE).exists() or (folder / "model.safetensors").exists():
        try:
            weight_files(folder)
            return folder
        except CheckpointError:
            pass
    with progress_bar("Downloading", shown=progress) as report:
        return _snapshot(hub_id, folder.name, ["model*.safetensors"], report)


def _snapshot(hub_id: str, revision: str | None, patterns: list[str], report: Report) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from tqdm import tqdm

    class Forwarded(tqdm):  # type: ignore[misc]
        """Stands in for the hub client's bars, and reports the one that counts bytes written."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            self.counts = options.pop("unit", "") == "B" and "bytes" not in options.get("desc", "")
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "mininterval": 3600})

        def update(self, n: float | None = 1) -> None:
            super().update(n or 0)
            if self.counts and self.total:
                report(self.n, self.total)

    try:
        return Path(
            huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=patterns, tqdm_class=Forwarded)
        )
    except errors.GatedRepoError:
        raise CheckpointError(f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{hub_id} is not a folder, nor a hub model that you can read; check its name") from None
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from error
