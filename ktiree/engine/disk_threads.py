"""The threads that read and write a prompt cache's files, so that the engine's thread never does."""

import collections
import os
import threading
import weakref
from collections.abc import Callable

from ktiree.runtime.process import is_exiting, new_lock

_SIGNAL_SECONDS = 0.25
_instances: "weakref.WeakSet[DiskThreads]" = weakref.WeakSet()


class Task:
    """Disk I/O for a background thread. `work` may poll `is_cancelled`, returns its success, and never raises."""

    def __init__(self, work: Callable[["Task"], bool]) -> None:
        self.work: Callable[[Task], bool] | None = work
        self.is_cancelled = self.has_succeeded = False
        self.done = threading.Event()


class DiskThreads:
    """Runs writes in order on one thread, and each read on its own. A thread exits when it runs out of work."""

    def __init__(self) -> None:
        self.on_done: Callable[[], None] = lambda: None  # Called after each task, on that task's thread.
        self._lock = new_lock()
        self._writes = collections.deque[Task]()  # The first is in progress.
        self._reads: set[Task] = set()
        _instances.add(self)

    def write(self, task: Task) -> None:
        with self._lock:
            self._writes.append(task)
            is_first = len(self._writes) == 1
        if is_first:
            _start(self._write_all)

    def read(self, task: Task) -> None:
        def run() -> None:
            self._run(task)
            with self._lock:
                self._reads.discard(task)

        with self._lock:
            self._reads.add(task)
        _start(run)

    def wait(self) -> None:
        """Waits for the tasks submitted so far."""
        with self._lock:
            tasks = [*self._writes, *self._reads]
        for task in tasks:
            while not task.done.wait(_SIGNAL_SECONDS):  # A wait without a timeout can miss Ctrl-C.
                pass

    def _write_all(self) -> None:
        has_more = True
        while has_more:
            self._run(self._writes[0])
            with self._lock:
                self._writes.popleft()
                has_more = bool(self._writes)

    def _run(self, task: Task) -> None:
        try:
            task.has_succeeded = bool(task.work and not task.is_cancelled and task.work(task))
        finally:
            task.work = None  # It refers to the KV cache, which closing the model must free.
            task.done.set()
            self.on_done()

    def _abandon_in_child(self) -> None:
        """Fails the pending tasks in a forked child, which has no I/O threads. The parent still completes them."""
        for task in [*self._writes, *self._reads]:
            task.is_cancelled, task.done = True, threading.Event()
            task.done.set()
        self._writes.clear()
        self._reads.clear()


def wait_for_all() -> None:
    """Waits for the tasks of every model, including models that were dropped without being closed."""
    for threads in list(_instances):
        threads.wait()


def _start(function: Callable[[], None]) -> None:
    """Runs the function on a new thread, or inline late in the interpreter's exit, when nothing would join one."""
    if not is_exiting():
        try:
            return threading.Thread(target=function, name="ktiree-prompt-cache", daemon=True).start()
        except RuntimeError:  # From Python 3.12 on, exit handlers cannot start threads.
            pass
    return function()


def _abandon_all() -> None:
    for threads in _instances:
        threads._abandon_in_child()


os.register_at_fork(after_in_child=_abandon_all)
