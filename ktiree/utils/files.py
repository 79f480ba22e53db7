"""Where ktiree's data and caches are, and how they are written."""

import contextlib
import fcntl
import hashlib
import os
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
    """A container's user may have neither `HOME` nor an entry in /etc/passwd."""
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
    """The cache holds machine code, so nobody else may have made its folder, or be able to write there."""
    folder = Path(tempfile.gettempdir()) / f"ktiree-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise Error(f"there is no home folder, and {folder} is not this user's alone; set KTIREE_CACHE")
    return folder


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
    """Yields a path to write to, which replaces `path`, or what that links to, once it is complete and on disk.

    A file that is replaced keeps its mode and, if this user may give it away, its owner.
    """
    require_replaceable(path)
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    former = path.stat() if os.path.lexists(path) else None
    try:
        if former:
            partial.touch(mode=0o600)  # What is private must be so while it is written, too.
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
