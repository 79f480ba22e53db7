"""Splits a reply into reasoning, text and tool calls as it is generated."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ktiree.text.call_reader import CONTENT_TYPE, CallReader, openers
from ktiree.text.reply_formats import ReplyFormat
from ktiree.text.tokenizer import any_marker
from ktiree.text.tools import Tool, ToolCall

_MAX_HEADER_LENGTH = 80


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """An incremental parser that returns text once nothing can change it, so the result never depends on chunking.

    From the possible start of a tool call, everything is held back until the reply ends. A call that is then
    incomplete counts as text. Whitespace around reasoning, and before calls that end a reply, is dropped.
    """

    def __init__(
        self, reply_format: ReplyFormat, tools: Mapping[str, Tool], *, is_reasoning: bool, is_parallel: bool = True
    ) -> None:
        """Starts a reply, within reasoning if the prompt opened it. Without tools, tool calls are parsed as text."""
        self._max_calls = None if is_parallel else 1
        self._format, self._tools, self.is_reasoning = reply_format, tools, is_reasoning
        self._openers = tuple(openers(reply_format.calls)) if tools else ()
        self._unread, self._space = "", ""  # `_space` is whitespace that is returned only if more text follows.
        self._has_text = self._has_reasoning = self._has_calls = False
        self._has_marker = is_reasoning
        self._is_holding = self._is_cut_short = False
        self._parsed = Parsed()

    @property
    def held(self) -> str:
        """Returns the text held back since the possible start of a tool call, unless that is within reasoning."""
        return self._unread if self._is_holding and not self.is_reasoning else ""

    def unfinished_calls(self) -> list[ToolCall]:
        """Returns the calls in the `held` text. The last may still grow, and only `finish` confirms them."""
        calls = CallReader(self._format.calls, self._tools, self.held).read_unfinished()
        return list(itertools.takewhile(lambda call: call.name in self._tools, calls))[: self._max_calls]

    def read(self, piece: str) -> Parsed:
        self._unread += piece
        if self._is_holding and self.is_reasoning and self._format.reasoning:
            close = self._format.reasoning.close
            self._is_holding = close not in self._unread[-len(piece) - len(close) :]  # It was only reasoning.
        while not self._is_holding and self._advance(is_last=False):
            pass
        return self._take()

    def finish(self, piece: str = "", *, is_cut_short: bool = False) -> Parsed:
        """Reads the last piece and all held text. A call within reasoning counts only if the model stopped there."""
        self._unread += piece
        self._is_cut_short = is_cut_short
        while self._advance(is_last=True):
            pass
        if not (self._has_calls or self.is_reasoning) and (self._has_text or not self._has_marker):
            self._parsed.text += self._space
        return self._take()

    def _advance(self, *, is_last: bool) -> bool:
        """Reads up to the next marker and acts on it. Tells whether there may be more to read."""
        reasoning, markers = self._format.reasoning, self._markers()
        match = any_marker(markers).search(self._unread)
        undecided = len(self._unread) if is_last else _start_of_partial(self._unread, markers)
        if not match or match.start() >= undecided:
            self._pass(undecided)
            return False
        self._pass(match.start())
        marker = match[0]
        if marker not in self._markers():  # Some markers count only before any text, and text has now appeared.
            return True
        if reasoning and marker == (reasoning.close if self.is_reasoning else reasoning.open):
            self.is_reasoning, self._has_marker, self._space = not self.is_reasoning, True, ""
        elif marker in self._format.dropped:
            self._has_marker = True
        elif (header := self._format.typed_header) and marker == header[0]:
            return self._drop_header(*header, is_last=is_last)
        elif is_last:
            self._read_calls(marker)
            return True
        else:
            self._is_holding = True
            return False
        self._unread = self._unread[len(marker) :]
        return True

    def _drop_header(self, start: str, end: str, *, is_last: bool) -> bool:
        """Drops the header that the unread text begins with. Returns False if more text is needed to tell its end."""
        window = self._unread[:_MAX_HEADER_LENGTH]
        if match := re.match(rf"{re.escape(start)}\s*+{CONTENT_TYPE}\s*+{re.escape(end)}", window):
            self._unread, self._has_marker = self._unread[match.end() :], True
        elif is_last or end in window or len(window) == _MAX_HEADER_LENGTH:
            self._pass(len(start))
        else:
            return False
        return True

    def _markers(self) -> tuple[str, ...]:
        reasoning = self._format.reasoning
        if reasoning and self.is_reasoning:
            has_no_calls = self._is_cut_short or reasoning.close in self._unread
            return (reasoning.close,) if has_no_calls else (reasoning.close, *self._openers)
        markers = [*self._format.dropped, *self._openers, *(self._format.typed_header or ())[:1]]
        if reasoning and (reasoning.recurs or not self._has_text):
            markers.append(reasoning.open)
        if self._tools and "" in self._format.calls.heads and not self._has_text:
            markers.append("{")
        return tuple(markers)

    def _read_calls(self, opener: str) -> None:
        calls, end = CallReader(self._format.calls, self._tools, self._unread).read(0)
        if not end:
            self._pass(len(opener))
            return
        self._parsed.tool_calls = [*self._parsed.tool_calls, *calls][: self._max_calls]
        self._unread, self._has_calls, self._has_marker = self._unread[end:], True, True
        if self.is_reasoning:
            self.is_reasoning, self._space = False, ""

    def _pass(self, length: int) -> None:
        """Moves the first `length` unread characters to the reasoning or the text."""
        passed, self._unread = self._unread[:length], self._unread[length:]
        if not (solid := passed.rstrip()):
            self._space += passed
            return
        given, self._space = self._space + solid, passed[len(solid) :]
        if self.is_reasoning:
            self._parsed.reasoning += given if self._has_reasoning else given.lstrip()
            self._has_reasoning = True
        else:
            self._parsed.text += given.lstrip() if self._has_marker and not self._has_text else given
            self._has_text = True

    def _take(self) -> Parsed:
        parsed, self._parsed = self._parsed, Parsed()
        return parsed


@functools.lru_cache(maxsize=256)
def _partials(markers: Iterable[str]) -> tuple[frozenset[str], int]:
    partials = frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))
    return partials, max(map(len, partials), default=0)


def _start_of_partial(text: str, markers: tuple[str, ...]) -> int:
    """Returns the start of the longest suffix of the text that could still grow into a marker."""
    partials, longest = _partials(markers)
    return next((at for at in range(max(0, len(text) - longest), len(text)) if text[at:] in partials), len(text))
