"""Runs the vision tower for the requests that wait for it, a little at a time, between the model's steps."""

import time
from collections.abc import Generator, Iterable
from typing import TypeVar

from ktiree.engine.recent import RecentItems
from ktiree.engine.request import Request
from ktiree.engine.tower_runner import TowerRunner
from ktiree.runtime.buffers import Array

_Request = TypeVar("_Request", bound=Request)
_KEPT_ROW_BYTES = 2**28  # For an image whose keys and values are not cached, as when the text before it has changed.


class ImageEncoder:
    """Belongs to the engine's thread. It encodes one image at a time, for the oldest request first."""

    def __init__(self, tower: TowerRunner) -> None:
        self.tower = tower
        self._recent = RecentItems[Array](_KEPT_ROW_BYTES)
        self._work: tuple[str, Generator[None, None, Array]] | None = None

    def waiting(self, requests: Iterable[_Request]) -> list[_Request]:
        """Returns the requests that need an image encoded, and drops the rows that the others have read."""
        found = []
        for request in requests:
            if request.images:
                request.images.forget_before(request.cached)
                if not request.is_paused and request.images.next_to_encode(request.cached):
                    found.append(request)
        if not found:
            self._work = None
        return found

    def advance(self, request: Request, seconds: float) -> None:
        """Works on a waiting request's next image for about so long, but for at least one call of the module."""
        placed = request.images and request.images.next_to_encode(request.cached)
        assert request.images and placed
        key = f"{request.scope}/{placed.image.key}"  # The time that it takes must not tell of another scope's images.
        if (rows := self._recent.get(key)) is None:
            calls = self._work[1] if self._work and self._work[0] == key else self.tower.encode(placed.image.tiles)
            self._work, deadline = None, time.perf_counter() + seconds
            try:
                next(calls)
                while time.perf_counter() < deadline:
                    next(calls)
                self._work = key, calls
                return
            except StopIteration as end:
                self._recent.put(key, rows := end.value, end.value.nbytes)
        request.images.rows[placed] = rows
