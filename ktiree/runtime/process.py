"""Manages native threads: their CPU affinity, and their safety across `fork` and at exit."""

import _thread
import atexit
import contextlib
import ctypes
import os
import re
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
    """Returns a re-entrant lock that is unlocked in a forked child, whichever thread held it in the parent.

    Use it only in a `with` statement. The lock is written in C, so Ctrl-C cannot arrive between acquiring it and
    entering the block.
    """
    lock = threading.RLock()
    _locks.add(lock)
    if guards_device:
        _device_locks.add(lock)
    return lock


def is_held_here(lock: Lock) -> bool:
    """Tells whether the calling thread holds a lock."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


_next_turn = new_lock()  # While this is held, no background thread can start a turn.
_stack_size_lock = new_lock()  # The size of new threads' stacks belongs to the whole process.


class Turns:
    """Runs a background thread's work in turns, so that the process forks and exits only between two turns."""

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
    """Tells whether this thread is running the exit handlers, after background threads have been stopped."""
    return _exiting_thread == threading.get_ident()


def run_on_large_stack(function: Callable[[], _Result], size: int) -> _Result:
    """Runs deeply recursive native code on a stack of `size` bytes, of which only touched pages take memory."""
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
def pinning_new_workers(masks: Sequence[Collection[int]]) -> Iterator[None]:
    """Sets the CPU affinity of each IREE worker that starts within the `with` block to the mask at its index.

    IREE can pin workers itself, but only to cores of its own choice, and with a separate thread pool for each node.
    """
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    deadline = time.monotonic() + 1
    for task in set(tasks.glob("*")) - before:
        with contextlib.suppress(OSError):  # Another library's thread may have come and gone.
            # A starting worker resets its affinity to all CPUs. Once it sleeps, it has done so.
            while "(sleeping)" not in (status := (task / "status").read_text()) and time.monotonic() < deadline:
                time.sleep(0.0002)
            if index := re.match(r"Name:\s+iree-worker-(\d+)", status):
                os.sched_setaffinity(int(task.name), masks[int(index[1]) % len(masks)])


def call_without_preempting(function: Callable[..., None], *arguments: object) -> None:
    """Calls `function` under SCHED_BATCH, so that this thread does not preempt the worker that wakes it.

    A woken caller spins until that worker has moved on, which takes a whole time slice if it took the worker's core.
    """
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
    # A daemon thread that returns from IREE into a finalizing interpreter aborts the process. Holding these
    # locks forever lets running turns and calls finish, and blocks later ones in Python.
    global _exiting_thread
    _next_turn.acquire()
    _wait_for_turns()
    _exiting_thread = threading.get_ident()
    for lock in list(_device_locks):
        lock.acquire()


# The `before` handlers run in reverse order of registration.
os.register_at_fork(before=_wait_for_turns)
os.register_at_fork(before=_next_turn.acquire, after_in_parent=_next_turn.release, after_in_child=_renew_locks)
