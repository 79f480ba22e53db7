"""The base of OpenAI's Responses API and Anthropic's Messages API, which both stream a reply as content blocks."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ktiree.engine.replies import Reply
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.completion import Event, ResponseContext, Writer, new_id
from ktiree.server.refusals import Json
from ktiree.text.tools import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None  # The tool call, as far as it has been parsed.
    is_whole: bool = True  # False for a tool call until all its arguments have arrived.
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksWriter(Writer):
    """Streams a reply as content blocks, and builds a non-streamed response from the same blocks."""

    names_events = True

    def __init__(self, response_context: ResponseContext) -> None:
        super().__init__(response_context)
        (self.job,) = self.jobs
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self._logprobs: list[TokenLogprobs] = []  # Held until the next piece of text.

    @abc.abstractmethod
    def answer(self) -> Json:
        """Returns the response with the blocks so far."""

    @abc.abstractmethod
    def opened(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def added(self, block: Block, piece: str, logprobs: list[TokenLogprobs]) -> Iterable[Event]: ...

    @abc.abstractmethod
    def closed(self, block: Block) -> Iterable[Event]: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        list(self.add(0, replies[0]))
        return self.answer()

    def add(self, index: int, piece: Reply) -> Iterator[Event]:
        self._logprobs += piece.logprobs or ()
        (calls,) = self.calls
        text, has_begun_calls = calls.text_of(piece), bool(self.blocks and self.blocks[-1].call)
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning)
        if text and not has_begun_calls:
            yield from self._write("text", text)
        for delta in calls.deltas(piece):
            if delta.is_first:
                yield from self._open("call", delta.call)
            self.blocks[-1].call, self.blocks[-1].is_whole = delta.call, delta.is_whole
            yield from self._write("call", delta.piece)
        if text and has_begun_calls:
            yield from self._write("text", text)
        self.finish_reason = piece.finish_reason
        if piece.finish_reason and self.blocks:
            yield from self.closed(self.blocks[-1])

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Event]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call))
        yield from self.opened(self.blocks[-1])

    def _write(self, kind: Kind, piece: str) -> Iterator[Event]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        block, logprobs = self.blocks[-1], []
        if kind == "text":
            logprobs, self._logprobs = self._logprobs, []
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield from self.added(block, piece, logprobs)
