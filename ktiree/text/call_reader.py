"""Reads tool calls from finished text, in any of the reply formats."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ktiree.text.reply_formats import Calls, Json, Parameters
from ktiree.text.tools import Tool, ToolCall, json_type

_FIELDS = {"{name}": r'(?P<name>[^\s<>\[\]{}"]+?)', "{key}": r'(?P<key>[^\n<>"]+)', "{id}": r"[\w-]+"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Some templates show these to their models.
_UNKNOWN_TOOL = Tool({}, is_strict=False)
_MOST_DEPTH = 100


def openers(calls: Calls) -> list[str]:
    """What a reply's calls may begin with, besides bare JSON."""
    beginnings = calls.section[:1] if calls.section[0] else calls.heads
    return list(dict.fromkeys(re.split(r"[{\n]", each)[0] for each in beginnings if each))


class CallReader:
    """Methods take a position in the text and give the one after what they read, or raise ValueError."""

    def __init__(self, calls: Calls, tools: Mapping[str, Tool], text: str) -> None:
        self._calls, self._tools, self._text = calls, tools, text

    def read(self, at: int) -> tuple[list[ToolCall], int]:
        """The whole calls that follow each other from here. If there is none, the position stays."""
        found: list[ToolCall] = []
        opening, closing = self._calls.section
        if not (match := _pattern(opening).match(self._text, at)):
            return [], at
        end = match.end()
        while more := self._next_calls(end):
            found += more[0]
            end = more[1]
        if closing and (match := _pattern(closing).match(self._text, end)):
            return found, match.end()
        return found, end if found else at

    def _next_calls(self, at: int) -> tuple[list[ToolCall], int] | None:
        for head in self._calls.heads:
            if match := _pattern(head).match(self._text, at):
                try:
                    found, end = self._body(match.groupdict().get("name", ""), match.end())
                    if head or all(call.name in self._tools for call in found):  # Bare JSON may be an answer.
                        return found, self._tail(end)
                except (ValueError, RecursionError):
                    continue
        return None

    def _body(self, name: str, at: int) -> tuple[list[ToolCall], int]:
        body = self._calls.body
        if isinstance(body, Parameters):
            arguments, at = self._quoted(body.quote, at) if body.quote else self._parameters(body, name, at)
            return [_call(name, arguments)], at
        while self._text[at : at + 1].isspace():
            at += 1
        value, at = _JSON.raw_decode(self._text, at)
        if body is Json.ARGUMENTS:
            return [_call(name, value)], at
        objects = value if isinstance(value, list) else [value]
        if not objects or not all(isinstance(each, dict) for each in objects):
            raise ValueError
        return [_call(each.get("name"), each.get("arguments", each.get("parameters", {}))) for each in objects], at

    def _tail(self, at: int) -> int:
        return max(match.end() for tail in self._calls.tails if (match := _pattern(tail).match(self._text, at)))

    def _parameters(self, body: Parameters, name: str, at: int) -> tuple[dict[str, Any], int]:
        tool, arguments = self._tools.get(name, _UNKNOWN_TOOL), {}
        while match := _pattern(body.string[0]).match(self._text, at) or _pattern(body.other[0]).match(self._text, at):
            # The line breaks around a value are the format's, but any other whitespace is the value's.
            start = match.end() + (body.string[0].endswith("\n") and self._text.startswith("\n", match.end()))
            value, at = self._value(body, [key for key in tool.properties if key not in arguments], start)
            if body.string[0] == body.other[0]:
                arguments[match["key"]] = _typed(value, tool.types(match["key"]))
            else:
                arguments[match["key"]] = value if match.re is _pattern(body.string[0]) else _JSON.decode(value)
        return arguments, at

    def _value(self, body: Parameters, expected_keys: list[str], at: int) -> tuple[str, int]:
        """Nothing is escaped, so a value ends only where the call can go on. Models also forget to close one."""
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
        """Rewrites an object with bare keys and such quotes as JSON. Its braces belong to the head and the tail."""
        pieces, depth, quote = ["{"], 1, re.escape(quote)
        kinds = [rf"{quote}(?P<string>.*?){quote}", r'"(?:\\.|[^"\\])*+"', r"[][{},:]", r'(?P<bare>[^][{},:"<]+)']
        token = re.compile(rf"\s*+(?:{'|'.join(kinds)})", re.DOTALL)
        while match := token.match(self._text, at):
            piece, at = match[0].strip(), match.end()
            depth += (piece == "{") - (piece == "}")
            if not depth:
                return _JSON.decode("".join(pieces) + "}"), at - 1
            if match["string"] is not None:
                piece = json.dumps(match["string"])
            elif match["bare"] and self._text.startswith(":", at):
                piece = json.dumps(piece)
            elif piece in _PYTHON_WORDS:
                piece = json.dumps(_PYTHON_WORDS[piece])
            pieces.append(piece)
        raise ValueError


def _call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # As OpenAI's API has them.
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError
    _require_shallow(arguments, _MOST_DEPTH)
    return ToolCall(name, arguments)


def _require_shallow(value: object, levels: int) -> None:
    """Whoever gets a call must be able to write it as JSON again."""
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError
        for each in value.values() if isinstance(value, dict) else value:
            _require_shallow(each, levels - 1)


def _typed(text: str, types: set[str]) -> Any:
    """The value that a text spells, unless the schema wants a string and has no place for that value."""
    try:
        value = _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else _JSON.decode(text)
    except (ValueError, RecursionError):
        return text
    kind = json_type(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return value if fits or (kind != "string" and "string" not in types) else text


def _source(spelling: str, leading: str = r"\s*+") -> str:
    """A regular expression that takes any whitespace between the spelling's words, tags and fields."""
    words = re.findall(r"{name}|{key}|{id}|<?[^\s<{]+|[<{]", spelling)
    between = [leading, *[r"\s*+"] * len(words)]
    return "".join(space + _FIELDS.get(word, re.escape(word)) for space, word in zip(between, words, strict=False))


@functools.cache
def _pattern(spelling: str) -> re.Pattern[str]:
    """A name that ends the spelling runs up to a space or a tag."""
    return re.compile(_source(spelling) + (r"(?=[\s<])" if spelling.rstrip().endswith("{name}") else ""))


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number


_JSON = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, strict=False
)  # Models put line breaks in strings.
