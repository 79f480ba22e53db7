"""Converts a request's tools, in any API's format, to the plain functions that chat templates expect."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ktiree.server.refusals import ApiError, Json
from ktiree.text.tools import ToolCall

CUSTOM_INPUT = "input"  # The one parameter of the function that stands for a custom tool.


class ToolOrigin(NamedTuple):
    """A tool's name and kind as the client knows them."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # A custom tool takes free text instead of JSON.


@dataclass
class OfferedTools:
    """The tools of one request."""

    functions: list[Json] = field(default_factory=list)  # In the format of OpenAI's Chat Completions.
    origins: dict[str, ToolOrigin] = field(default_factory=dict)  # By the name that the model sees.
    left_out: list[str] = field(default_factory=list)  # The types of the API's built-in tools, such as web search.

    def origin(self, name: str) -> ToolOrigin:
        return self.origins.get(name, ToolOrigin(name))

    def add_function(self, origin: ToolOrigin, description: str | None, parameters: Any, strict: bool | None) -> None:
        name = flat_name(origin.name, origin.namespace)
        function: Json = {"name": name, "description": description or ""}
        function |= {"parameters": parameters or {"type": "object", "properties": {}}}
        self.functions.append({"type": "function", "function": function | ({"strict": True} if strict else {})})
        self.origins[name] = origin

    def add_custom(self, name: str, namespace: str | None, description: str | None, format: Json | None) -> None:
        """Adds a custom tool as a function with one string parameter. Its grammar is shown, but not enforced."""
        grammar = (format or {}).get("grammar", format)
        about = "The whole input, as plain text."
        if isinstance(grammar, dict) and grammar.get("definition"):
            about += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{grammar['definition']}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string", "description": about}}}
        self.add_function(
            ToolOrigin(name, namespace, True), description, parameters | {"required": [CUSTOM_INPUT]}, None
        )

    def settings(self, choice: str | None, allowed: Iterable[ToolOrigin] | None = None) -> Json:
        """Returns the keywords of `Model.chat`. An `allowed` tool without a name stands for its whole namespace."""
        names = None if allowed is None else [name for each in allowed for name in self._names_of(each)]
        if choice == "required" and not (self.functions if names is None else names) and self.left_out:
            raise builtin_tool_error(self.left_out[0])
        return {"tools": self.functions or None, "tool_choice": choice, "allowed_tools": names}

    def _names_of(self, tool: ToolOrigin) -> list[str]:
        if tool.name:
            return [flat_name(tool.name, tool.namespace)]
        return [name for name, origin in self.origins.items() if origin.namespace == tool.namespace]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_input(call: ToolCall) -> str:
    """Returns a custom tool's input text, or the JSON of whatever else an unconstrained model wrote."""
    text = call.arguments.get(CUSTOM_INPUT, call.arguments or "")
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)


def builtin_tool_error(kind: str) -> ApiError:
    message = f"the request demands a tool of the type {kind!r}, which ktiree cannot run; offer it as a function"
    return ApiError(400, message, parameter="tool_choice")
