"""Opens and checks a bundle: a folder with a model's packed weights, tokenizer and modules."""

import mmap
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ktiree.bundles.archive import Archive
from ktiree.bundles.manifest import read_manifest
from ktiree.bundles.packed_model import PackedModel
from ktiree.checkpoints.safetensors.vocabulary import read_tokenizer
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import CheckpointError, warn
from ktiree.runtime.buffers import Array, Buffer, advise
from ktiree.text.vocabulary import Vocabulary
from ktiree.utils.files import Memo, expanded, file_checksum, stamp
from ktiree.utils.progress import progress_bar
from ktiree.utils.threads import thread_pool
from ktiree.weights.weight import Weight

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.irpa"
TOKENIZER_FILE = "tokenizer.json"
TEXT_FILE = "text.json"
JOURNAL_FILE = "unfinished.jsonl"

_QUICKLY_CHECKED = 2**31  # Bytes that need no progress bar.


def find_bundle(source: object, revision: str | None = None) -> "Bundle | None":
    """Opens `source` if it is a bundle, even a damaged one, or its manifest or weights file. Bundles have no revisions.

    A checkpoint is only data, and a bundle's modules are machine code. So a folder that has files of both counts as
    a checkpoint, and its bundle opens only if `source` is the manifest or the weights file.
    """
    if revision is not None or not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    path = expanded(source)
    folder = path.parent if path.name in (MANIFEST_FILE, WEIGHTS_FILE) else path

    def holds(name: str) -> bool:
        return os.path.lexists(folder / name)

    if not (holds(WEIGHTS_FILE) or holds(JOURNAL_FILE) or (holds(MANIFEST_FILE) and holds(TEXT_FILE))):
        return None
    if folder == path and (file := _checkpoint_file(folder)):
        warn(
            f"{folder} holds {file.name}, so it is read as a checkpoint, and the bundle in it is ignored. "
            f"A bundle is machine code; if you trust this one, open {folder / MANIFEST_FILE}"
        )
        return None
    if not (bundle := Bundle(folder)).manifest.modules:
        raise CheckpointError(f"{folder} holds only one rank's experts; load the checkpoint that it came from")
    return bundle


def _checkpoint_file(folder: Path) -> Path | None:
    """Returns a file which shows that the folder is a checkpoint's, if there is one."""
    files = sorted(folder.glob("*"))
    found = (file for file in files if file.name == "config.json" or file.suffix.lower() in (".safetensors", ".gguf"))
    return next(found, None)


def is_unfinished(folder: Path) -> bool:
    return (folder / JOURNAL_FILE).exists() and not (folder / MANIFEST_FILE).exists()


def read_vocabulary(folder: Path) -> Vocabulary:
    fields = read_json(path := folder / TEXT_FILE)
    try:
        return Vocabulary(fields.pop("why_no_tokenizer") or read_tokenizer(folder / TOKENIZER_FILE), **fields)
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def is_module_file(name: str) -> bool:
    return name.startswith("modules/")


class Bundle(PackedModel):
    """Opening a bundle checks everything except the bytes of its weights, which are memory-mapped."""

    def __init__(self, folder: Path, *, with_modules: bool = True) -> None:
        """Unless it is opened `with_modules`, its own machine code is never read, and need not be there."""
        self.folder, self.with_modules = folder, with_modules
        if is_unfinished(folder):
            raise CheckpointError(f"{folder} is unfinished; run the same `ktiree bundle` command again to resume it")
        manifest = read_manifest(folder / MANIFEST_FILE)
        for name, checksum in manifest.files.items():
            if (with_modules or not is_module_file(name)) and file_checksum(path := self._file(name)) != checksum:
                raise _fails_checksum(path)
        self._archive = Archive(manifest.contents, manifest.format_version)
        self.weights_file = self._file(WEIGHTS_FILE)
        self._memory = self._archive.map(self.weights_file)
        self._data = np.frombuffer(self._memory, np.uint8)
        super().__init__(manifest, self._data[self._archive.data_at :])
        self._passed = False
        self.checked = Memo("checked", stamp(self.weights_file), manifest.entries)

    def __str__(self) -> str:
        targets = ", ".join(self.manifest.targets)
        return f"{self.folder}, with {self._archive.size / 1e6:,.1f} MB of weights and modules for {targets}"

    @property
    def source(self) -> Path:
        """Returns the path by which a user opens this bundle."""
        return self.folder / MANIFEST_FILE if _checkpoint_file(self.folder) else self.folder

    def check_weights(self, *, progress: bool) -> None:
        """Reads all weights, unless this very file has passed before."""
        if not self.checked.holds():
            self.verify(progress=progress and self._data.size > _QUICKLY_CHECKED)

    def verify(self, *, progress: bool) -> None:
        with progress_bar("Checking", shown=progress) as report:
            done, total = 0, sum(self._archive.sizes.values())
            for size in self._check(self.entries):
                report(done := done + size, total)
        if not self._archive.gaps_are_blank(self._data):
            raise CheckpointError(f"{self.folder / WEIGHTS_FILE} is damaged between its entries; copy it again")
        self._passed = True
        self.checked.record()

    def weight(self, name: str) -> Weight:
        """Returns a matrix, which stays mapped, after checking its checksum."""
        if not (self._passed or self.checked.holds()):
            list(self._check([f"{name}.{array}" for array in self.contents.packings[name].arrays]))
        return super().weight(name)

    def vector(self, name: str) -> Array:
        list(self._check([name]))
        return super().vector(name)

    def on_disk(self) -> dict[str, Buffer]:
        """Returns the arguments that stay on disk. Reading a row brings in only its own pages."""
        for name in self.contents.on_disk.values():
            part = self._use_small_pages(name)
            self._memory.madvise(mmap.MADV_RANDOM, part.start, len(part))
        return super().on_disk()

    def page_experts(self) -> None:
        """Prepares for reading the routed experts from disk again and again, and only those that are chosen."""
        for name in self.contents.model.expert_weights:
            for array in self.contents.packings[name].arrays:
                self._use_small_pages(f"{name}.{array}")

    def release(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.folder)

    def _use_small_pages(self, entry: str) -> range:
        """Has an entry read in small pages, and returns the range of its pages in the file."""
        start = self._archive.offsets[entry]
        part = range(start - start % mmap.PAGESIZE, start + self._archive.sizes[entry])
        advise(self._memory, huge_pages=False, part=part)
        return part

    def _check(self, names: Collection[str]) -> Iterator[int]:
        """Yields the size of each entry that has passed."""
        with thread_pool() as pool:
            for name, found in zip(
                names, pool.map(lambda name: zlib.crc32(self.entries[name].data), names), strict=True
            ):
                if found != self.manifest.entries[name]:
                    raise _fails_checksum(f"{name} in {self.folder / WEIGHTS_FILE}")
                yield self.entries[name].size
                if self.entries[name].size > _QUICKLY_CHECKED // 32:
                    self.release()  # Shards and ranks will not use the mapping.

    def _file(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; copy the bundle again")
        # The hub's cache links each file to one of its blobs.
        if not (real := path.resolve()).is_relative_to(self.folder.resolve()) and "blobs" not in real.parts[-3:-1]:
            raise CheckpointError(f"{path} is a link that leaves its folder, for {real}")
        return path


def _fails_checksum(what: object) -> CheckpointError:
    return CheckpointError(f"{what} is damaged: it fails its checksum; copy the bundle again")
