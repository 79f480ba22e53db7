"""Converts the input items and tools of OpenAI's Responses API to chat messages and functions."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ktiree.server.completion import Items
from ktiree.server.history import Part, function_call, parts_for, result_parts, text_parts
from ktiree.server.offered_tools import CUSTOM_INPUT, OfferedTools, ToolOrigin, builtin_tool_error, flat_name
from ktiree.server.refusals import ApiError, Json

_OWN_TYPES = ("function", "custom", "namespace")
_NOT_STORED = ("item_reference", "compaction")  # These stand for text that only OpenAI's servers have.
_NOT_SHOWN = ("type", "id", "call_id", "status", "name", "namespace")


class Tool(BaseModel):
    """A tool definition or a `tool_choice`, which have the same shape."""

    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: Items["Tool"] | None = None
    mode: Literal["auto", "required"] = "auto"

    def add_to(self, offered: OfferedTools, namespace: str | None = None, preface: str | None = None) -> None:
        description = "\n\n".join(filter(None, [preface, self.description]))
        if self.type == "function":
            offered.add_function(ToolOrigin(self.name, namespace), description, self.parameters, self.strict)
        elif self.type == "custom":
            offered.add_custom(self.name, namespace, description, self.format)
        elif self.type == "namespace":
            for index, tool in enumerate(self.tools or ()):  # The first tool's description begins with the group's.
                tool.add_to(offered, flat_name(self.name, namespace), None if index else description)
        else:
            offered.left_out.append(self.type)

    def as_choice(self, offered: OfferedTools) -> Json:
        if self.type == "allowed_tools":
            return offered.settings(self.mode, [each._origin() for each in self.tools or () if each.type in _OWN_TYPES])
        if self.type == "namespace":
            return offered.settings("required", [self._origin()])
        if self.type not in _OWN_TYPES:
            raise builtin_tool_error(self.type)
        return offered.settings(flat_name(self.name, self.namespace))

    def _origin(self) -> ToolOrigin:
        return ToolOrigin("", self.name) if self.type == "namespace" else ToolOrigin(self.name, self.namespace)


class Item(BaseModel):
    model_config = ConfigDict(extra="allow")  # Each of the API's built-in tools has its own fields.

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Items[Part] | str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    tools: Items[Tool] | Any = None

    def add_to(self, messages: list[Json], offered: OfferedTools) -> None:
        """Adds this item to a chat. The reasoning, text and tool call items of one turn merge into one message."""
        kind, extra = self.type or "message", self.model_extra or {}
        if kind in _NOT_STORED or (self.type is None and self.role is None and "id" in extra):
            raise ApiError(400, f"nothing is stored, so an item of the type {kind!r} cannot be read", parameter="input")
        if kind in ("additional_tools", "tool_search_output"):
            self._offer(offered)
        if kind == "message" and self.role != "assistant":
            if self.role is None or self.content is None:
                raise ApiError(400, "a message needs a role and content", parameter="input")
            messages.append({"role": self.role, "content": parts_for(self.role, self.content)})
        elif kind == "message":
            _turn(messages)["content"] += text_parts(self.content)
        elif kind == "reasoning":
            turn = _turn(messages)
            thoughts = [turn.get("reasoning_content"), *(part["text"] for part in text_parts(self.content))]
            turn["reasoning_content"] = "\n".join(filter(None, thoughts)) or None
        elif kind.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": self.call_id or "", "content": self._result()})
        elif kind in ("function_call", "custom_tool_call") or (kind.endswith("_call") and self.call_id):
            name = flat_name(self.name or kind.removesuffix("_call"), self.namespace)
            call = function_call(self.call_id or "", name, self._arguments())
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif kind.endswith("_call"):  # A hosted tool's call, with its result in it.
            _turn(messages)["content"] += text_parts(f"[{kind}] {self._as_text()}")
        elif kind != "additional_tools":
            messages.append({"role": "developer", "content": text_parts(f"[{kind}] {self._as_text()}")})

    def _offer(self, offered: OfferedTools) -> None:
        found = OfferedTools()
        for tool in _Tools.model_validate({"tools": self.tools}).tools or ():
            tool.add_to(found)
        offered.functions += [each for each in found.functions if each["function"]["name"] not in offered.origins]
        offered.origins |= found.origins
        offered.left_out += found.left_out

    def _arguments(self) -> Any:
        extra = self.model_extra or {}
        if self.type == "custom_tool_call":
            return {CUSTOM_INPUT: extra.get("input", "")}
        return extra.get("arguments", "") if self.type == "function_call" else self._shown()

    def _result(self) -> list[Json]:
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return result_parts(_Output.model_validate(self.model_extra or {}).output)
        if self.type == "computer_call_output" and isinstance(
            screenshot := (self.model_extra or {}).get("output"), dict
        ):
            return result_parts([Part.model_validate(screenshot)])
        return text_parts(self._as_text())

    def _shown(self) -> Json:
        fields = self.model_dump(exclude_none=True, exclude_defaults=True, warnings=False)
        return {name: value for name, value in fields.items() if name not in _NOT_SHOWN}

    def _as_text(self) -> str:
        return json.dumps(self._shown() | ({"name": self.name} if self.name else {}), ensure_ascii=False)


class _Tools(BaseModel):
    tools: Items[Tool] | None = None


class _Output(BaseModel):
    output: Items[Part] | str | None = None


def _turn(messages: list[Json]) -> Json:
    """Returns the chat's final assistant message, after appending an empty one if the chat ends otherwise."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]
