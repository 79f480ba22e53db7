"""Closes idle and stalled connections, and refuses new ones when file descriptors run short."""

import asyncio
import logging
import math
import resource
import socket
import time
from typing import Any, NamedTuple

import uvicorn

IDLE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed just as it is used again.
UNREAD_SECONDS = 300  # A client that reads nothing of its answer for so long loses its connection.
SHORT_TIMEOUT_SECONDS = 10  # Replaces both timeouts during shutdown, or while file descriptors are short.
CHECK_SECONDS = 1.0
_SPARE_DESCRIPTORS = 16  # For the helper processes, and for files.
_CROWDED_SECONDS = 60  # How long a refusal counts as recent, and how often one is logged.

_log = logging.getLogger("uvicorn.error")


class Listener(socket.socket):
    """Refuses connections before the file descriptors run out, which asyncio would log thousands of times."""

    last_refusal = last_warning = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if not 0 <= limit - _SPARE_DESCRIPTORS <= connection.fileno():  # Linux hands out the lowest free number.
            return connection, address
        connection.close()
        self.last_refusal = time.monotonic()
        if self.last_refusal - self.last_warning > _CROWDED_SECONDS:
            self.last_warning = self.last_refusal
            _log.warning(f"connections are being refused, as only {limit} files may be open; raise ulimit -n")
        raise ConnectionAbortedError


class _Activity(NamedTuple):
    request: object  # The connection's latest request, or None.
    unsent_bytes: int
    since: float  # When the client last sent a request, read some data, or was waiting for the server.


class HttpServer(uvicorn.Server):
    """A uvicorn server that also drops clients which send no request or do not read their response."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watching = asyncio.create_task(self._watch([each for each in sockets or () if isinstance(each, Listener)]))
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    async def _watch(self, listeners: list[Listener]) -> None:
        activities: dict[Any, _Activity] = {}
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            now = time.monotonic()
            is_crowded = any(now - each.last_refusal < _CROWDED_SECONDS for each in listeners)
            activities = {each: _activity(each, activities.get(each), now) for each in self.server_state.connections}
            for connection, (_, unsent_bytes, since) in activities.items():
                patience = UNREAD_SECONDS if unsent_bytes else IDLE_SECONDS
                if now - since > (SHORT_TIMEOUT_SECONDS if self.should_exit or is_crowded else patience):
                    connection.transport.abort()


def _activity(connection: Any, before: _Activity | None, now: float) -> _Activity:
    request, unsent_bytes = connection.cycle, connection.transport.get_write_buffer_size()
    is_waiting = request is not None and not request.response_complete and not unsent_bytes
    if before is None or is_waiting or request is not before.request or unsent_bytes < before.unsent_bytes:
        return _Activity(request, unsent_bytes, now)
    return _Activity(request, unsent_bytes, before.since)
