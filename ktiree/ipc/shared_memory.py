"""Arrays that other processes can map by name, and memory that is never swapped out."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import re
import struct
import weakref
from collections.abc import Sequence
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ktiree.errors import ArgumentError, Error
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.closing import Closing

_FOLDER = Path("/dev/shm")
_libc = ctypes.CDLL(None, use_errno=True)


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII)):
        raise ArgumentError(f"a shared name must be up to 64 letters, digits, '_', '.' and '-', not {name!r}")
    return name


class SharedArray(Closing):
    """An `array` in named shared memory, which only this user can open.

    The name is removed when its creator closes it or exits, even if killed. The memory lasts while anyone maps it.

    Args:
        create: True creates the memory, filled with zeros; False attaches to it; None does whichever is needed.
    """

    def __init__(self, name: str, shape: Sequence[int], dtype: DTypeLike, *, create: bool | None = False) -> None:
        path, (shape, kind) = _FOLDER / checked_name(name), _checked_layout(shape, dtype)
        size, created = max(math.prod(shape) * kind.itemsize, 1), None
        try:
            if create:
                created = _create(path, size)
            elif create is None and not path.exists():
                with contextlib.suppress(FileExistsError):  # Another process was quicker.
                    created = _create(path, size)
            self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW) if created is None else created
        except FileExistsError:
            raise ArgumentError(
                f"the shared memory {name!r} exists already; attach to it, or take another name"
            ) from None
        except OSError as error:
            action = "attach to" if create is False else f"make {size / 1e6:,.1f} MB of"
            raise Error(f"cannot {action} shared memory as {path}: {error.strerror}") from None
        owned_path = None if created is None else path
        self._release = weakref.finalize(self, _release, self._descriptor, owned_path, os.getpid())
        if (found := os.fstat(self._descriptor).st_size) != size:
            self.close()
            raise ArgumentError(f"the shared memory {name!r} has {found:,} bytes, and this array needs {size:,}")
        self.array: Array = np.ndarray(shape, kind, mmap.mmap(self._descriptor, size))

    def claim_side(self) -> int:
        """Locks and returns side 0 or 1, whichever is free. The lock lasts until `close` or the process's exit."""
        for side in range(2):
            with contextlib.suppress(BlockingIOError):
                fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _byte_lock(fcntl.F_WRLCK, side, 1))
                return side
        raise Error("this shared cache has two users already")

    def close(self) -> None:
        self._release()


class PageLocked(Closing):
    """Keeps a contiguous `array` in physical memory until it is closed."""

    def __init__(self, array: Any) -> None:
        self.array, view = array, arrays.as_array("array", array)
        if not view.flags.c_contiguous or isinstance(array, list | tuple):
            raise ArgumentError("only a contiguous array can be locked")
        span = ctypes.c_void_p(view.ctypes.data), ctypes.c_size_t(view.nbytes)
        if _libc.mlock(*span):
            reason = os.strerror(ctypes.get_errno())
            raise Error(f"cannot lock {view.nbytes / 1e6:,.1f} MB: {reason}; raise the limit with ulimit -l")
        self._release = weakref.finalize(self, lambda kept: _libc.munlock(*span), view)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike) -> "PageLocked":
        """Returns a locked array of zeros, which shares no memory page with other data."""
        return cls(reserve(*_checked_layout(shape, dtype), huge_pages=False))

    def close(self) -> None:
        self._release()


def _checked_layout(shape: Any, dtype: Any) -> tuple[list[int], np.dtype[Any]]:
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"dtype must be a NumPy type, not {dtype!r}") from None
    sizes = arrays.integers("shape", shape, "N").tolist()
    if kind.hasobject or min(sizes, default=0) < 0 or math.prod(sizes) * kind.itemsize >= 2**62:
        raise ArgumentError(f"there can be no such array of {kind} with the shape {sizes}")
    return sizes, kind


def _create(path: Path, size: int) -> int:
    """Allocates all the memory before naming it. Lazy allocation would raise SIGBUS once /dev/shm ran out."""
    folder = os.open(_FOLDER, os.O_DIRECTORY)
    try:
        descriptor = os.open(_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, size)
            os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)
        except BaseException:
            os.close(descriptor)
            raise
    finally:
        os.close(folder)
    resource_tracker.register(f"/{path.name}", "shared_memory")  # It cleans up after a process that is killed.
    return descriptor


def _release(descriptor: int, path: Path | None, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _byte_lock(fcntl.F_UNLCK, 0, 2))  # The mapping would keep it.
        if path:
            path.unlink(missing_ok=True)
            resource_tracker.unregister(f"/{path.name}", "shared_memory")
    os.close(descriptor)


def _byte_lock(kind: int, start: int, length: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
