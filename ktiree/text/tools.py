"""The tools that a chat offers, and the calls that a reply makes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ktiree.errors import ArgumentError

MOST_TOOLS = 1024
_LONGEST_NAME = 256
_MOST_REFERENCES = 256  # In one parameter's type.

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Tool(NamedTuple):
    parameters: Schema
    is_strict: bool  # A keyword of its schema that cannot be enforced is then refused, and not passed over.

    @property
    def properties(self) -> Schema:
        properties = self.resolved(self.parameters).get("properties")
        return properties if isinstance(properties, Mapping) else {}

    def resolved(self, schema: object) -> Schema:
        """What a part of the schema refers to, or else itself."""
        if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
            schema = self.parameters
            for step in reference.split("/")[1:]:
                schema = schema.get(step) if isinstance(schema, Mapping) else None
        return schema if isinstance(schema, Mapping) else {}

    def alternatives(self, key: str) -> list[Schema]:
        """The schemas of which a parameter's value follows one."""
        found, left = [], [self.properties.get(key)]
        for _ in range(_MOST_REFERENCES):
            if not left:
                break
            schema = self.resolved(left.pop())
            lists = [schema[word] for word in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(word), list)]
            left += [each for alternatives in lists for each in alternatives]
            if not lists or "type" in schema:
                found.append(schema)
        return found

    def types(self, key: str) -> set[str]:
        """The JSON types that a parameter is said to have, if any."""
        return {name for schema in self.alternatives(key) for name in types_of(schema)}


def types_of(schema: Schema) -> set[str]:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(json_type, values))
    named = schema.get("type")
    return {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}


def json_type(value: object) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def tools_by_name(tools: object) -> dict[str, Tool]:
    """Checks plain data in OpenAI's form, with or without its wrapping in "function"."""
    example = '[{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]'
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ArgumentError(f"tools must be a list like {example}")
    if len(tools) > MOST_TOOLS:
        raise ArgumentError(f"there are {len(tools):,} tools, and the limit is {MOST_TOOLS:,}")
    found = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME):
            raise ArgumentError(f"tool {index} needs a name of 1 to {_LONGEST_NAME} characters, as in {example}")
        if name in found:
            raise ArgumentError(f"two tools are named {name!r}")
        if not isinstance(parameters := function.get("parameters") or {}, dict):
            raise ArgumentError(f"the parameters of the tool {name!r} must be a JSON schema, as a dict")
        found[name] = Tool(parameters, function.get("strict") is True)
    return found
