"""Renders a checkpoint's chat template, which is untrusted, in the sandbox process."""

from collections.abc import Mapping
from typing import Any

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.text.rewrites import Messages
from ktiree.text.sandbox import Sandbox
from ktiree.text.tokenizer import MAX_TEXT_BYTES

# Limits on CPU time. Some real templates scan the whole chat for each message.
_SECONDS, _SECONDS_PER_MESSAGE, _MAX_SECONDS = 3, 0.01, 15
_MANY_MESSAGES = 1000
_sandbox, _sandbox_for_long_chats = Sandbox(), Sandbox()  # So that a chat which takes seconds holds up no short one.


class TemplateError(CheckpointError):
    """The template raised an error, within its limits."""


def render_chat(source: str, variables: Mapping[str, Any], messages: Messages) -> str:
    """Returns the prompt for the assistant's next turn. `variables` holds the special tokens and any others."""
    seconds = min(_SECONDS + _SECONDS_PER_MESSAGE * len(messages), _MAX_SECONDS)
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **variables, "messages": messages}
    sandbox = _sandbox if len(messages) < _MANY_MESSAGES else _sandbox_for_long_chats
    kind, text = sandbox.ask("render", seconds, source=source, variables=variables, longest=MAX_TEXT_BYTES)
    if kind == "timed out":
        raise CheckpointError(f"the model's chat template runs longer than the limit of {seconds:.0f} seconds")
    if kind == "crashed":
        raise CheckpointError("the model's chat template overflows the stack or the memory")
    if kind == "refused":
        raise ArgumentError(f"the model's chat template refuses these messages: {text}")
    if kind == "failed":
        raise TemplateError(f"the model's chat template {text}")
    return text


def with_tool_template(default: object, for_tools: object) -> str | None:
    """Returns one template that switches between a model's default template and its tool-use template, if any."""
    if not (isinstance(default, str) and isinstance(for_tools, str)):
        return default if isinstance(default, str) else None
    first, second = (source.removesuffix("\n") for source in (for_tools, default))  # As Jinja does to a template.
    return "{% if tools is not none +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"
