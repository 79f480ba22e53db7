"""Renders a checkpoint's chat template, which is untrusted, in Jinja's sandbox."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ktiree.errors import ArgumentError, CheckpointError

# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")


class ChatTemplate:
    """Offers a template what transformers does."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
        except (jinja2.TemplateError, RecursionError) as error:
            raise CheckpointError(f"the model's chat template is not valid Jinja: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
            raise ArgumentError(
                'messages must be a list like [{"role": "user", "content": "Hi"}], with text as content'
            )
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except ArgumentError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise CheckpointError(f"the model's chat template failed: {error}") from None


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML.


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {reason}")


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
