"""Wakes an event loop's readers from the engine's thread."""

import asyncio
import collections
import contextlib
import weakref
from collections.abc import Callable


class _Doorbell:
    """Rings a loop once for all the streams of a step. Each ring is a system call, and a fight for the GIL."""

    def __init__(self) -> None:
        self._events = collections.deque[asyncio.Event]()
        self._has_rung = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._has_rung:
            self._has_rung = True
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._has_rung = False
        while self._events:
            self._events.popleft().set()


_doorbells: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Doorbell]" = weakref.WeakKeyDictionary()


def event_and_setter(loop: asyncio.AbstractEventLoop) -> tuple[asyncio.Event, Callable[[], None]]:
    """Any thread may call the setter."""
    event, doorbell = asyncio.Event(), _doorbells.setdefault(loop, _Doorbell())
    return event, lambda: doorbell.ring(loop, event)
