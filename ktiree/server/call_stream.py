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

_REPARSE_DIVISOR = 256  # The held text is parsed again once it has grown by 1/256, which keeps the total work linear.


class CallDelta(NamedTuple):
    """An increment of a streamed tool call."""

    number: int  # The call's index in the reply. Calls are streamed one after the other.
    call: ToolCall  # As far as it has been parsed.
    piece: str  # The new part of the arguments' JSON.
    is_first: bool
    is_whole: bool


class CallStream:
    def __init__(self, parser: ReplyParser | None) -> None:
        self._parser, self._read_length = parser, 0
        self._sent: list[tuple[str, str]] = []  # Each call's name, and its JSON so far.
        self._first = 0  # The index, among the calls sent, of the parser's first call.

    def deltas(self, piece: Reply) -> Iterator[CallDelta]:
        if piece.finish_reason:
            wanted = [(call, _whole_json(call.arguments)) for call in piece.tool_calls]
            if not self._agrees_with(wanted):  # The calls already sent stay unfinished, and the final ones follow.
                self._first = len(self._sent)
            yield from self._send(wanted, are_whole=True)
        elif (
            self._parser
            and (length := len(self._parser.held)) > self._read_length + self._read_length // _REPARSE_DIVISOR
        ):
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
    """Returns the prefix of a value's JSON that stays the same even if the value's last part grows."""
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
