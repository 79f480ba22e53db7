"""Reads a tool call's arguments where they are written as Python's keyword arguments."""

import json
import re
from typing import Any

from ktiree.text import literals

_KEY = r"(?P<key>[^\s,=()'\"]+)\s*+="
_KEYWORD = re.compile(rf"\s*+,?\s*+{_KEY}\s*+")
# Chat templates do not escape quotes, and so a string ends only where the call can continue.
_STRING = re.compile(
    rf"(?P<quote>['\"])(?P<text>(?:\\.|[^\\])*?)(?P=quote)(?=\s*+(?:,\s*+{_KEY}|,?\s*+\)\s*+(?:]|,\s*+[\w.-]+\(|\Z)))",
    re.DOTALL,
)
_WORD = re.compile("True|False|None")


def read(text: str, at: int, *, is_unfinished: bool = False) -> tuple[dict[str, Any], int]:
    """Returns the arguments at a position, and their end. If they are unfinished, the last may be part of a string."""
    arguments = dict[str, Any]()
    while match := _KEYWORD.match(text, at):
        try:
            arguments[match["key"]], at = _value(text, match.end())
        except ValueError:
            if not is_unfinished:
                raise
            if text.startswith(("'", '"'), match.end()):  # Its last character may be half of a surrogate pair.
                arguments[match["key"]] = _unescaped(text[match.end() + 1 : -literals.WITHHELD_CHARACTERS])[:-1]
            break
    return arguments, at + text.startswith(",", at)


def _value(text: str, at: int) -> tuple[Any, int]:
    if match := _STRING.match(text, at):
        return _unescaped(match["text"]), match.end()
    if match := _WORD.match(text, at):
        return literals.value_of(match[0]), match.end()
    if text.startswith('"', at):
        raise ValueError
    return literals.read_value(text, at)


def _unescaped(text: str) -> Any:
    def escaped(match: re.Match[str]) -> str:
        return match[0] if match[0].startswith("\\") else json.dumps(match[0])[1:-1]

    return literals.value_of('"' + re.sub(r'\\.|["\0-\x1f]', escaped, text, flags=re.DOTALL) + '"')
