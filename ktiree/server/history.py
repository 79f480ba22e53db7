"""From a chat as clients send it to one as the model's template expects it."""

import contextlib
import json
from typing import Any

from ktiree.server.refusals import Json
from ktiree.text import rewrites
from ktiree.text.codec import TextCodec
from ktiree.text.rewrites import Messages

_MAX_ENCODINGS = 3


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
    """Templates need an object. Clients also send its JSON, encoded once or twice, or as far as a cut-off reply got."""
    for _ in range(_MAX_ENCODINGS):
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments.strip() or "{}")
    return arguments if isinstance(arguments, dict) else {} if arguments is None else {"invalid_arguments": arguments}
