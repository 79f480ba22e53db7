"""The container of all saved KV data: a versioned header, and arrays with a checksum. See docs/kv-cache.md."""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.runtime.buffers import Array
from ktiree.utils.files import expanded, require_replaceable, written_atomically

_PREFIX = struct.Struct("<8sIII")  # The magic, the version, and the header's length and CRC-32.
_MAX_HEADER_BYTES = 2**28
_SKIPPED_BYTES = 2**22


class Format(NamedTuple):
    """A file's magic bytes and latest version. A reader accepts earlier versions too."""

    magic: bytes
    version: int


_SAVED_SEQUENCE = Format(b"KTIREEKV", 6)


def write(path: object, header: dict[str, Any], arrays: Iterable[Array]) -> None:
    file_path = _checked_path(path)
    try:
        require_replaceable(file_path)  # Before opening it, which for a pipe would wait.
        with contextlib.suppress(FileNotFoundError), file_path.open("rb") as existing:
            if existing.read(len(_SAVED_SEQUENCE.magic)) not in (_SAVED_SEQUENCE.magic, b""):
                raise ArgumentError(f"{file_path} is not a saved sequence, and was left as it is; name another file")
        with written_atomically(file_path) as partial, partial.open("wb") as file:
            write_to(file, _SAVED_SEQUENCE, header, arrays)
    except OSError as error:
        raise Error(f"cannot write {file_path}: {error.strerror}") from None


def write_to(file: BinaryIO, format: Format, header: dict[str, Any], arrays: Iterable[Array]) -> None:
    text, checksum = json.dumps(header).encode(), 0
    file.write(_PREFIX.pack(*format, len(text), zlib.crc32(text)) + text)
    for array in arrays:
        file.write(array.data)
        checksum = zlib.crc32(array.data, checksum)
    file.write(checksum.to_bytes(4, "little"))


def framing_bytes(header: dict[str, Any]) -> int:
    """Returns what a file with this header takes besides its arrays."""
    return _PREFIX.size + len(json.dumps(header).encode()) + 4


class Reader:
    def __init__(self, path: Path, file: BinaryIO, format: Format = _SAVED_SEQUENCE) -> None:
        self.path, self._file, self._checksum, self._read_ahead = path, file, 0, b""
        magic, self.version, size, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size, b"\0"))
        if magic != format.magic:
            raise CheckpointError(f"{path} is not a saved sequence")
        if self.version > (latest := format.version):
            raise CheckpointError(f"{path} has format version {self.version}, and this ktiree reads up to {latest}")
        if self.version < 1 or size > _MAX_HEADER_BYTES or zlib.crc32(text := file.read(size)) != checksum:
            raise self.damaged()
        with self.parsing():
            self.header: dict[str, Any] = json.loads(text)

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports errors from a malformed header within `with` as a damaged file."""
        try:
            yield
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise self.damaged() from None

    def require_model(self, is_model: Callable[[object], bool]) -> None:
        if not is_model(self.header["model"]):
            raise self.of_another_model()

    def require_counts(self, numbers: Iterable[object]) -> None:
        if not all(type(each) is int and each >= 0 for each in numbers):
            raise self.damaged()

    def read_into(self, array: Array) -> None:
        self._file.readinto(data := array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        self._checksum = zlib.crc32(data, self._checksum)

    def skip_arrays(self) -> None:
        """Reads all arrays that remain, only for the checksum."""
        while data := self._file.read(_SKIPPED_BYTES):
            data = self._read_ahead + data
            self._checksum, self._read_ahead = zlib.crc32(data[:-4], self._checksum), data[-4:]

    def finish(self) -> None:
        if self._read_ahead + self._file.read(5) != self._checksum.to_bytes(4, "little"):
            raise self.damaged()

    def of_another_model(self) -> CheckpointError:
        return CheckpointError(f"{self.path} is from another model, or from other weights of it")

    def damaged(self) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged: it fails its checksum")


@contextlib.contextmanager
def reading(path: object) -> Iterator[Reader]:
    """Opens a saved sequence, and verifies its checksum when the `with` block ends."""
    with _opened(path) as reader:
        yield reader
        reader.finish()


def is_regular(path: object) -> bool:
    """Tells whether the path is a regular file. A pipe or a device cannot be read twice."""
    with contextlib.suppress(OSError):
        return _checked_path(path).is_file()
    return False


def saved_model(path: object) -> object:
    """Reads only the name of the model that a file was saved with."""
    with _opened(path) as reader, reader.parsing():
        return reader.header["model"]


@contextlib.contextmanager
def _opened(path: object) -> Iterator[Reader]:
    file_path = _checked_path(path)
    try:
        with file_path.open("rb") as file:
            yield Reader(file_path, file)
    except OSError as error:
        raise CheckpointError(f"cannot read {file_path}: {error.strerror}") from None


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in str(path):
        raise ArgumentError(f"the path must name a file, not {path!r}")
    return expanded(path)
