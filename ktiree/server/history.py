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


class Part(BaseModel):
    """One part of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None


def text_parts(content: Sequence[Part] | str | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    texts = [part.refusal if part.text is None else part.text for part in content or ()]
    if others := [part.type for part, text in zip(content or (), texts, strict=True) if text is None]:
        raise ApiError(400, f"content of the type {others[0]!r} is not supported; ktiree reads only text")
    return [{"type": "text", "text": text} for text in texts]


def result_parts(content: Sequence[Part] | str | None) -> list[Json]:
    """Returns a tool result as text parts. A note replaces an image or a file, so that the agent can go on."""
    if content is None or isinstance(content, str):
        return text_parts(content)
    note = "[{} left out: this model reads only text]"
    return [{"type": "text", "text": note.format(part.type) if part.text is None else part.text} for part in content]


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def for_template(messages: list[Json], text: TextCodec) -> Messages:
    """Puts the messages in the form that models are trained on. It also changes them in place."""
    for message in messages:
        if isinstance(content := message.get("content"), list) and len(content) < 2:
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
