"""Writes a bundle as a stream, so that it can be stopped at any point and resumed.

Until the manifest is in place, which happens last, a journal marks the folder as ours and lists what is packed.
"""

import contextlib
import importlib.metadata
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ktiree.bundles.archive import Archive, as_bytes, prepare_huge_pages, write_at
from ktiree.bundles.manifest import FORMAT_VERSION, Manifest
from ktiree.bundles.modules import MODULE_INTERFACE, cached_modules
from ktiree.bundles.reader import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    TEXT_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Bundle,
    is_unfinished,
)
from ktiree.bundles.sources import PIECE_BYTES, Source
from ktiree.compiler import toolchain
from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.modeling.program import Build, Program, emit_program
from ktiree.runtime.buffers import Array
from ktiree.utils.files import LOCK_FILE, Memo, file_checksum, locked
from ktiree.utils.progress import Report, progress_bar
from ktiree.version import __version__

_RUNNING_NEEDS = (
    *("iree-base-runtime", "jinja2", "ml-dtypes", "numpy", "prompt-toolkit", "rich", "tokenizers", "typer"),
    *("llguidance", "pillow", "prometheus-client", "pydantic", "sse-starlette", "starlette", "uvicorn"),
)


def write_bundle(source: Source, folder: Path, builds: Sequence[Build], *, progress: bool) -> Bundle:
    """Writes a bundle to `folder`, which must be new, empty, an unfinished bundle, or this very bundle."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            return _Writer(source, folder, builds, progress).write()
    except FileExistsError:
        raise ArgumentError(f"{folder} is a file; name a new or empty folder") from None
    except OSError as error:
        raise Error(
            f"cannot write the bundle in {folder}: {error.strerror}; once that is put right, it will resume"
        ) from None


class _Writer:
    def __init__(self, source: Source, folder: Path, builds: Sequence[Build], progress: bool) -> None:
        self._source, self._folder, self._builds, self._progress = source, folder, builds, progress
        self._key, self._journal = source.fingerprint(), folder / JOURNAL_FILE
        self._archive = Archive(source.contents, FORMAT_VERSION)

    def write(self) -> Bundle:
        folder = self._folder
        present = {path.name for path in folder.iterdir()} - {"lost+found", LOCK_FILE}
        if MANIFEST_FILE in present:
            with contextlib.suppress(CheckpointError):
                if self._made((bundle := Bundle(folder)).manifest).holds():
                    bundle.check_weights(progress=self._progress)
                    self._journal.unlink(missing_ok=True)
                    return bundle
        if present and not is_unfinished(folder):
            raise ArgumentError(f"{folder} is not empty, and was left as it is; name a new or empty folder")

        # Compiling comes first, so that a missing compiler shows before an hour of packing.
        modules = cached_modules(self._source.contents, self._builds, self._progress)
        programs = {build: emit_program(self._source.contents, build) for build in modules}
        done = self._resume()
        files = {name: self._write_file(name, content) for name, content in self._small_files(modules, programs)}
        self._reserve_weights(is_resumed=bool(done))
        if callable(checkpoint_hash := self._source.checkpoint_hash):
            with progress_bar("Hashing", shown=self._progress) as report:
                checkpoint_hash = checkpoint_hash(report)
        with progress_bar("Packing", shown=self._progress) as report:
            entries = self._write_weights(done, report)
        if self._source.fingerprint() != self._key:
            raise CheckpointError("the checkpoint changed while it was being read; try again")
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            contents=self._source.contents,
            requested_weights=self._source.requested_weights,
            built_by={"ktiree": __version__, "iree": toolchain.iree_version()},
            module_interface=MODULE_INTERFACE,
            modules={build.name: f"modules/{build.name}.vmfb" for build in modules},
            entry_points={build.name: program.entry_points for build, program in programs.items()},
            files=files,
            entries=entries,
            checkpoint_hash=checkpoint_hash,
        )
        self._write_file(partial := f"{MANIFEST_FILE}.partial", manifest.to_json().encode())
        self._made(manifest).record()
        (folder / partial).replace(folder / MANIFEST_FILE)
        self._journal.unlink()
        (bundle := Bundle(folder)).checked.record()
        return bundle

    def _made(self, manifest: Manifest) -> Memo:
        """Lets the command succeed again after it has finished, as a script that retries expects."""
        vocabulary = repr(vars(self._source.vocabulary) | {"tokenizer": None})
        return Memo(
            "made",
            self._key,
            vocabulary,
            [(each.name, each.target.tuning) for each in self._builds],
            manifest.files,
            manifest.entries,
        )

    def _resume(self) -> dict[str, dict[str, int]]:
        """Returns the checksums of the parts that an earlier run left intact, and restarts the journal with them."""
        records = []
        with contextlib.suppress(FileNotFoundError, ValueError):  # The last line may be cut short.
            for line in self._journal.read_bytes().splitlines():
                records.append(json.loads(line))
        done, weights = {}, self._folder / WEIGHTS_FILE
        if records[:1] == [self._key]:
            # The journal is not synchronized with the weights, so a power cut can leave it ahead of them.
            with contextlib.suppress(OSError), weights.open("rb") as file:
                for part, checksums in records[1:]:
                    if all(self._stored_checksum(file.fileno(), name) == value for name, value in checksums.items()):
                        done[part] = checksums
        else:
            weights.unlink(missing_ok=True)
        for name in (TOKENIZER_FILE, "modules/*.vmfb", "modules/*.mlir"):  # They may be another model's or target's.
            for path in self._folder.glob(name):
                path.unlink()
        self._journal.write_text("".join(f"{json.dumps(record)}\n" for record in [self._key, *done.items()]))
        return done

    def _stored_checksum(self, descriptor: int, name: str) -> int:
        checksum, end = 0, self._archive.offsets[name] + self._archive.sizes[name]
        for at in range(self._archive.offsets[name], end, PIECE_BYTES):
            checksum = zlib.crc32(os.pread(descriptor, min(PIECE_BYTES, end - at), at), checksum)
        return checksum

    def _reserve_weights(self, *, is_resumed: bool) -> None:
        """Takes the disk space, so that a lack of it shows before the checkpoint is read."""
        (path := self._folder / WEIGHTS_FILE).touch()
        with path.open("r+b", buffering=0) as file:
            try:
                self._archive.begin(file.fileno())
            except OSError as error:
                if not is_resumed:
                    file.truncate(0)  # Otherwise what could be had would stay taken.
                raise OSError(
                    error.errno, f"{error.strerror} (the weights need {self._archive.size / 1e9:,.3g} GB)"
                ) from None

    def _write_weights(self, done: dict[str, dict[str, int]], report: Report) -> dict[str, int]:
        archive, path = self._archive, self._folder / WEIGHTS_FILE
        entries = {name: value for checksums in done.values() for name, value in checksums.items()}
        offsets, total = dict(archive.offsets), sum(archive.sizes.values())
        written = sum(archive.sizes[name] for name in entries)
        with path.open("r+b", buffering=0) as file, self._journal.open("a", buffering=1) as journal:
            for part, read in self._source.parts.items():
                if part in done:
                    continue
                checksums: dict[str, int] = {}
                for name, piece in read():
                    data: Array = as_bytes(piece)
                    prepare_huge_pages(file.fileno(), offsets[name], data.size)
                    offsets[name] = write_at(file.fileno(), offsets[name], data)
                    checksums[name] = zlib.crc32(data.data, checksums.get(name, 0))
                    report(written := written + data.size, total)
                entries |= checksums
                journal.write(json.dumps([part, checksums]) + "\n")
            os.fsync(file.fileno())
        report(total, total)
        return {name: entries[name] for name in archive.sizes}

    def _small_files(self, modules: dict[Build, Path], programs: dict[Build, Program]) -> Iterator[tuple[str, bytes]]:
        text = dict(vars(self._source.vocabulary))
        missing = isinstance(tokenizer := text.pop("tokenizer"), str)
        if not missing:
            yield TOKENIZER_FILE, tokenizer.to_json().encode()
        yield TEXT_FILE, json.dumps(text | {"why_no_tokenizer": tokenizer if missing else None}, indent=1).encode()
        yield "requirements.txt", _requirements().encode()
        for build, module in modules.items():
            yield f"modules/{build.name}.mlir", programs[build].mlir.encode()
            yield f"modules/{build.name}.vmfb", module.read_bytes()

    def _write_file(self, name: str, content: bytes) -> str:
        (path := self._folder / name).parent.mkdir(exist_ok=True)
        with path.open("wb", buffering=0) as file:
            write_at(file.fileno(), 0, np.frombuffer(content, np.uint8))
            os.fsync(file.fileno())
        return file_checksum(path)


def _requirements() -> str:
    declared = {
        re.split(r"[^\w.-]", line)[0].replace("_", "-"): line for line in importlib.metadata.requires("ktiree") or []
    }
    declared["iree-base-runtime"] = f"iree-base-runtime=={toolchain.iree_version()}"
    lines = [
        f"# Install these, and then the wheel of ktiree {__version__} with --no-deps.",
        *(declared[name] for name in _RUNNING_NEEDS),
    ]
    return "".join(f"{line}\n" for line in lines)
