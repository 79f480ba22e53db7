"""Keeps native threads in order: within the affinity mask, across `fork` and at exit."""

import _thread
import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias, TypeVar

_NO_PRIORITY = os.sched_param(0)


_Result = TypeVar("_Result")
Lock: TypeAlias = _thread.RLock

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_device_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_turn_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_exiting_thread: int | None = None


def new_lock(*, guards_device: bool = False) -> Lock:
    """A re-entrant lock that a forked child finds unlocked, whoever held it in the parent.

    Use it only in `with`. It is written in C, so Ctrl-C cannot strike between taking it and entering the block.
    """
    lock = threading.RLock()
    _locks.add(lock)
    if guards_device:
        _device_locks.add(lock)
    return lock


_next_turn = new_lock()  # Whoever holds it keeps all turns from starting.
_stack_size_lock = new_lock()  # The size of new threads' stacks belongs to the whole process.


class Turns:
    """The work of a background thread, in pieces. The process forks and exits only between them."""

    def __init__(self) -> None:
        self._lock = new_lock()
        with _next_turn:
            _turn_locks.add(self._lock)

    def take(self, work: Callable[[], _Result]) -> _Result:
        with _next_turn:
            self._lock.acquire()
        try:
            return work()
        finally:
            self._lock.release()


def is_exiting() -> bool:
    """Whether this thread runs the exit handlers, and background threads have stopped for good."""
    return _exiting_thread == threading.get_ident()


def on_large_stack(function: Callable[[], _Result], size: int) -> _Result:
    """For native code that recurses deeply. Only the pages that it reaches take memory."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            former = threading.stack_size(size)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(former)
        return future.result()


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
    changed = False
    try:
        try:
            changed = os.sched_getscheduler(0) == os.SCHED_OTHER
            if changed:
                os.sched_setscheduler(0, os.SCHED_BATCH, _NO_PRIORITY)
        except OSError:  # A sandbox may forbid it.
            changed = False
        function(*arguments)
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, _NO_PRIORITY)


def _wait_for_turns() -> None:
    for lock in list(_turn_locks):
        with lock:
            pass


def _renew_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


@atexit.register
def _stop_daemon_threads() -> None:
    # A daemon thread that returns from IREE into a finalizing interpreter aborts the process. Taking
    # these locks for good lets turns and calls in progress finish, and parks later ones in Python.
    global _exiting_thread
    _next_turn.acquire()
    _wait_for_turns()
    _exiting_thread = threading.get_ident()
    for lock in list(_device_locks):
        lock.acquire()


# Those for `before` run from last to first.
os.register_at_fork(before=_wait_for_turns)
os.register_at_fork(before=_next_turn.acquire, after_in_parent=_next_turn.release, after_in_child=_renew_locks)
