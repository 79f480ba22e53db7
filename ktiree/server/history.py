"""From a chat as clients send it to one as the model's template expects it."""

import contextlib
import json

from ktiree.server.refusals import Json
from ktiree.text import rewrites
from ktiree.text.codec import TextCodec
from ktiree.text.rewrites import Messages


def for_template(messages: list[Json], text: TextCodec) -> Messages:
    """Puts the messages in the form that models are trained on. It also changes them in place."""
    for message in messages:
        if isinstance(content := message.get("content"), list) and len(content) < 2:
            message["content"] = "".join(part["text"] for part in content)
        elif content is None and not message.get("tool_calls"):
            message["content"] = ""
        for call in message.get("tool_calls") or ():
            function = call["function"]
            if isinstance(function["arguments"], str):
                with contextlib.suppress(ValueError, RecursionError):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
    adapted = messages if text.template_has("developer") else rewrites.developer_as_system(messages)
    return rewrites.join_leading_instructions(rewrites.link_calls(adapted, text.reply_format.calls.call_id))
