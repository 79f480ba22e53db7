"""From a chat as clients send it to one as the model's template expects it."""

import contextlib
import itertools
import json
from typing import Any

from ktiree.server.refusals import Json
from ktiree.text.chats import joined_text
from ktiree.text.codec import TextCodec


def for_template(messages: list[Json], text: TextCodec) -> list[Json]:
    """Changes the messages in place too."""
    for message in messages:
        if message["role"] == "developer" and not text.template_has("developer"):
            message["role"] = "system"
        if isinstance(content := message.get("content"), list) and len(content) < 2:
            message["content"] = "".join(part["text"] for part in content)
        elif content is None and not message.get("tool_calls"):
            message["content"] = ""
    _link_calls(messages, text.reply_format.calls.call_id)
    # Many templates take only one, and only at the start.
    instructions = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if len(instructions) < 2:
        return messages
    joined = "\n\n".join(joined_text(message["content"]) for message in instructions)
    return [{"role": instructions[0]["role"], "content": joined}, *messages[len(instructions) :]]


def _link_calls(messages: list[Json], spelling: str | None) -> None:
    """Calls get their arguments as objects and ids that the template accepts, and results the names of their tools."""
    calls: dict[Any, Json] = {}
    indices = itertools.count()
    for message in messages:
        for call in message.get("tool_calls") or ():
            function = call["function"]
            calls[call["id"]] = call
            if isinstance(function["arguments"], str):
                with contextlib.suppress(ValueError, RecursionError):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
            if spelling:
                call["id"] = spelling.format(name=function["name"], index=next(indices))
        if message["role"] == "tool" and (answered := calls.get(message.get("tool_call_id"))):
            message |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
