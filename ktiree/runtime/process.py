"""Keeps native threads in order: within the affinity mask, across `fork` and at exit."""

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

_NO_PRIORITY = os.sched_param(0)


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
def new_workers_confined(masks: Sequence[Collection[int]]) -> Iterator[None]:
    """Gives each worker that starts meanwhile its affinity mask.

    IREE could pin them itself, but only to cores of its own choice, and with a pool for each node.
    """
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    deadline = time.monotonic() + 1
    unused = list(masks)
    for task in sorted(set(tasks.glob("*")) - before):
        with contextlib.suppress(OSError):  # Another library's thread may have come and gone.
            # A worker asks for every CPU as it starts, so its first sleep tells that it has done so.
            while "(sleeping)" not in (status := (task / "status").read_text()) and time.monotonic() < deadline:
                time.sleep(0.0002)
            if "iree-worker" in status and unused:
                os.sched_setaffinity(int(task.name), unused.pop(0))


def call_without_preempting(function: Callable[..., None], *arguments: object) -> None:
    """A caller that IREE wakes spins until the worker that woke it has moved on. If it has just taken that
    worker's core, it does so for a whole time slice. A batch thread waits for the core instead."""
    try:
        changed = os.sched_getscheduler(0) == os.SCHED_OTHER
        if changed:
            os.sched_setscheduler(0, os.SCHED_BATCH, _NO_PRIORITY)
    except OSError:  # A sandbox may forbid it.
        changed = False
    try:
        function(*arguments)
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, _NO_PRIORITY)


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
