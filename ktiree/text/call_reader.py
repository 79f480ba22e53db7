"""Parses tool calls in any reply format, both complete ones and one that is still being generated."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ktiree.text import element_arguments, keyword_arguments, literals
from ktiree.text.reply_formats import Calls, Json, Parameters, Values
from ktiree.text.tools import Tool, ToolCall

CONTENT_TYPE = r"(?:(?:<\|constrain\|>\s*+|(?<=\s))[\w/+.-]+)?"
_QUOTE = "[\"']?"  # Models add these around a name, leave them out, or take the other kind.
_FIELDS = {
    "{name}": rf"{_QUOTE}(?P<name>[^\s<>\[\]{{}}\"']+?){_QUOTE}",
    "{key}": rf"{_QUOTE}(?P<key>[^\n<>\"]+?){_QUOTE}",
    "{id}": r"[\w-]+",
    "{type}": CONTENT_TYPE,
}
_UNKNOWN_TOOL = Tool({}, is_strict=False)
_MAX_DEPTH = 100


def openers(calls: Calls) -> list[str]:
    """Returns the markers that can begin a reply's tool calls, not counting bare JSON."""
    beginnings = calls.section[:1] if calls.section[0] else calls.heads
    return list(dict.fromkeys(re.split(r"[{\n]", each)[0] for each in beginnings if each))


class CallReader:
    """A parser whose methods take a position and return the position after what they read, or raise ValueError."""

    def __init__(self, calls: Calls, tools: Mapping[str, Tool], text: str) -> None:
        self._calls, self._tools, self._text = calls, tools, text

    def read(self, at: int) -> tuple[list[ToolCall], int]:
        """Returns the consecutive complete calls at a position, and their end. With no call, the position stays."""
        opening, closing = self._calls.section
        if not (match := _pattern(opening).match(self._text, at)):
            return [], at
        found, end = self._complete_calls(match.end())
        if closing and (match := _pattern(closing).match(self._text, end)):
            return found, match.end()
        return found, end if found else at

    def read_unfinished(self) -> list[ToolCall]:
        """Returns the calls at the start of a text that is still growing. The last call's arguments may be partial."""
        if not (match := _pattern(self._calls.section[0]).match(self._text)):
            return []
        found, at = self._complete_calls(match.end())
        for _, name, start in self._heads(at):
            with contextlib.suppress(ValueError, RecursionError):
                return found + self._unfinished_body(name, start)
        return found

    def _heads(self, at: int) -> Iterator[tuple[str, str, int]]:
        """Yields each spelling of a call's head that is at a position, with the tool's name and the head's end."""
        if separator := _pattern(self._calls.separator or "").match(self._text, at):
            at = separator.end()
        for head in self._calls.heads:
            if match := _pattern(head).match(self._text, at):
                yield head, match.groupdict().get("name", ""), match.end()

    def _unfinished_body(self, name: str, at: int) -> list[ToolCall]:
        body = self._calls.body
        if isinstance(body, Parameters) and not body.quote:
            return [_call(name, self._parameters(body, name, at, is_unfinished=True)[0])]
        text = self._text[at:]
        if isinstance(body, Parameters):
            text = "{" + "".join(piece for piece, _ in self._as_json(body.quote, at))
        value = literals.unfinished_json(text)
        if body not in (Json.CALL, Json.CALLS):
            return [_call(name, value)]
        # A name is whole once the arguments have begun.
        objects = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]
        return [_call_of(each) for each in objects if len(each) > 1 and next(iter(each)) == "name"]

    def _complete_calls(self, at: int) -> tuple[list[ToolCall], int]:
        found: list[ToolCall] = []
        while more := self._next_calls(at):
            found += more[0]
            at = more[1]
        return found, at

    def _next_calls(self, at: int) -> tuple[list[ToolCall], int] | None:
        for head, name, start in self._heads(at):
            with contextlib.suppress(ValueError, RecursionError):
                found, end = self._body(name, start)
                if head or all(call.name in self._tools for call in found):  # Bare JSON may be an answer.
                    return found, self._tail(end)
        return None

    def _body(self, name: str, at: int) -> tuple[list[ToolCall], int]:
        body = self._calls.body
        if isinstance(body, Parameters):
            arguments, at = self._quoted(body.quote, at) if body.quote else self._parameters(body, name, at)
            return [_call(name, arguments)], at
        while self._text[at : at + 1].isspace():
            at += 1
        value, at = literals.read_value(self._text, at)
        if body is Json.ARGUMENTS:
            return [_call(name, value)], at
        objects = value if isinstance(value, list) else [value]
        if not objects or not all(isinstance(each, dict) for each in objects):
            raise ValueError
        return list(map(_call_of, objects)), at

    def _tail(self, at: int) -> int:
        return max(match.end() for tail in self._calls.tails if (match := _pattern(tail).match(self._text, at)))

    def _parameters(
        self, body: Parameters, name: str, at: int, *, is_unfinished: bool = False
    ) -> tuple[dict[str, Any], int]:
        tool, arguments = self._tools.get(name, _UNKNOWN_TOOL), dict[str, Any]()
        if body.values is Values.LITERALS:
            return keyword_arguments.read(self._text, at, is_unfinished=is_unfinished)
        if body.values is Values.ELEMENTS:
            marker = body.string[0].removesuffix("<{key}>")
            return element_arguments.read(self._text, at, marker, tool, is_unfinished=is_unfinished)
        while match := _pattern(body.string[0]).match(self._text, at) or _pattern(body.other[0]).match(self._text, at):
            key, is_marked = match["key"], body.string[0] != body.other[0]
            # The line breaks around a value are the format's, but any other whitespace is the value's.
            start = match.end() + (body.string[0].endswith("\n") and self._text.startswith("\n", match.end()))
            is_string = match.re is _pattern(body.string[0]) if is_marked else tool.takes_text(key)
            try:
                value, at = self._value(body, [each for each in tool.properties if each not in arguments], start)
            except ValueError:
                if not is_unfinished:
                    raise
                settled = self._text[start : -literals.WITHHELD_CHARACTERS] if is_string else ""
                return arguments | ({key: settled} if settled else {}), at
            if is_marked:
                arguments[key] = value if is_string else literals.value_of(value)
            else:
                arguments[key] = literals.typed(value, tool.types(key))
        return arguments, at

    def _value(self, body: Parameters, expected_keys: list[str], at: int) -> tuple[str, int]:
        """Reads an unescaped value, which ends only where the call can continue. Its closing tag may be missing."""
        closer, (opening, _) = body.string[1], body.string
        tail = "|".join(map(_source, self._calls.tails))
        next_parameter = _source(opening.partition("{key}")[0])
        after_call = "|".join([*map(re.escape, openers(self._calls)), r"\Z"])
        ends = [
            rf"{re.escape(closer.strip())}(?={next_parameter}|{tail})",
            rf"(?=(?:{_source(self._calls.tails[0], leading='')})\s*+(?:{after_call}))",
            *(rf"(?<=\n)(?={re.escape(opening.replace('{key}', key).strip())})" for key in expected_keys),
        ]
        if not (match := re.compile("|".join(ends)).search(self._text, at)):
            raise ValueError
        value = self._text[at : match.start()]
        return value.removesuffix("\n") if closer.startswith("\n") or not match[0] else value, match.end()

    def _quoted(self, quote: str, at: int) -> tuple[Any, int]:
        """Reads an object with bare keys and `quote` around strings. Its braces belong to the call's head and tail."""
        pieces, depth = ["{"], 1
        for piece, end in self._as_json(quote, at):
            pieces.append(piece)
            depth += (piece == "{") - (piece == "}")
            if not depth:
                return literals.value_of("".join(pieces)), end - 1
        raise ValueError

    def _as_json(self, quote: str, at: int) -> Iterator[tuple[str, int]]:
        """Yields each token of a bare-key object as JSON, with its end. The last may be an unterminated string."""
        marker = re.escape(quote)
        kinds = [rf"{marker}(?P<string>.*?){marker}", rf"(?P<plain>{literals.STRING})", r"[][{},:]"]
        token = re.compile(rf"\s*+(?:{'|'.join(kinds)}|(?P<bare>[^][{{}},:\"'<]+))", re.DOTALL)
        while match := token.match(self._text, at):
            piece, at = match[0].strip(), match.end()
            if match["string"] is not None:
                piece = json.dumps(match["string"])
            elif match["bare"] and self._text.startswith(":", at):
                piece = json.dumps(piece)
            elif match["plain"] or piece in ("True", "False", "None"):
                piece = json.dumps(literals.value_of(piece))
            yield piece, at
        if (rest := self._text[at:].lstrip()).startswith(quote):
            yield json.dumps(rest[len(quote) : -len(quote)])[:-1], len(self._text)


