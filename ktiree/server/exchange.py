"""Handles one request from arrival to end: its limits, its response or stream, and a client's disconnect."""

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from sse_starlette import ServerSentEvent
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ktiree.engine.generation import Generation
from ktiree.engine.replies import Reply
from ktiree.engine.stream import Stream
from ktiree.server.access import TENANT
from ktiree.server.accounting import log_request
from ktiree.server.body import Body
from ktiree.server.completion import Event, ResponseContext, Writer
from ktiree.server.refusals import ApiError, Json, api_error_for, json_response
from ktiree.server.service import Service

MAX_BODY_BYTES = 2**24
MAX_BODY_BYTES_WITH_IMAGES = 2**26
BODY_SECONDS = 60
HEARTBEAT_SECONDS = 10  # Proxies and clients give up on a silent stream, and a prefill may take minutes.
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that closed its connection.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_Result = TypeVar("_Result")
_log = logging.getLogger("uvicorn.error")


class Endpoint:
    """An ASGI application that has `respond` answer the body of each request."""

    def __init__(self, service: Service, respond: Callable[["Exchange", bytes], Awaitable[None]]) -> None:
        self._service, self._respond = service, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._service, Request(scope, receive), send).run(self._respond)


class Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._arrival, self._admitted, self._status = time.monotonic(), 0, _CLIENT_CLOSED_REQUEST
        self._jobs: Sequence[Generation] = ()
        self._body_bytes, self._is_over = 0, False
        self._tools_left_out: Sequence[str] = ()
        self._writing, self._last_write = asyncio.Lock(), self._arrival

    async def run(self, respond: Callable[["Exchange", bytes], Awaitable[None]]) -> None:
        metrics, path = self._service.metrics, self._request.scope["path"]
        try:
            self._admit(1)
            data = await self._read_body()
            self._body_bytes = len(data)
            await _first_of(respond(self, data), self._wait_for_disconnect())
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._refusal(error).response(path)(self._request.scope, self._request.receive, self._send)
        finally:
            self._is_over = True
            self._service.parts.engine.cancel(self._jobs)
            self._service.release(self._admitted)
            metrics.count_tokens(self._jobs)
            metrics.requests.labels(path, self._status).inc()
            metrics.duration.observe(seconds := time.monotonic() - self._arrival)
            log_request(path, self._status, seconds, self._jobs, self._tools_left_out)

    async def answer(self, data: bytes, compute: Callable[[Service, bytes], Json]) -> None:
        """Responds with the result of `compute`, for an endpoint that does not run the model."""
        await self._send_whole(lambda: compute(self._service, data))

    async def generate(self, data: bytes, kind: type[Body]) -> None:
        service = self._service
        body, completion = await self._in_thread(lambda: service.translate(kind, data, self._request.scope[TENANT]))
        self._tools_left_out = completion.tools.left_out
        self._admit(len(completion.prompts) * completion.copies - 1)
        wanted = itertools.takewhile(lambda _: not self._is_over, service.jobs(completion, body))
        self._jobs = jobs = await self._in_thread(lambda: list(wanted))
        writer = body.writer(ResponseContext(service.name, service.parts.text, completion.tools, jobs))
        streams = [Stream(service.parts.engine, job, details=True) for job in jobs]
        if body.stream:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await _first_of(self._stream(writer, streams), self._keep_alive(writer))
            return
        async with contextlib.aclosing(_merged(streams)) as pieces:
            replies = {index: reply async for index, reply in pieces}
        await self._send_whole(lambda: writer.whole([replies[index] for index in range(len(jobs))]))

    def _in_thread(self, work: Callable[[], _Result]) -> Awaitable[_Result]:
        return self._service.in_thread(self._body_bytes, work)

    def _admit(self, count: int) -> None:
        self._service.admit(count)
        self._admitted += count

    async def _read_body(self) -> bytes:
        limit = MAX_BODY_BYTES_WITH_IMAGES if self._service.parts.chats.tower else MAX_BODY_BYTES
        too_large = ApiError(413, f"the body is larger than the limit of {limit >> 20} MiB")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in self._request.stream():
                    data += chunk
                    if len(data) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        return bytes(data)

    async def _wait_for_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _send_whole(self, compute: Callable[[], Json]) -> None:
        response = await self._in_thread(lambda: json_response(compute()))
        self._status = 200
        await response(self._request.scope, self._request.receive, self._send)

    async def _stream(self, writer: Writer, streams: list[Stream]) -> None:
        await self._write(writer, writer.begin())
        begun = set[int]()
        try:
            async with contextlib.aclosing(_merged(streams)) as pieces:
                async for index, piece in pieces:
                    if not begun:
                        self._service.metrics.first_piece.observe(time.monotonic() - self._arrival)
                    # A choice's first piece may echo its prompt, and its last may repeat its whole reply.
                    is_large = index not in begun or piece.finish_reason is not None
                    begun.add(index)
                    await self._write(writer, writer.add(index, piece), is_large=is_large)
            self._status = 200
            await self._write(writer, writer.end(), is_large=True, is_last=True)
        except Exception as error:
            await self._write(writer, [writer.failure(self._refusal(error))], is_last=True)

    async def _keep_alive(self, writer: Writer) -> None:
        while True:
            await asyncio.sleep(self._last_write + HEARTBEAT_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + HEARTBEAT_SECONDS:
                await self._write(writer, writer.keep_alive())

    async def _write(
        self, writer: Writer, events: Iterable[Event], *, is_large: bool = False, is_last: bool = False
    ) -> None:
        """Sends events. They are generated only under the lock, since a writer may give them sequence numbers."""
        async with self._writing:
            encode = functools.partial(_encoded, writer, events)
            data = await self._in_thread(encode) if is_large else encode()
            if (data or is_last) and self._last_write < math.inf:
                await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
                self._last_write = math.inf if is_last else time.monotonic()

    def _refusal(self, error: Exception) -> ApiError:
        refusal = api_error_for(error, has_started=bool(self._jobs))
        self._status = refusal.status
        if refusal.status == 500:
            _log.error("a request has failed", exc_info=error)
        return refusal


async def _first_of(*work: Awaitable[None]) -> None:
    """Waits for the first task to end, cancels the others, and raises the first task's exception, if any."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _merged(streams: list[Stream]) -> AsyncGenerator[tuple[int, Reply], None]:
    """Yields the pieces of all streams as they arrive, each with the index of its stream."""
    if len(streams) == 1:
        async for piece in streams[0]:
            yield 0, piece
        return
    waiting = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index, piece = waiting.pop(task), task.result()
                if not piece.finish_reason:
                    waiting[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, piece
    finally:
        for task in waiting:
            task.cancel()


def _encoded(writer: Writer, events: Iterable[Event]) -> bytes:
    return b"".join(
        ServerSentEvent(
            event if isinstance(event, str) else _to_json(event),
            event=event["type"] if isinstance(event, dict) and writer.names_events else None,
            sep="\n",
        ).encode()
        for event in events
    )


_to_json = json.JSONEncoder(separators=(",", ":")).encode
