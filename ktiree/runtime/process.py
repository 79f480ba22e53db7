"""Keeps native threads in order: within the affinity mask, across `fork` and at exit."""

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path


class Lock:
    """A re-entrant lock that a forked child finds unlocked, whoever held it in the parent."""

    def __init__(self, *, held_at_exit: bool = False) -> None:
        self._lock = threading.RLock()
        self._held_at_exit = held_at_exit
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def never_destroy(*objects: object) -> None:
    for item in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


@contextlib.contextmanager
def new_workers_confined() -> Iterator[None]:
    """Keeps the workers that start meanwhile in the caller's affinity mask. Unpinned, IREE's ask for every CPU."""
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    deadline = time.monotonic() + 1
    for task in set(tasks.glob("*")) - before:
        with contextlib.suppress(OSError):  # Another library's thread may have come and gone.
            # A worker asks as it starts, so its first sleep tells that it has done so.
            while "(sleeping)" not in (status := (task / "status").read_text()) and time.monotonic() < deadline:
                time.sleep(0.0002)
            if "iree-worker" in status:
                os.sched_setaffinity(int(task.name), os.sched_getaffinity(0))


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


@atexit.register
def _stop_daemon_threads() -> None:
    # A daemon thread that returns from IREE into a finalizing interpreter aborts the process. Taking
    # the devices' locks for good lets calls in progress finish, and parks later ones in Python.
    for lock in list(_locks):
        if lock._held_at_exit:
            lock._lock.acquire()


os.register_at_fork(after_in_child=_renew_locks)
