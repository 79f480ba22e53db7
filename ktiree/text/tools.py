"""The tools that a chat offers, and the calls that a reply makes."""

import functools
import itertools
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ktiree.errors import ArgumentError

MAX_TOOLS = 1024
_MAX_NAME_LENGTH = 256
_MAX_REFERENCES = 256  # In one parameter's type, or in the root of a schema.
_MAX_VARIANTS = 32

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Variant(NamedTuple):
    """One form that a tool's arguments may take. A schema with a union at its root has several."""

    properties: Schema
    required: tuple[str, ...]

    def joined(self, other: "Variant") -> "Variant":
        return Variant({**self.properties, **other.properties}, tuple(dict.fromkeys(self.required + other.required)))


@dataclass(frozen=True)
class Tool:
    parameters: Schema
    is_strict: bool  # If true, a schema keyword that cannot be enforced is an error, instead of being ignored.

    @functools.cached_property
    def variants(self) -> list[Variant]:
        visits = itertools.count()

        def expand(part: object) -> list[Variant]:
            schema = self.resolved(part) if next(visits) < _MAX_REFERENCES else {}
            properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
            found = [Variant(properties, tuple(key for key in _listed(schema, "required") if isinstance(key, str)))]
            unions = [[each for arm in _listed(schema, word) for each in expand(arm)] for word in ("anyOf", "oneOf")]
            for choices in [*map(expand, _listed(schema, "allOf")), *filter(None, unions)]:
                found = [own.joined(choice) for own in found for choice in choices][:_MAX_VARIANTS]
            return found

        return expand(self.parameters)

    @functools.cached_property
    def properties(self) -> Schema:
        """Returns the schema of each parameter, merged over all variants."""
        by_key: dict[str, list[Any]] = {}
        for variant in self.variants:
            for key, schema in variant.properties.items():
                by_key.setdefault(key, []).append(schema)
        return {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in by_key.items()}

    @property
    def takes_any_key(self) -> bool:
        """Tells whether the schema allows undeclared arguments. If it lists its parameters, it must say so."""
        root = self.resolved(self.parameters)
        is_unspecified = bool(root) and not self.properties and "properties" not in root
        return root.get("additionalProperties", is_unspecified) is not False or bool(root.get("patternProperties"))

    def resolved(self, schema: object) -> Schema:
        """Follows a subschema's `$ref`, if it has one, and returns the target."""
        for _ in range(_MAX_REFERENCES):
            if not (isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str)):
                break
            schema = self.parameters
            for step in urllib.parse.unquote(reference).split("/")[1:]:
                if isinstance(schema, list):
                    schema = {str(index): each for index, each in enumerate(schema)}
                schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
        return schema if isinstance(schema, Mapping) else {}

    def standalone(self, part: object) -> Schema:
        """Returns a subschema as a schema of its own, with its references still resolving into the whole."""
        own = part if isinstance(part, Mapping) else {}
        if (moved := _with_references_moved(own)) == own:
            return own
        root = {key: value for key, value in self.parameters.items() if key not in ("$id", "$schema")}
        return {**moved, "$defs": {"root": _with_references_moved(root)}}

    def alternatives(self, part: object) -> list[Schema]:
        """Returns the alternatives of a subschema, with `anyOf`, `oneOf` and `allOf` flattened."""
        found, left = [], [part]
        for _ in range(_MAX_REFERENCES):
            if not left:
                break
            schema = self.resolved(left.pop())
            lists = [schema[word] for word in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(word), list)]
            left += [each for alternatives in lists for each in alternatives]
            if not lists or "type" in schema:
                found.append(schema)
        return found

    def types(self, key: str) -> set[str]:
        """Returns the JSON types that the schema declares for a parameter."""
        return {name for schema in self.alternatives(self.properties.get(key)) for name in types_of(schema)}

    def takes_text(self, key: str) -> bool:
        """Tells whether a parameter, if it has a value, is a string."""
        return self.types(key) - {"null"} == {"string"}


def _listed(schema: Schema, word: str) -> list[Any]:
    return schema[word] if isinstance(schema.get(word), list) else []


def _with_references_moved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_references_moved, value))
    if not isinstance(value, Mapping):
        return value
    moved = {key: _with_references_moved(each) for key, each in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def types_of(schema: Schema) -> set[str]:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(json_type, values))
    named = schema.get("type")
    return {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}


def json_type(value: object) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def tools_by_name(tools: object) -> dict[str, Tool]:
    """Validates a list of tools in OpenAI's format, with or without the "function" wrapper, and indexes it by name."""
    example = '[{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]'
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ArgumentError(f"tools must be a list like {example}")
    if len(tools) > MAX_TOOLS:
        raise ArgumentError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}")
    found = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise ArgumentError(f"tool {index} needs a name of 1 to {_MAX_NAME_LENGTH} characters, as in {example}")
        if name in found:
            raise ArgumentError(f"two tools are named {name!r}")
        if not isinstance(parameters := function.get("parameters") or {}, dict):
            raise ArgumentError(f"the parameters of the tool {name!r} must be a JSON schema, as a dict")
        found[name] = Tool(parameters, function.get("strict") is True)
    return found
