"""A streamed reply, for `for` and for `async for`."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

from ktiree.engine.generation import Generation, Statistics
from ktiree.engine.loop import Engine, Handle
from ktiree.engine.replies import ReplyReader
from ktiree.runtime.closing import Closing

if TYPE_CHECKING:
    import asyncio


class Stream(Iterator[Any], AsyncIterator[Any], Closing):
    """Yields a reply in pieces of whole characters. Generation starts at the first read, and pauses while unread."""

    def __init__(self, engine: Engine, job: Generation, *, details: bool) -> None:
        self._handle, self._statistics, self._is_closed = Handle(engine, job), job.statistics, False
        self._reader = ReplyReader(job) if details else None
        self._waiting: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def __next__(self) -> Any:
        piece = None if self._is_closed else self._take(self._handle.next_piece)
        if piece is None:
            raise StopIteration
        return piece

    async def __anext__(self) -> Any:
        """Awaits the next piece without a thread. Cancelling the wait loses nothing, and reading can continue."""
        if not self._is_closed:
            has_event = self._event_of_this_loop()
            self._handle.resume()
            while self._handle.job.events.empty():
                await has_event.wait()
                has_event.clear()
            if (piece := self._take(self._handle.receive)) is not None:
                return piece
        raise StopAsyncIteration

    def close(self) -> None:
        """Stops generating, as dropping the stream also does."""
        self._is_closed = True
        self._handle.cancel()

    def _take(self, receive: Callable[[], str | None]) -> Any:
        """Returns the next piece, or None at the end."""
        try:
            piece = receive()
            if not self._reader:
                return piece
            if piece is not None:
                return self._reader.next_piece()
            was_closed, self._is_closed = self._is_closed, True
            return None if was_closed else self._reader.rest()
        except BaseException:
            self.close()  # Ctrl-C may have lost a piece, so the stream cannot continue.
            raise

    def _event_of_this_loop(self) -> "asyncio.Event":
        import asyncio  # Imported late, since it noticeably slows a command's start.

        from ktiree.engine.waking import event_and_setter

        loop = asyncio.get_running_loop()
        if self._waiting is None or self._waiting[0] is not loop:
            event, self._handle.job.on_event = event_and_setter(loop)
            self._waiting = loop, event
        return self._waiting[1]


def statistics_of(stream: Stream) -> Statistics:
    return stream._statistics
