"""Reads the values in a tool call, which models write as JSON, as Python's literals, or as a mix of the two.

Each function raises ValueError or RecursionError if the text is neither.
"""

import ast
import json
import math
import re
import warnings
from typing import Any

import pydantic_core

from ktiree.text.tools import json_type

WITHHELD_CHARACTERS = 48  # So many final characters of an unfinished value may be its closing tags.
STRING = r'"(?:\\.|[^"\\])*+"' + r"|'(?:\\.|[^'\\])*+'"
_STRINGS_AND_BRACKETS = re.compile(rf"{STRING}|[][{{}}()]", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_MAX_PYTHON_LENGTH = 2**20  # Python's parser takes hundreds of bytes for each character.
_SOURCE_NAME = "<tool call>"

warnings.filterwarnings("ignore", module=_SOURCE_NAME)  # Python warns of escapes that it does not know.


def value_of(text: str) -> Any:
    """Parses the whole text as one value."""
    try:
        return _JSON.decode(text)
    except ValueError:
        return _python_value(text.strip())


def typed(text: str, types: set[str]) -> Any:
    """Parses a parameter's text, but keeps it a string if the schema allows a string and not the parsed type."""
    try:
        value = value_of(text)
    except (ValueError, RecursionError):
        return text
    kind = json_type(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return value if fits or (kind != "string" and "string" not in types) else text


def read_value(text: str, at: int) -> tuple[Any, int]:
    """Returns the value that begins at a position, and the position after it."""
    try:
        return _JSON.raw_decode(text, at)
    except ValueError:
        if not text.startswith(("{", "["), at):
            raise
    depth = 0
    for match in _STRINGS_AND_BRACKETS.finditer(text, at):
        depth += (match[0] in "[{(") - (match[0] in "]})")
        if not depth:
            return _python_value(text[at : match.end()]), match.end()
    raise ValueError


def unfinished_json(text: str) -> Any:
    """Parses a prefix of a JSON text, including an unterminated last string."""
    return pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")


def _python_value(text: str) -> Any:
    if len(text) > _MAX_PYTHON_LENGTH:
        raise ValueError
    try:
        return _plain(ast.parse(text, _SOURCE_NAME, mode="eval").body)
    except (SyntaxError, MemoryError):
        raise ValueError from None


def _plain(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=float() as number):
            return _finite(number)
        case ast.Constant(value=str() | int() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as number):
            return -_plain(number)
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_plain, items))
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return {str(_plain(key)): _plain(value) for key, value in zip(keys, values, strict=True)}
    raise ValueError


def _finite(spelling: str | float) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number


# Models put line breaks in strings.
_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)
