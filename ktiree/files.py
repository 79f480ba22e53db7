"""Where ktiree's data and caches are, and how they are written."""

import contextlib
import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from ktiree.errors import CheckpointError, Error

_PACKAGED = Path(__file__).parent / "data"

# A wheel carries its data and built kernels inside the package. A checkout has only the sources.
IS_CHECKOUT = not _PACKAGED.is_dir()
_DATA = Path(__file__).parent.parent if IS_CHECKOUT else _PACKAGED

KERNEL_SOURCES = _DATA / "kernels_mlir"
MODEL_FAMILIES = _DATA / "models"
BUILT_KERNELS = _DATA / "build"
LOCK_FILE = ".lock"


def cache_folder() -> Path:
    if folder := os.environ.get("KTIREE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ktiree"  # noqa: PTH111 (Path.home raises without a home)


def content_hash(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:20]


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does, and needs no reading. Unlike mtime, no tool can set ctime back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for, and holds, a lock that a process gives up when it dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:  # NFS locks only files that are open for writing.
            writable = os.open(folder / LOCK_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            os.close(descriptor)
            fcntl.flock(descriptor := writable, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not release it in a forked child's copy.
        os.close(descriptor)


@contextlib.contextmanager
def writing_to_cache(slot: Path) -> Iterator[None]:
    """Makes and locks a folder of the cache."""
    try:
        slot.mkdir(parents=True, exist_ok=True)
        with locked(slot):
            yield
    except OSError as error:
        raise Error(f"cannot write to the cache in {slot}: {error.strerror}; make room, or set KTIREE_CACHE") from None


class Memo:
    """A fact that is slow to establish. Where the cache cannot be written, it is simply not remembered."""

    def __init__(self, *fact: object) -> None:
        self._path = cache_folder() / "memos" / content_hash(repr(fact))

    def holds(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (Path.exists raises without permission)

    def record(self) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
