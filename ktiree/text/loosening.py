"""Drops from a tool's schema what a grammar cannot enforce, so that one unusual tool does not fail the others."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.text.tools import Tool

_MAX_SECONDS = 15  # For all of a request's tools. Any that remain then accept any arguments.
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_ANY_ARGUMENTS = Tool({"type": "object", "additionalProperties": True}, is_strict=False)


def enforceable_tools(
    tools: Mapping[str, Tool], compile: Callable[[dict[str, Tool]], object], *, keeps_strict: bool
) -> dict[str, Tool]:
    """Returns each tool in the strictest form that `compile` takes without an ArgumentError.

    With `keeps_strict`, a strict tool that cannot be enforced is refused.
    """
    found, deadline = {}, time.monotonic() + _MAX_SECONDS
    for name, tool in tools.items():
        must_stay = tool.is_strict and keeps_strict
        found[name] = tool if must_stay else _ANY_ARGUMENTS
        for form in _forms(tool) if time.monotonic() < deadline else ():
            try:
                compile({name: form})
            except ArgumentError as error:
                if must_stay:
                    raise ArgumentError(f"the strict tool {name!r}: {error}") from None
            else:
                found[name] = form
                break
    return found


def _forms(tool: Tool) -> Iterator[Tool]:
    """Yields the tool, and then ever looser forms of it."""
    yield tool
    yield Tool(_without_patterns(tool.parameters, _LOOKAROUND_OR_BACKREFERENCE), is_strict=False)
    yield Tool(_without_patterns(tool.parameters, re.compile("")), is_strict=False)
    types = {key: sorted(tool.types(key)) for key in tool.properties}
    required = set.intersection(*(set(variant.required) for variant in tool.variants))
    properties = {key: {"type": names} if names else {} for key, names in types.items()}
    if properties:
        yield Tool({"type": "object", "properties": properties, "required": sorted(required)}, is_strict=False)


def _without_patterns(schema: Any, unwanted: re.Pattern[str]) -> Any:
    if isinstance(schema, list):
        return [_without_patterns(each, unwanted) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: _without_patterns(value, unwanted)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and unwanted.search(value))
    }