def _call_of(fields: dict[str, Any]) -> ToolCall:
    return _call(fields.get("name"), fields.get("arguments", fields.get("parameters", {})))


def _call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # OpenAI's API encodes the arguments as JSON text.
        arguments = literals.value_of(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError
    _require_shallow(arguments, _MAX_DEPTH)
    return ToolCall(name, arguments)


def _require_shallow(value: object, levels: int) -> None:
    """Raises ValueError if a value is nested so deeply that its receiver might fail to serialize it."""
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError
        for each in value.values() if isinstance(value, dict) else value:
            _require_shallow(each, levels - 1)


def _source(spelling: str, leading: str = r"\s*+") -> str:
    """Returns a regex for a spelling that accepts any whitespace between its words, tags and fields."""
    words = re.findall(r"{name}|{key}|{id}|{type}|<?[^\s<{]+|[<{]", re.sub(r'"({\w+})"', r"\1", spelling))
    between = [leading, *[r"\s*+"] * len(words)]
    return "".join(space + _FIELDS.get(word, re.escape(word)) for space, word in zip(between, words, strict=False))


@functools.cache
def _pattern(spelling: str) -> re.Pattern[str]:
    """Compiles a spelling's regex. A name at the spelling's end extends to the next space or tag."""
    return re.compile(_source(spelling) + (r"(?=[\s</])" if spelling.rstrip().endswith(("{name}", '{name}"')) else ""))
