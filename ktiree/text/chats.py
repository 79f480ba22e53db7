"""Checks a chat, and hands it to a template in a form that the template can read."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.text.chat_template import TemplateError, render_chat
from ktiree.text.markers import Messages
from ktiree.text.tokenizer import require_text
from ktiree.text.tools import Tool, ToolCall, tools_by_name

MOST_DEPTH = 64
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "7305918264"  # Digits pass through a template's filters unchanged.
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
# The messages before and after one of each role, in the shortest chat that templates accept.
_SURROUNDINGS: dict[str, tuple[Messages, Messages]] = {
    "system": ([], [_QUESTION]),
    "developer": ([], [_QUESTION]),
    "user": ([], []),
    "assistant": ([_QUESTION], [_QUESTION]),
    "tool": ([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


@dataclass(frozen=True)
class Chat:
    """Plain data, which has been checked."""

    messages: Messages
    tools: list[Any] | None
    template_args: Mapping[str, Any]

    @staticmethod
    def of(messages: object, tools: object = None, template_args: object = None) -> "Chat":
        copied = plain_data("messages", messages) if isinstance(messages, list | tuple) else None
        if not (copied and all(map(_is_message, copied))):
            raise ArgumentError(
                'messages must be a list like [{"role": "user", "content": "Hi"}], '
                "with text or parts of text as content"
            )
        arguments = plain_data("template_args", {} if template_args is None else template_args)
        if not isinstance(arguments, dict) or arguments.keys() & {"messages", "tools"}:
            raise ArgumentError("template_args must be a dict of the template's variables, without messages and tools")
        chat = Chat(list(map(_as_transformers_has_it, copied)), plain_data("tools", tools), arguments)
        chat.tools_by_name()
        return chat

    @staticmethod
    def with_settings(messages: object, settings: Mapping[str, Any]) -> "Chat":
        """A model that may call no tool is not told of any."""
        tools = None if settings.get("tool_choice") == "none" else settings.get("tools")
        return Chat.of(messages, tools, settings.get("template_args"))

    def tools_by_name(self) -> dict[str, Tool]:
        return {} if self.tools is None else tools_by_name(self.tools)

    @property
    def continues(self) -> bool:
        """The reply goes on with the last message."""
        return bool(self.template_args.get("continue_final_message"))


class ChatRenderer:
    """Renders as transformers does. Where that would fail, or would garble content in parts, it adapts the messages."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._reads_parts: dict[str, bool] = {}

    def render(self, chat: Chat) -> str:
        messages = [self._with_readable_parts(message) for message in chat.messages]
        if not chat.continues:
            return self._first_that_renders(replace(chat, messages=messages))
        last = messages[-1]
        messages[-1] = {**last, "content": joined_text(last.get("content", "")) + _PROBE}
        arguments = {**chat.template_args, "add_generation_prompt": False}
        text, probe, _ = self._first_that_renders(Chat(messages, chat.tools, arguments)).rpartition(_PROBE)
        if not probe:
            raise ArgumentError("the model's chat template leaves out the last message, so that cannot be continued")
        return text

    def _first_that_renders(self, chat: Chat) -> str:
        variables = {**self._special_tokens, **chat.template_args, "tools": chat.tools}
        try:
            return render_chat(self._source, variables, chat.messages)
        except (TemplateError, ArgumentError):
            for messages in _other_forms(chat.messages):
                with contextlib.suppress(TemplateError, ArgumentError):
                    return render_chat(self._source, variables, messages)
            raise

    def _with_readable_parts(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        role, content = message["role"], message.get("content")
        if not isinstance(content, list):
            return message
        if role in _SURROUNDINGS and role not in self._reads_parts:
            self._reads_parts[role] = self._probe_parts(role)
        return message if self._reads_parts.get(role) else {**message, "content": joined_text(content)}

    def _probe_parts(self, role: str) -> bool:
        """Many templates drop a list, or print it as Python or JSON would."""
        before, after = _SURROUNDINGS[role]
        parts = [{"type": "text", "text": _PROBE + each} for each in "12"]
        probe = {"role": role, "content": parts} | (
            {"tool_call_id": _CALL["id"], "name": "f"} if role == "tool" else {}
        )
        try:
            text = self._first_that_renders(Chat([*before, probe, *after], None, {}))
        except (CheckpointError, ArgumentError):
            return False
        is_printed = any(f"text{quote}: {quote}{_PROBE}" in text for quote in ("'", '"', '\\"'))
        return all(part["text"] in text for part in parts) and not is_printed


def plain_data(name: str, value: object) -> Any:
    """A copy that holds only what JSON can."""
    try:
        text = json.dumps(value, default=_as_json, ensure_ascii=False)
        copy = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"{name} must hold plain data: {error}") from None
    require_text(text)
    level = [copy]
    for _ in range(MOST_DEPTH):
        level = [
            inner
            for each in level
            if isinstance(each, dict | list)
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise ArgumentError(f"{name} may be nested at most {MOST_DEPTH} deep")
    return copy


def _as_json(value: object) -> object:
    """Templates read the attributes of objects, such as a client library's tool calls, as they read keys."""
    if isinstance(value, ToolCall):
        return {"type": "function", "function": vars(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return vars(value) if hasattr(value, "__dict__") else str(value)


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    if isinstance(content := message.get("content"), list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _as_transformers_has_it(message: dict[str, Any]) -> dict[str, Any]:
    """With no None, and its reasoning under each name that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if reasonings := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasonings[0], **message, "reasoning_content": reasonings[0]}
    return message


def joined_text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _other_forms(messages: Messages) -> Iterator[Messages]:
    """Templates differ in whether a call needs content beside it, and its arguments as an object or as JSON."""
    filled = [{**message, "content": message.get("content", "")} for message in messages]
    if filled != messages:
        yield filled
    # gpt-oss's refuses both text and reasoning beside a call, though its model writes that.
    shortened = [
        {key: value for key, value in message.items() if key not in _REASONING_KEYS} if message["content"] else message
        for message in filled
    ]
    if shortened != filled:
        yield shortened
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        converted = [
            {**message, "tool_calls": list(map(_converted, message["tool_calls"]))}
            if "tool_calls" in message
            else message
            for message in filled
        ]
        if converted != filled:
            yield converted


def _converted(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function["arguments"]
    arguments = json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
