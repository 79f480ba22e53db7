"""Opens and checks a bundle: a folder with a model's packed weights, tokenizer and modules."""

import mmap
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ktiree.bundles.archive import Archive
from ktiree.bundles.identity import Identity
from ktiree.bundles.manifest import read_manifest
from ktiree.checkpoints.safetensors.vocabulary import read_tokenizer
from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError, CheckpointError, warn
from ktiree.modeling.parameters import WHOLE_ENTRY, expert_names
from ktiree.runtime.buffers import Array, Buffer, advise
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.numa import copy_on, reserve_on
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


class Bundle:
    """Opening a bundle checks everything except the bytes of its weights, which are memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if is_unfinished(folder):
            raise CheckpointError(f"{folder} is unfinished; run the same `ktiree bundle` command again to resume it")
        self.manifest = read_manifest(folder / MANIFEST_FILE)
        self.contents = self.manifest.contents
        for name, checksum in self.manifest.files.items():
            if file_checksum(path := self._file(name)) != checksum:
                raise _fails_checksum(path)
        self._archive = Archive(self.contents, self.manifest.format_version)
        self._memory = self._archive.map(weights := self._file(WEIGHTS_FILE))
        self._data = np.frombuffer(self._memory, np.uint8)
        self._whole = self._data[self._archive.data_at :]
        self.entries = self.contents.entries(self._whole)
        self._passed = False
        self.checked = Memo("checked", stamp(weights), self.manifest.entries)

    def __str__(self) -> str:
        targets = ", ".join(self.manifest.targets)
        return f"{self.folder}, with {self._archive.size / 1e6:,.1f} MB of weights and modules for {targets}"

    @property
    def source(self) -> Path:
        """Returns the path by which a user opens this bundle."""
        return self.folder / MANIFEST_FILE if _checkpoint_file(self.folder) else self.folder

    @property
    def identity(self) -> Identity:
        return Identity.of(self.manifest)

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
        packing = self.contents.packings[name]
        if not (self._passed or self.checked.holds()):
            list(self._check([f"{name}.{array}" for array in packing.arrays]))
        return Weight(packing, **{array: self._packed_array(name, array) for array in packing.arrays})

    def vector(self, name: str) -> Array:
        """Returns a copy of a vector, after checking its checksum."""
        list(self._check([name]))
        return self.entries[name].view(np.float32).copy()

    def parameters(self, execution: ExecutionContext, *, staged: bool) -> dict[str, Array]:
        """Returns what a module reads: the mapped weights or, for a staged module, a copy without the experts."""
        if not staged:
            return {WHOLE_ENTRY: self._whole}
        contents = self.contents.without_experts()
        size = max(span.stop for span in contents.entry_spans.values())
        # All cores read these, so they are spread over the shards' nodes.
        whole = reserve_on(execution.whole.nodes if execution.whole.shards else (), (size,), np.uint8)
        for name, entry in contents.entries(whole).items():
            if name in contents.on_disk.values():
                continue
            copy_on(execution.whole, [entry], [self.entries[name]])
            self.release()
        return {WHOLE_ENTRY: whole}

    def on_disk(self) -> dict[str, Buffer]:
        """Returns the arguments that stay on disk. Reading a row brings in only its own pages."""
        buffers = {}
        for argument, name in self.contents.on_disk.items():
            start = self._archive.offsets[name] // mmap.PAGESIZE * mmap.PAGESIZE
            part = range(start, self._archive.offsets[name] + self._archive.sizes[name])
            advise(self._memory, huge_pages=False, part=part)
            self._memory.madvise(mmap.MADV_RANDOM, start, len(part))
            weight, _, array = name.rpartition(".")
            buffers[argument] = Buffer(self._packed_array(weight, array))
        return buffers

    def experts(self, layer: int) -> list[Weight]:
        return [self.weight(name) for name in expert_names(layer)]

    def release(self) -> None:
        """Takes the pages that have been read out of this process's memory. They come back if they are used."""
        self._memory.madvise(mmap.MADV_DONTNEED)

    def vocabulary(self) -> Vocabulary:
        fields = read_json(self.folder / TEXT_FILE)
        return Vocabulary(fields.pop("why_no_tokenizer") or read_tokenizer(self.folder / TOKENIZER_FILE), **fields)

    def require_options(self, wanted: str | None, draft_head: object = None) -> None:
        """Refuses a format of weights or a draft head that would need the checkpoint."""
        if draft_head is not None:
            raise ArgumentError(f"{self.folder} is a bundle, so give the draft head to `ktiree bundle` instead")
        if wanted not in (None, held := self.manifest.requested_weights):
            raise ArgumentError(
                f"{self.folder} was bundled with {held or 'its original'} weights, and cannot become {wanted}; "
                "leave weights out, or bundle the checkpoint again"
            )

    def _packed_array(self, weight: str, array: str) -> Array:
        shape, dtype = self.contents.packings[weight].arrays[array]
        return self.entries[f"{weight}.{array}"].view(dtype).reshape(shape)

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
        if not (real := path.resolve()).is_relative_to(self.folder.resolve()) and real.parent.name != "blobs":
            raise CheckpointError(f"{path} is a link that leaves its folder, for {real}")
        return path


def _fails_checksum(what: object) -> CheckpointError:
    return CheckpointError(f"{what} is damaged: it fails its checksum; copy the bundle again")
