"""Parts a reply into reasoning, text and tool calls as it is generated."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ktiree.text.call_reader import CONTENT_TYPE, CallReader, openers
from ktiree.text.reply_formats import ReplyFormat
from ktiree.text.tools import Tool, ToolCall

_LONGEST_HEADER = 80


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Gives each part as soon as nothing that follows can change it, so the cuts between pieces never matter.

    From where a call may begin, all is held until the reply ends. A call is then whole, or else it is text. The
    whitespace around reasoning, and before calls that end a reply, belongs to neither.
    """

    def __init__(
        self, reply_format: ReplyFormat, tools: Mapping[str, Tool], *, is_reasoning: bool, is_parallel: bool = True
    ) -> None:
        """Without tools, calls are text.

        Args:
            is_reasoning: The prompt has begun the reasoning.
            is_parallel: If not, only the first call counts.
        """
        self._most_calls = None if is_parallel else 1
        self._format, self._tools, self._is_reasoning = reply_format, tools, is_reasoning
        self._openers = tuple(openers(reply_format.calls)) if tools else ()
        self._unread, self._space = "", ""  # The second is whitespace that is given only if more follows.
        self._has_text = self._has_reasoning = self._has_calls = False
        self._has_marker = is_reasoning
        self._is_holding = self._is_cut_short = False
        self._parsed = Parsed()

    @property
    def is_reasoning(self) -> bool:
        return self._is_reasoning

    @property
    def held(self) -> str:
        """The text from where a call may have begun, unless that is within reasoning."""
        return self._unread if self._is_holding and not self._is_reasoning else ""

    def unfinished_calls(self) -> list[ToolCall]:
        """Returns the calls in the `held` text, of which the last may still grow. Only `finish` tells for sure."""
        calls = CallReader(self._format.calls, self._tools, self.held).read_unfinished()
        return list(itertools.takewhile(lambda call: call.name in self._tools, calls))[: self._most_calls]

    def read(self, piece: str) -> Parsed:
        self._unread += piece
        if self._is_holding and self._is_reasoning and self._format.reasoning:
            close = self._format.reasoning.close
            self._is_holding = close not in self._unread[-len(piece) - len(close) :]  # The call was only a thought.
        while not self._is_holding and self._advance(is_last=False):
            pass
        return self._take()

    def finish(self, piece: str = "", *, is_cut_short: bool = False) -> Parsed:
        """Reads the last piece, and all that was held. A call within reasoning counts only if the model ended there."""
        self._unread += piece
        self._is_cut_short = is_cut_short
        while self._advance(is_last=True):
            pass
        if not (self._has_calls or self._is_reasoning) and (self._has_text or not self._has_marker):
            self._parsed.text += self._space
        return self._take()

    def _advance(self, *, is_last: bool) -> bool:
        """Reads up to the next marker and acts on it. Tells whether there may be more to read."""
        reasoning, markers = self._format.reasoning, self._markers()
        match = _any_of(markers).search(self._unread)
        undecided = len(self._unread) if is_last else _start_of_partial(self._unread, markers)
        if not match or match.start() >= undecided:
            self._pass(undecided)
            return False
        self._pass(match.start())
        marker = match[0]
        if marker not in self._markers():  # The text before it has made it text too.
            return True
        if reasoning and marker == (reasoning.close if self._is_reasoning else reasoning.open):
            self._is_reasoning, self._has_marker, self._space = not self._is_reasoning, True, ""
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
        window = self._unread[:_LONGEST_HEADER]
        if match := re.match(rf"{re.escape(start)}\s*+{CONTENT_TYPE}\s*+{re.escape(end)}", window):
            self._unread, self._has_marker = self._unread[match.end() :], True
        elif is_last or end in window or len(window) == _LONGEST_HEADER:
            self._pass(len(start))
        else:
            return False
        return True

    def _markers(self) -> tuple[str, ...]:
        reasoning = self._format.reasoning
        if reasoning and self._is_reasoning:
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
        self._parsed.tool_calls = [*self._parsed.tool_calls, *calls][: self._most_calls]
        self._unread, self._has_calls, self._has_marker = self._unread[end:], True, True
        if self._is_reasoning:
            self._is_reasoning, self._space = False, ""

    def _pass(self, length: int) -> None:
        """So many of the unread characters are reasoning or text."""
        passed, self._unread = self._unread[:length], self._unread[length:]
        if not (solid := passed.rstrip()):
            self._space += passed
            return
        given, self._space = self._space + solid, passed[len(solid) :]
        if self._is_reasoning:
            self._parsed.reasoning += given if self._has_reasoning else given.lstrip()
            self._has_reasoning = True
        else:
            self._parsed.text += given.lstrip() if self._has_marker and not self._has_text else given
            self._has_text = True

    def _take(self) -> Parsed:
        parsed, self._parsed = self._parsed, Parsed()
        return parsed


@functools.lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


@functools.lru_cache(maxsize=256)
def _partials(markers: Iterable[str]) -> tuple[frozenset[str], int]:
    partials = frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))
    return partials, max(map(len, partials), default=0)


def _start_of_partial(text: str, markers: tuple[str, ...]) -> int:
    """Where an end of the text begins that may yet become a marker."""
    partials, longest = _partials(markers)
    return next((at for at in range(max(0, len(text) - longest), len(text)) if text[at:] in partials), len(text))
