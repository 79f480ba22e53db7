"""Reads a tool call's arguments where they are nested elements, each of whose tags has a marker before it."""

import re
from typing import Any

from ktiree.text import literals
from ktiree.text.reply_formats import ITEM
from ktiree.text.tools import Tool, types_of

Elements = list[tuple[str, "str | Elements"]]


def read(text: str, at: int, marker: str, tool: Tool, *, is_unfinished: bool = False) -> tuple[dict[str, Any], int]:
    """Returns the arguments at a position, and their end. If they are unfinished, the last may be part of a string."""
    opening, closing = (re.compile(rf"\s*+{re.escape(marker)}<{slash}([^/<>][^<>]*)>") for slash in ("", "/"))

    def element(start: re.Match[str]) -> tuple[str | Elements, int]:
        children, at = Elements(), start.end()
        while child := opening.match(text, at):
            content, at = element(child)
            children.append((child[1], content))
        end = at if children else text.index(marker, at)
        if not (close := closing.match(text, end)):
            raise ValueError
        return children or text[at:end], close.end()

    arguments = dict[str, Any]()
    while match := opening.match(text, at):
        key = match[1]
        try:
            content, at = element(match)
        except ValueError:
            if not is_unfinished:
                raise
            if tool.takes_text(key):
                arguments[key] = text[match.end() : -literals.WITHHELD_CHARACTERS].partition(marker)[0]
            break
        arguments[key] = _typed(content, tool, tool.properties.get(key))
    return arguments, at


def _typed(content: str | Elements, tool: Tool, schema: object) -> Any:
    alternatives = tool.alternatives(schema)
    types = {name for each in alternatives for name in types_of(each)}
    if isinstance(content, str):
        if content.strip() or "string" in types or not types & {"array", "object"}:
            return literals.typed(content, types)
        content = []
    if all(key == ITEM for key, _ in content) and ("array" in types or "object" not in types):
        items = {"anyOf": [each.get("items") for each in alternatives]}
        return [_typed(each, tool, items) for _, each in content]
    inner = Tool(tool.standalone(schema), tool.is_strict)
    others = {"anyOf": [each.get("additionalProperties") for each in alternatives]}
    return {
        key: _typed(each, inner, inner.properties[key]) if key in inner.properties else _typed(each, tool, others)
        for key, each in content
    }
