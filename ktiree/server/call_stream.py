"""Streams the arguments of tool calls as they are written.

Whether a text is a call is certain only at the reply's end. So the last call's closing brace is held back until then.
If the call turns out to be cut off or malformed, the client has arguments that are not JSON, and cannot run it.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ktiree.engine.replies import Reply
from ktiree.text.reply_parser import ReplyParser
from ktiree.text.tools import ToolCall

_REREADING = 256  # The held text is read again once it has grown by this fraction, which keeps the total work linear.


class CallDelta(NamedTuple):
    """Attributes:
    number: Of the call within the reply. Calls come one after the other.
    call: As much as is known of it.
    piece: What its arguments' JSON has grown by.
    """

    number: int
    call: ToolCall
    piece: str
    is_first: bool
    is_whole: bool


class CallStream:
    """For one reply."""

    def __init__(self, parser: ReplyParser | None) -> None:
        self._parser, self._read_length = parser, 0
        self._sent: list[tuple[str, str]] = []  # Each call's name, and its JSON so far.
        self._first = 0  # The number that the parser's first call has.

    def deltas(self, piece: Reply) -> Iterator[CallDelta]:
        if piece.finish_reason:
            wanted = [(call, _whole_json(call.arguments)) for call in piece.tool_calls]
            if not self._agrees_with(wanted):  # What was sent stays unfinished, and these follow it.
                self._first = len(self._sent)
            yield from self._send(wanted, are_whole=True)
        elif self._parser and (length := len(self._parser.held)) > self._read_length + self._read_length // _REREADING:
            self._read_length = length
            calls = self._parser.unfinished_calls()
            wanted = [(call, _whole_json(call.arguments)) for call in calls[:-1]]
            wanted += [(call, _open_json(call.arguments)) for call in calls[-1:]]
            if self._agrees_with(wanted):
                yield from self._send(wanted, are_whole=False)

    def text_of(self, piece: Reply) -> str:
        """Returns a piece's text, without that of a call which was cut off after some of it had been streamed."""
        return "" if piece.finish_reason == "length" and len(self._sent) > len(piece.tool_calls) else piece.text

    def _agrees_with(self, wanted: list[tuple[ToolCall, str]]) -> bool:
        pairs = zip(self._sent, wanted, strict=False)
        return all(name == call.name and text.startswith(sent) for (name, sent), (call, text) in pairs)

    def _send(self, wanted: list[tuple[ToolCall, str]], *, are_whole: bool) -> Iterator[CallDelta]:
        for number, (call, text) in enumerate(wanted, self._first):
            if is_first := number == len(self._sent):
                self._sent.append((call.name, ""))
            if piece := text[len(self._sent[number][1]) :]:
                self._sent[number] = call.name, text
                yield CallDelta(number, call, piece, is_first, are_whole or number < len(wanted) - 1)


def _whole_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _open_json(value: Any) -> str:
    """Returns what a value's JSON is sure to begin with, even if its last part grows."""
    if isinstance(value, str):
        return _whole_json(value)[:-1]
    if not isinstance(value, dict | list):
        return ""
    if not value:
        return _whole_json(value)[0]
    if isinstance(value, list):
        return _whole_json([*value[:-1], None]).removesuffix("null]") + _open_json(value[-1])
    last = next(reversed(value))
    return _whole_json({**value, last: None}).removesuffix("null}") + _open_json(value[last])
