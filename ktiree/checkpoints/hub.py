"""Reads checkpoints on the Hugging Face hub: first their small files and headers, and only then their weights."""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ktiree.checkpoints.checkpoint import Checkpoint, GgufCheckpoint, SafetensorsCheckpoint
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.safetensors.files import INDEX_FILE, SINGLE_FILE, Wanted, shard_names
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES
from ktiree.checkpoints.safetensors.vocabulary import TEXT_FILES
from ktiree.checkpoints.stored import OpenFile, open_local
from ktiree.errors import CheckpointError, Error
from ktiree.utils.files import cache_folder, has_home
from ktiree.utils.progress import Report, progress_bar

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")  # After a colon, which of its GGUF files.
_SMALL_FILES = [*TEXT_FILES, *OLDER_FILES, "config.json", INDEX_FILE]
_NO_WEIGHTS = "lacks its safetensors files; for a GGUF file, add its type, as in :Q4_K_M"


class HubModel:
    """A model on the hub, whose small files are fetched at once. `wanted` limits it to the files with such tensors."""

    def __init__(self, hub_id: str, tag: str | None, revision: str | None, wanted: Wanted | None) -> None:
        self._hub_id = hub_id
        self._name = hub_id + (f":{tag}" if tag else "") + (f"@{revision}" if revision else "")
        self._sizes: dict[Path, int] = {}  # Of the files whose headers have been fetched.
        with _explained(hub_id, revision):
            silent = _forwarding_bar(lambda done, total: None)
            snapshot = _client().snapshot_download(
                hub_id, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=silent
            )
        self._folder = folder = Path(snapshot)
        self._is_gguf = bool(tag) or not (folder / "config.json").exists()
        self._sidecars: list[str] = []
        if self._is_gguf:
            name = _gguf_name(hub_id, tag, listed := _file_names(hub_id, folder))
            self._sidecars = gguf_files.sidecars(name, listed)[:1]
            self._names = [shard for each in (name, *self._sidecars) for shard in gguf_files.shard_names(each)]
        elif (folder / INDEX_FILE).exists():
            self._names = shard_names(folder / INDEX_FILE, wanted or bool)
        else:
            self._names = [SINGLE_FILE]

    @property
    def is_downloaded(self) -> bool:
        return all((self._folder / name).exists() for name in self._names)

    def checkpoint(self) -> Checkpoint:
        """Returns the checkpoint. Until it is downloaded it has only headers, which are enough to check it."""
        files = [self._folder / name for name in self._names]
        opener = open_local if self.is_downloaded else self._open
        if self._is_gguf:
            return GgufCheckpoint(self._name, files[0], opener, [self._folder / name for name in self._sidecars])
        return SafetensorsCheckpoint(self._name, self._folder, files, opener)

    def download(self, progress: bool) -> None:
        self._require_room()
        # One by one and on this thread: Ctrl-C would have to wait for snapshot_download's threads to finish.
        for number, name in enumerate(self._names, 1):
            if not (self._folder / name).exists():
                label = "Downloading" if len(self._names) == 1 else f"Downloading {number}/{len(self._names)}"
                with progress_bar(label, shown=progress) as report, _explained(self._hub_id):
                    _client().hf_hub_download(
                        self._hub_id, name, revision=self._folder.name, tqdm_class=_forwarding_bar(report)
                    )

    @contextlib.contextmanager
    def _open(self, file: Path) -> Iterator[OpenFile]:
        """Opens a file of weights, whose bytes are fetched by ranges as they are read."""
        if file.exists():
            with open_local(file) as opened:
                yield opened
            return
        name = f"{self._hub_id}/{file.relative_to(self._folder)}"
        # A GGUF file's header holds its vocabulary. A safetensors header is small, but there may be hundreds.
        options = {"revision": self._folder.name, "block_size": 2**22 if self._is_gguf else 2**17}
        with _explained(self._hub_id):
            if not (hub := _client().HfFileSystem()).exists(name, revision=self._folder.name):
                raise CheckpointError(f"{self._hub_id} {_NO_WEIGHTS}")
            with hub.open(name, **options) as remote:
                self._sizes[file] = remote.size
                yield OpenFile(file, io.BufferedReader(remote), remote.size, is_local=False)

    def _require_room(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # An interrupted download, or another revision, may have brought some of it.
        held = sum(each.stat().st_size for each in self._folder.parent.parent.glob("blobs/*"))
        needed, free = sum(self._sizes.values()) - held, shutil.disk_usage(self._folder).free
        if needed > free:
            raise Error(
                f"{self._name} needs {needed / 1e9:,.1f} GB in {self._folder}, which has {free / 1e9:,.1f} GB free; "
                "make room, or set HF_HOME"
            )


def _client() -> Any:
    if not has_home() and "HF_HOME" not in os.environ:  # The client would make a folder named "~".
        os.environ["HF_HOME"] = str(cache_folder() / "huggingface")
    import huggingface_hub.errors
    import huggingface_hub.utils

    return huggingface_hub


def _file_names(hub_id: str, folder: Path) -> list[str]:
    try:
        return list(_client().list_repo_files(hub_id, revision=folder.name))
    except Exception:  # Without the hub, what has been downloaded will do.
        return [str(path.relative_to(folder)) for path in folder.rglob("*")]


def _gguf_name(hub_id: str, tag: str | None, names: list[str]) -> str:
    ending = re.compile(rf"(^|[-._/]){re.escape(tag or '')}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    if name := gguf_files.only_model(hub_id, filter(ending.search, names) if tag else names):
        return name
    raise CheckpointError(
        f"{hub_id} has no GGUF file for {tag}" if tag else f"{hub_id} has no config.json or GGUF file"
    )


def _forwarding_bar(report: Report) -> Any:
    """Returns a tqdm class for the hub client, which calls `report` instead of drawing a bar."""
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
def _explained(hub_id: str, revision: str | None = None) -> Iterator[None]:
    errors = _client().errors
    try:
        yield
    except (Error, ImportError):
        raise
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{hub_id} has no revision {revision}; name a branch, a tag or a commit") from None
    except errors.GatedRepoError:
        raise CheckpointError(f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{hub_id} is not a folder, nor a hub model that you can read; check its name") from None
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(f"{hub_id} {_NO_WEIGHTS}") from None
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from error
