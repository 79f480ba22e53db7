"""Wakes an event loop's readers from the engine's thread."""

import asyncio
import collections
import contextlib
import weakref
from collections.abc import Callable


class _Waker:
    """Wakes an event loop once for all the streams of a step. Each wake-up costs a system call and GIL contention."""

    def __init__(self) -> None:
        self._events = collections.deque[asyncio.Event]()
        self._is_scheduled = False

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self._set_events)

    def _set_events(self) -> None:
        self._is_scheduled = False
        while self._events:
            self._events.popleft().set()


_wakers: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker]" = weakref.WeakKeyDictionary()


def event_and_setter(loop: asyncio.AbstractEventLoop) -> tuple[asyncio.Event, Callable[[], None]]:
    """Returns an event of this loop, and a function that sets it from any thread."""
    event, waker = asyncio.Event(), _wakers.setdefault(loop, _Waker())
    return event, lambda: waker.wake(loop, event)
