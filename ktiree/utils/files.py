"""The locations of ktiree's data and cache, and helpers that write files safely."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from ktiree.errors import ArgumentError, CheckpointError, Error

_PACKAGED = Path(__file__).parents[1] / "data"

# A wheel carries its data and built kernels inside the package. A checkout has only the sources.
IS_CHECKOUT = not _PACKAGED.is_dir()
_DATA = Path(__file__).parents[2] if IS_CHECKOUT else _PACKAGED

KERNEL_SOURCES = _DATA / "kernels_mlir"
MODEL_FAMILIES = _DATA / "models"
BUILT_KERNELS = _DATA / "build"
LOCK_FILE = ".lock"


def has_home() -> bool:
    """Tells whether there is a home folder. A container's user may have no `HOME` and be missing from /etc/passwd."""
    return os.path.expanduser("~") != "~"  # noqa: PTH111 (Path.home raises without a home)


def expanded(path: str | os.PathLike[str]) -> Path:
    if Path(path).parts[:1] == ("~",) and not has_home():
        raise ArgumentError(f"this user has no home folder, so {path} names nothing; give the whole path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def cache_folder() -> Path:
    if folder := os.environ.get("KTIREE_CACHE"):
        return expanded(folder)
    if (caches := os.environ.get("XDG_CACHE_HOME")) or has_home():
        return expanded(caches or "~/.cache") / "ktiree"
    return _private_temporary_folder()


def _private_temporary_folder() -> Path:
    """Returns a temporary folder that only this user can write to, because the cache holds machine code."""
    folder = Path(tempfile.gettempdir()) / f"ktiree-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise Error(f"there is no home folder, and {folder} is not this user's alone; set KTIREE_CACHE")
    return folder


def free_bytes(path: Path) -> int:
    """Returns the room on the filesystem of a path that may not exist yet."""
    return shutil.disk_usage(_nearest_existing(path)).free


def are_on_one_filesystem(first: Path, second: Path) -> bool:
    return _nearest_existing(first).stat().st_dev == _nearest_existing(second).stat().st_dev


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def size_text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def content_hash(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode(errors="surrogatepass") if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:20]


def require_replaceable(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path.exists raises without permission)
        raise ArgumentError(f"{path} is not a regular file, and was left as it is; name another file")


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` or its symlink target once it is complete and on disk.

    A replaced file keeps its mode and, if this user may chown it, its owner.
    """
    require_replaceable(path)
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    former = path.stat() if os.path.lexists(path) else None
    try:
        if former:
            partial.touch(mode=0o600)  # A private file must also be private while it is written.
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        if former:
            with contextlib.suppress(PermissionError):
                os.chown(partial, former.st_uid, former.st_gid)
            partial.chmod(stat.S_IMODE(former.st_mode))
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
    """Returns a fingerprint of a file, without reading it. It includes ctime, which no tool can set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds an exclusive lock on a folder. The lock is released if the process dies."""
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
def writing_to_cache(folder: Path) -> Iterator[None]:
    """Creates and locks a folder in the cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            yield
    except OSError as error:
        message = f"cannot write to the cache in {folder}: {error.strerror}; make room, or set KTIREE_CACHE"
        raise Error(message) from None


@contextlib.contextmanager
def building_once(output: Path) -> Iterator[bool]:
    """Yields whether `output` must be built. If another process is building it, this first waits for that."""
    if output.exists():
        yield False
        return
    (lock := output.parent / f".{output.name.partition('-')[0]}.lock").mkdir(parents=True, exist_ok=True)
    with locked(lock):
        yield not output.exists()


class Memo:
    """Records in the cache that a slow check has passed. If the cache is not writable, nothing is recorded."""

    def __init__(self, *fact: object) -> None:
        self._path = cache_folder() / "memos" / content_hash(repr(fact))

    def holds(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (Path.exists raises without permission)

    def record(self) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
