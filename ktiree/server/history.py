"""Converts the messages that clients send to the form that chat templates expect."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from ktiree.server.refusals import ApiError, Json
from ktiree.text import rewrites
from ktiree.text.codec import TextCodec
from ktiree.text.rewrites import Messages

_MAX_ENCODINGS = 3
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")


class Part(BaseModel):
    """One part of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Json | str | None = None

    @property
    def is_image(self) -> bool:
        return self.type in _IMAGE_TYPES

    def plain(self) -> Json:
        """Returns it as a part of a chat, or raises if it is neither text nor an image."""
        if self.is_image:
            return {"type": "image_url", "image_url": self.image_url or ""}
        if (text := self.refusal if self.text is None else self.text) is None:
            raise ApiError(
                400, f"content of the type {self.type!r} is not supported; ktiree reads only text and images"
            )
        return {"type": "text", "text": text}


def message_parts(content: Sequence[Part] | str | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [part.plain() for part in content or ()]


def text_parts(content: Sequence[Part] | str | None) -> list[Json]:
    parts = message_parts(content)
    if any(part["type"] != "text" for part in parts):
        raise ApiError(400, "only a user's message or a tool's result can hold an image")
    return parts


def result_parts(content: Sequence[Part] | str | None) -> list[Json]:
    """Returns a tool result's parts. A note replaces a file, so that the agent can go on."""
    if content is None or isinstance(content, str):
        return text_parts(content)
    note = "[{} left out: this model reads no such content]"
    readable = (
        part if part.is_image or part.text is not None else Part(type="text", text=note.format(part.type))
        for part in content
    )
    return message_parts(list(readable))


def parts_for(role: str, content: Sequence[Part] | str | None) -> list[Json]:
    return {"tool": result_parts, "user": message_parts}.get(role, text_parts)(content)


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def for_template(messages: list[Json], text: TextCodec) -> Messages:
    """Puts the messages in the form that models are trained on. It also changes them in place."""
    for message in messages:
        if isinstance(content := message.get("content"), list) and [each["type"] for each in content] in ([], ["text"]):
            message["content"] = "".join(part["text"] for part in content)
        elif content is None and not message.get("tool_calls"):
            message["content"] = ""
        for call in message.get("tool_calls") or ():
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
    adapted = messages if text.template_has("developer") else rewrites.developer_as_system(messages)
    return rewrites.join_leading_instructions(rewrites.link_calls(adapted, text.reply_format.calls.call_id))


def _as_object(arguments: Any) -> Json:
    """Returns a call's arguments as an object. Clients also send JSON text, encoded once or twice, or truncated."""
    for _ in range(_MAX_ENCODINGS):
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments.strip() or "{}")
    return arguments if isinstance(arguments, dict) else {} if arguments is None else {"invalid_arguments": arguments}
