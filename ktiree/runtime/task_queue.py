"""Runs tasks in order on one background thread."""

import collections
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ktiree.errors import Error
from ktiree.runtime.process import new_lock


class TaskQueue:
    _failure: BaseException | None

    def __init__(self) -> None:
        self._lock, self._closed = new_lock(), False
        self._begin()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        with self._lock:
            if self._closed:
                raise Error("this runtime is closed")
            if self._owner != os.getpid():  # A forked child does not inherit the thread.
                self._begin()
            self._forget_finished()
            self._unfinished.append(future := self._thread.submit(task))
            return future

    def sync(self, allow_pending: int) -> None:
        """Waits until at most `allow_pending` tasks remain, and raises the first error since the last sync."""
        with self._lock:
            awaited = list(self._unfinished) if self._owner == os.getpid() else []
        for future in awaited[: max(0, len(awaited) - allow_pending)]:
            if not future.cancelled():
                future.exception()
        with self._lock:
            self._forget_finished()
            failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Waits for the submitted tasks, and refuses new ones."""
        with self._lock:
            self._closed = True
        if self._owner == os.getpid():
            self._thread.shutdown()

    def _begin(self) -> None:
        self._owner, self._thread = os.getpid(), ThreadPoolExecutor(1, "ktiree-queue")
        self._unfinished: collections.deque[Future[Any]] = collections.deque()
        self._failure = None

    def _forget_finished(self) -> None:
        while self._unfinished and self._unfinished[0].done():
            if not (future := self._unfinished.popleft()).cancelled():
                self._failure = self._failure or future.exception()
