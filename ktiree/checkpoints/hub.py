"""Reads models on the Hugging Face hub: first their small files and headers, and only then their weights."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ktiree.checkpoints.checkpoint import Checkpoint, GgufCheckpoint, SafetensorsCheckpoint
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.hub_client import RemoteFile, client, explained, forwarding_bar
from ktiree.checkpoints.safetensors.files import INDEX_FILE, SINGLE_FILE, Wanted, shard_names
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES
from ktiree.checkpoints.safetensors.vocabulary import TEXT_FILES
from ktiree.checkpoints.stored import OpenFile, open_local
from ktiree.checkpoints.vision import PROCESSOR_FILES
from ktiree.errors import Error, HubError
from ktiree.utils.files import free_bytes, size_text, stamp
from ktiree.utils.progress import progress_bar
from ktiree.utils.threads import waiting_pool

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")  # After a colon, which of its GGUF files.
_MANIFEST_FILE = "manifest.json"
# Every repository has the last. The client would warn if it found none of these.
_SMALL_FILES = [
    *TEXT_FILES,
    *OLDER_FILES,
    *PROCESSOR_FILES,
    "config.json",
    INDEX_FILE,
    _MANIFEST_FILE,
    ".gitattributes",
]


def _is_mmproj(name: str) -> bool:
    return gguf_files.is_mmproj(Path(name))


def full_name(source: str, revision: str | None) -> str:
    return f"{source}@{revision}" if revision else source


class HubModel:
    """A model on the hub, whose small files are fetched at once.

    Attributes:
        folder: Where the hub's cache has its files, or would have them.
    """

    def __init__(self, hub_id: str, tag: str | None, revision: str | None, wanted: Wanted | None) -> None:
        """`wanted` limits it to the files with such tensors."""
        self._hub_id, self._tag, self._wanted = hub_id, tag, wanted
        self.name = full_name(f"{hub_id}:{tag}" if tag else hub_id, revision)
        self._remote_files: dict[Path, RemoteFile] = {}
        with explained(hub_id, revision):
            silent = forwarding_bar(lambda done, total: None)
            snapshot = client().snapshot_download(
                hub_id, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=silent
            )
        self.folder = Path(snapshot)
        self._is_gguf = bool(tag) or not (self.folder / "config.json").exists()

    @property
    def is_bundle(self) -> bool:
        if self._tag or not self._is_gguf or not (self.folder / _MANIFEST_FILE).exists():
            return False
        return not any(name.lower().endswith(".gguf") for name in self._file_names)

    def checkpoint(self, *, is_preview: bool) -> Checkpoint:
        """Returns the checkpoint. What is not downloaded is fetched as it is read or, in a preview, reads as zeros."""
        opener = functools.partial(self._open, is_blank=is_preview)
        found: Checkpoint
        if self._is_gguf:
            name = self._gguf_name()
            # A repository holds one model, whatever its tower's file is called.
            towers = gguf_files.mmprojs(name, self._file_names) or sorted(filter(_is_mmproj, self._file_names))
            sidecars = [self.folder / each for each in gguf_files.draft_heads(name, self._file_names)[:1] + towers[:1]]
            found = GgufCheckpoint(self.name, self.folder / name, opener, sidecars)
        else:
            index = self.folder / INDEX_FILE
            names = shard_names(index, self._wanted or bool) if index.exists() else [SINGLE_FILE]
            found = SafetensorsCheckpoint(self.name, self.folder, [self.folder / name for name in names], opener)
        found.hub = self
        self._missing(found.files)  # All at once, which is quicker.
        return found

    def stamp(self, file: Path) -> object:
        """Identifies a file's content, and is the same whether it has been downloaded or not."""
        if not file.exists():
            return self._remote(file).etag
        return file.readlink().name if file.is_symlink() else stamp(file)

    def download_bytes(self, files: Sequence[Path]) -> int:
        """Counts what is left to download of these files. Another revision, or an interrupted run, may have some."""
        blobs, missing = self.folder.parent.parent / "blobs", self._missing(files).values()
        held = [max((part.stat().st_size for part in blobs.glob(f"{each.etag}*")), default=0) for each in missing]
        return sum(each.size for each in missing) - sum(held)

    def download(self, files: Sequence[Path], progress: bool) -> None:
        if (needed := self.download_bytes(files)) > (free := free_bytes(self.folder)):
            raise Error(
                f"{self.name} needs {size_text(needed)} in {self.folder}, which has {size_text(free)} free; "
                "make room, or set HF_HOME"
            )
        # One by one and on this thread: Ctrl-C would have to wait for snapshot_download's threads to finish.
        for number, file in enumerate(missing := self._missing(files), 1):
            label = "Downloading" if len(missing) == 1 else f"Downloading {number}/{len(missing)}"
            with progress_bar(label, shown=progress) as report, explained(self._hub_id):
                name, bar = str(file.relative_to(self.folder)), forwarding_bar(report)
                client().hf_hub_download(self._hub_id, name, revision=self.folder.name, tqdm_class=bar)

    def _missing(self, files: Sequence[Path]) -> dict[Path, RemoteFile]:
        missing = [file for file in files if not file.exists()]
        with waiting_pool() as pool:
            return dict(zip(missing, pool.map(self._remote, missing), strict=True))

    def _remote(self, file: Path) -> RemoteFile:
        if file not in self._remote_files:
            self._remote_files[file] = RemoteFile(self._hub_id, self.folder.name, str(file.relative_to(self.folder)))
        return self._remote_files[file]

    @contextlib.contextmanager
    def _open(self, file: Path, *, is_blank: bool) -> Iterator[OpenFile]:
        if file.exists():
            with open_local(file) as opened:
                yield opened
            return
        remote = self._remote(file)
        # A GGUF file's header holds its vocabulary. A safetensors header is small, but there may be hundreds.
        yield OpenFile(file, remote.stream(2**22 if self._is_gguf else 2**17), remote.size, remote.fetch, is_blank)

    @functools.cached_property
    def _file_names(self) -> list[str]:
        try:
            return list(client().list_repo_files(self._hub_id, revision=self.folder.name))
        except Exception as error:  # Without the hub, what has been downloaded will do.
            if names := [str(path.relative_to(self.folder)) for path in self.folder.rglob("*.gguf")]:
                return names
            if (self.folder / _MANIFEST_FILE).exists():
                return []
            with explained(self._hub_id):
                raise error

    def _gguf_name(self) -> str:
        tag, names = self._tag, self._file_names
        ending = re.compile(rf"(^|[-._/]){re.escape(tag or '')}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
        if name := gguf_files.only_model(self._hub_id, filter(ending.search, names) if tag else names):
            return name
        raise HubError(f"{self._hub_id} has no " + (f"GGUF file for {tag}" if tag else "config.json or GGUF file"))
