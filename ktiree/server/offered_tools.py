"""The tools of a request, in any API's form, as the plain functions that chat templates know."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ktiree.server.refusals import Json, RefusalError
from ktiree.text.tools import ToolCall

CUSTOM_INPUT = "input"  # The one parameter of the function that stands for a custom tool.


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes free text, and no JSON.


@dataclass
class OfferedTools:
    """Attributes:
    functions: In the form of OpenAI's chat completions.
    origins: By the name that the model sees.
    left_out: The types of the tools that an API's maker runs or defines, such as web search.
    """

    functions: list[Json] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def add_function(self, origin: Origin, description: str | None, parameters: Any, strict: bool | None) -> None:
        name = flat_name(origin.name, origin.namespace)
        function: Json = {"name": name, "description": description or ""}
        function |= {"parameters": parameters or {"type": "object", "properties": {}}}
        self.functions.append({"type": "function", "function": function | ({"strict": True} if strict else {})})
        self.origins[name] = origin

    def add_custom(self, name: str, namespace: str | None, description: str | None, format: Json | None) -> None:
        """The model is shown a custom tool's grammar, but is not held to it."""
        grammar = (format or {}).get("grammar", format)
        about = "The whole input, as plain text."
        if isinstance(grammar, dict) and grammar.get("definition"):
            about += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{grammar['definition']}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string", "description": about}}}
        self.add_function(Origin(name, namespace, True), description, parameters | {"required": [CUSTOM_INPUT]}, None)

    def settings(self, choice: str | None, allowed: Iterable[Origin] | None = None) -> Json:
        """Returns the keywords of `Model.chat`. An `allowed` tool without a name stands for its whole namespace."""
        names = None if allowed is None else [name for each in allowed for name in self._names_of(each)]
        if choice == "required" and not (self.functions if names is None else names) and self.left_out:
            raise cannot_run(self.left_out[0])
        return {"tools": self.functions or None, "tool_choice": choice, "allowed_tools": names}

    def _names_of(self, tool: Origin) -> list[str]:
        if tool.name:
            return [flat_name(tool.name, tool.namespace)]
        return [name for name, origin in self.origins.items() if origin.namespace == tool.namespace]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_input(call: ToolCall) -> str:
    """Returns the text for a custom tool. A model that was not held to the schema may have written something else."""
    text = call.arguments.get(CUSTOM_INPUT, call.arguments or "")
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)


def cannot_run(kind: str) -> RefusalError:
    message = f"the request demands a tool of the type {kind!r}, which ktiree cannot run; offer it as a function"
    return RefusalError(400, message, parameter="tool_choice")
