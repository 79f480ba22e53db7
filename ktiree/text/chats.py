"""Checks a chat's messages, tools and template arguments, and copies them as plain data."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.text.rewrites import INSTRUCTION_ROLES, REASONING_KEYS, Message, Messages, text_of
from ktiree.text.tokenizer import require_text
from ktiree.text.tools import Tool, ToolCall, tools_by_name

MAX_DEPTH = 64
MAX_IMAGES = 256
_IMAGE_ROLES = ("user", "tool")


@dataclass(frozen=True)
class Chat:
    """A chat's validated messages, tools and template arguments, as plain data."""

    messages: Messages
    tools: list[Any] | None
    template_args: Mapping[str, Any]
    images: Sequence[object] = ()  # As they were given. A part of the type "image" has the index of its own.

    @staticmethod
    def of(messages: object, tools: object = None, template_args: object = None) -> "Chat":
        images: list[object] = []
        given = messages if isinstance(messages, list | tuple) else ()
        copied = plain_data("messages", [_without_images(each, images) for each in given])
        if not (copied and all(map(_is_message, copied))):
            raise ArgumentError(
                'messages must be a list like [{"role": "user", "content": "Hi"}], '
                "with text, or parts of text and images, as content, and a list of dicts as any tool_calls"
            )
        arguments = plain_data("template_args", {} if template_args is None else template_args)
        if not isinstance(arguments, dict) or arguments.keys() & {"messages", "tools"}:
            raise ArgumentError("template_args must be a dict of the template's variables, without messages and tools")
        if (listed := plain_data("tools", tools)) is not None:
            tools_by_name(listed)
            listed = list(map(_wrapped, listed))
        return Chat(list(map(_as_templates_read_it, copied)), listed, arguments, images)

    @staticmethod
    def with_settings(messages: object, settings: Mapping[str, Any]) -> "Chat":
        """Builds a chat from generation settings. With a `tool_choice` of "none", the model is shown no tools."""
        tools = None if settings.get("tool_choice") == "none" else settings.get("tools")
        return Chat.of(messages, tools, settings.get("template_args"))

    def with_image_parts(self, part_for: Callable[[str, int], Mapping[str, Any]]) -> "Chat":
        """Replaces each image's part by `part_for` its message's role and its index."""

        def replaced(message: Message) -> Message:
            if not isinstance(content := message.get("content"), list):
                return message
            parts = [
                part_for(message["role"], part["image"]) if part.get("type") == "image" else part for part in content
            ]
            return {**message, "content": parts}

        return replace(self, messages=list(map(replaced, self.messages)))

    def likely_successors(self) -> list["Chat"]:
        """Returns the chats that are likely to follow this one: a new conversation, and a new question."""
        instructions = itertools.takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, self.messages)
        question, answer = ({"role": role, "content": "\N{REPLACEMENT CHARACTER}"} for role in ("user", "assistant"))
        arguments = {**self.template_args, "continue_final_message": False}
        return [
            Chat([*instructions, question], self.tools, arguments),
            Chat([*self.messages, answer, question], self.tools, arguments, self.images),
        ]

    def tools_by_name(self) -> dict[str, Tool]:
        return {} if self.tools is None else tools_by_name(self.tools)

    @property
    def continues(self) -> bool:
        """Tells whether the reply continues the last message."""
        return bool(self.template_args.get("continue_final_message"))


def plain_data(name: str, value: object) -> Any:
    """Returns a copy of a value that holds only JSON types."""
    try:
        text = json.dumps(value, default=_as_json, ensure_ascii=False)
        copy = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"{name} must hold plain data: {error}") from None
    require_text(text)
    level = [copy]
    for _ in range(MAX_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise ArgumentError(f"{name} may be nested at most {MAX_DEPTH} deep")
    return copy


def _without_images(message: object, images: list[object]) -> object:
    """Moves a message's images to the list, in transformers' form or OpenAI's, and leaves their indices."""
    if not (isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple)):
        return message
    parts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
            if message.get("role") not in _IMAGE_ROLES:
                raise ArgumentError(
                    f"only a user's message or a tool's result can hold an image, not {message.get('role')!r}"
                )
            if len(images) == MAX_IMAGES:
                raise ArgumentError(f"a chat may hold at most {MAX_IMAGES} images")
            image = next((part[key] for key in ("image", "image_url", "url") if key in part), None)
            images.append(image.get("url") if isinstance(image, Mapping) else image)
            part = {"type": "image", "image": len(images) - 1, "text": ""}
        parts.append(part)
    return {**message, "content": parts}


def _as_json(value: object) -> object:
    """Converts an object, such as a client library's tool call, to a dict, which templates read the same way."""
    if isinstance(value, ToolCall):
        return {"type": "function", "function": vars(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return vars(value) if hasattr(value, "__dict__") else str(value)


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(map(_is_call, calls)) and _is_id(message.get("tool_call_id"))):
        return False
    if isinstance(content := message.get("content"), list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(calls))


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function", call), dict) and _is_id(call.get("id"))


def _is_id(value: object) -> bool:
    return isinstance(value, str | int | None)


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a tool in OpenAI's "function" object, without which templates ignore it."""
    if "function" in tool:
        return tool if "type" in tool else {"type": "function", **tool}
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _as_templates_read_it(message: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that are None, and gives the reasoning each name that templates know it by."""
    message = {key: value for key, value in message.items() if value is not None}
    if reasonings := [message[key] for key in REASONING_KEYS if key in message]:
        message = {"thinking": reasonings[0], **message, "reasoning_content": reasonings[0]}
    if message.pop("is_error", False):  # No template shows that a call has failed.
        parts = content if isinstance(content := message.get("content"), list) else []
        if any(each.get("type") == "image" for each in parts):
            message["content"] = [{"type": "text", "text": "Error:"}, *parts]
        else:
            message["content"] = f"Error: {text_of(message)}"
    return message
