"""Runs a list of requests together, and frees each result once the caller has read it."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine, Handle
from ktiree.errors import Error
from ktiree.runtime.closing import Closing

Outcome = Generation | Error
MAX_CONCURRENT = 256  # Requests of one batch, so that a large batch leaves room in each step for other callers.


class Batch(Closing):
    """Keeps each request until the caller has consumed its outcome. Closing the batch cancels the rest."""

    def __init__(self, engine: Engine, requests: Sequence[Outcome], *, return_errors: bool) -> None:
        """Takes a job for each valid request, and an error for each rejected one."""
        self._engine, self._return_errors = engine, return_errors
        self._left = dict(enumerate(requests))
        self._handles = {index: Handle(engine, job) for index, job in self._left.items() if isinstance(job, Generation)}
        self._unstarted = collections.deque(self._handles.values())

    def in_order(self) -> Iterator[tuple[int, Outcome]]:
        """Starts the requests, and yields each with its index as soon as it and those before it have ended."""
        for handle in self._unstarted:
            handle.job.on_event = self._start_another  # A job that does not stream has one event, at its end.
        self._engine.resume([self._unstarted.popleft() for _ in range(min(len(self._unstarted), MAX_CONCURRENT))])
        for index in list(self._left):
            try:
                if index in self._handles:
                    self._handles[index].wait()
            except Error as error:
                if not self._return_errors:
                    raise
                self._left[index] = error
            yield index, self._left[index]
            del self._left[index]
            self._handles.pop(index, None)

    def finished(self) -> Iterator[tuple[int, Outcome]]:
        """Yields the outcomes that are complete but unconsumed, for use after Ctrl-C."""
        for index, each in self._left.items():
            if isinstance(each, Error) or (each.is_done and each.has_ended):
                yield index, each

    def close(self) -> None:
        self._unstarted.clear()
        self._engine.cancel([handle.job for handle in self._handles.values()])

    def _start_another(self) -> None:
        with contextlib.suppress(IndexError):
            self._unstarted.popleft().resume()
