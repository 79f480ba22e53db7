"""What keeps native threads safe across `fork` and at exit."""

import atexit
import ctypes
import os
import threading
import weakref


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
