"""Renders a chat with a model's chat template, making sure that all of its text reaches the model.

Templates silently drop messages that they do not expect. So the renderer probes the template with short example chats,
rewrites what it would lose, and finally checks the chat's outline: a copy in which a numbered tag replaces each text.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ktiree.errors import ArgumentError
from ktiree.text import rewrites
from ktiree.text.chat_template import TemplateError, render_chat
from ktiree.text.chats import Chat
from ktiree.text.reply_formats import format_of
from ktiree.text.rewrites import INSTRUCTION_ROLES, REASONING_KEYS, Message, Messages, joined_text, text_of

Rewrite = Callable[[Messages], Messages]

_TAG = "7305918264"  # Digits pass through a template's filters unchanged.
_NUMBERED_TAG = re.compile(rf"{_TAG}(\d{{7}})")
_TOOL_NUMBER = 10**7 - 1
_TOOL = {
    "type": "function",
    "function": {
        "name": f"f{_TAG}{_TOOL_NUMBER}",
        "description": "?",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "a"}},
            "required": ["a"],
        },
    },
}
_PROBE_CACHE_SIZE = 256  # Cached probe results. They depend on each request's template arguments.


def _example(*roles: str) -> Messages:
    """Builds an example chat from roles. "call" is an assistant's tool call, and "text+call" has text beside it."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for role in roles:
        if count := role.count("call"):
            unanswered = [f"{len(messages) * 10 + each:09}" for each in range(count)]
            function = {"name": "f", "arguments": {"a": "?"}}
            calls = [{"id": id, "type": "function", "function": function} for id in unanswered]
            messages.append({"role": "assistant", "tool_calls": calls} | ({"content": "?"} if "text" in role else {}))
        elif role == "tool":
            id = unanswered.pop(0) if unanswered else "0" * 9
            messages.append({"role": role, "content": "?", "tool_call_id": id, "name": "f"})
        else:
            messages.append({"role": role, "content": "?"})
    return messages


class _Pattern(NamedTuple):
    """A way of arranging messages that some templates lose or refuse, with the rewrites to try on it in order."""

    example: Messages
    rewrites: tuple[Rewrite, ...]


_TEXT_BESIDE_CALLS = rewrites.text_before_calls, rewrites.text_of_calls_into_results
# A rewrite may produce the patterns after its own.
_PATTERNS = [
    _Pattern(_example("developer", "user", "developer"), (rewrites.developer_as_system,)),
    _Pattern(_example("system", "system", "user"), (rewrites.join_leading_instructions,)),
    _Pattern(_example("system", "developer", "user"), (rewrites.join_leading_instructions,)),
    _Pattern(
        _example("user", "system", "assistant", "system", "user", "call", "tool", "system"),
        (rewrites.fold_later_instructions,),
    ),
    _Pattern(_example("system", "user"), (rewrites.leading_instructions_as_user,)),
    _Pattern(_example("system", "user", "call", "tool"), (rewrites.leading_instructions_as_user_in_a_tool_loop,)),
    _Pattern(_example("user", "call", "tool", "assistant", "user"), (rewrites.calls_as_text,)),
    _Pattern(_example("user", "assistant", "tool", "tool"), (rewrites.orphan_results_as_user,)),
    _Pattern(_example("user", "call+call", "tool", "tool"), (rewrites.one_call_per_message,)),
    _Pattern(_example("user", "text+call", "tool"), _TEXT_BESIDE_CALLS),
    _Pattern(
        _example("user", "text+call", "tool", "assistant", "user"),
        (rewrites.text_before_calls_of_answered_turns, *_TEXT_BESIDE_CALLS),
    ),
    _Pattern(_example("assistant", "user"), (rewrites.begin_with_user,)),
    _Pattern(_example("user", "user", "assistant", "assistant", "user"), (rewrites.join_equal_roles,)),
]
# The shortest chat that templates accept with a message of each role, and that message's place in it.
_WITH_ROLE = {
    "system": (_example("system", "user"), 0),
    "developer": (_example("developer", "user"), 0),
    "user": (_example("user"), 0),
    "assistant": (_example("user", "assistant", "user"), 1),
    "tool": (_example("user", "call", "tool"), 2),
}


class ChatRenderer:
    """Renders as transformers does, unless that would fail or lose some of the chat's text."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._id_format = format_of(source).calls.call_id
        self._rewrite_for = functools.lru_cache(_PROBE_CACHE_SIZE)(self._find_rewrite)
        self._tags_shown = functools.lru_cache(_PROBE_CACHE_SIZE)(self._render_outline)
        self._reads_parts = functools.cache(self._probe_parts)

    def render(self, chat: Chat) -> str:
        variables = json.dumps({**chat.template_args, "tools": [_TOOL] if chat.tools else chat.tools})
        messages = self._rewritten(chat.messages, 0, variables)
        if self._id_format and any("tool_calls" in each for each in messages) and not self._shows_names_of_calls:
            messages = rewrites.link_calls(messages, self._id_format)
        messages = [self._with_readable_parts(message) for message in messages]
        if chat.continues:
            text = self._continued(Chat(messages, chat.tools, chat.template_args))
        else:
            text = self._first_that_renders(messages, {**chat.template_args, "tools": chat.tools})
        self._require_all_shown(messages, bool(chat.tools), variables)
        return text

    def _continued(self, chat: Chat) -> str:
        *earlier, last = chat.messages
        messages = [*earlier, {**last, "content": text_of(last) + _TAG}]
        variables = {**chat.template_args, "add_generation_prompt": False, "tools": chat.tools}
        text, tag, _ = self._first_that_renders(messages, variables).rpartition(_TAG)
        if not tag:
            raise ArgumentError("the model's chat template leaves out the last message, so that cannot be continued")
        return text

    def _rewritten(self, messages: Messages, first_pattern: int, variables: str) -> Messages:
        for index, pattern in enumerate(_PATTERNS[first_pattern:], first_pattern):
            is_present = any(rewrite(messages) != messages for rewrite in pattern.rewrites)
            if is_present and (rewrite := self._rewrite_for(index, variables)):
                messages = rewrite(messages)
        return messages

    def _find_rewrite(self, index: int, variables: str) -> Rewrite | None:
        """Returns the first rewrite that makes the template show a pattern's example, or None if none is needed."""
        example, candidates = _PATTERNS[index]
        for rewrite in (None, *candidates):
            outline, owners = _outline(self._rewritten(rewrite(example) if rewrite else example, index + 1, variables))
            shown = self._tags_shown(json.dumps(outline), variables)
            if shown is not None and _is_complete(shown, owners):
                return rewrite
        return None

    def _require_all_shown(self, messages: Messages, has_tools: bool, variables: str) -> None:
        outline, owners = _outline(messages)
        if (shown := self._tags_shown(json.dumps(outline), variables)) is None:
            return  # The template takes the chat, and so refuses the outline only for the tags in it.
        if has_tools and _TOOL_NUMBER not in shown:
            raise ArgumentError(
                "the model's chat template has no place for tools; leave them out, or use a template that shows them"
            )
        if lost := [owner for number, owner in enumerate(owners) if number not in shown]:
            raise ArgumentError(f"the model's chat template would leave out a message of the role {lost[0]!r}")

    def _render_outline(self, outline: str, variables: str) -> dict[int, None] | None:
        """Returns the numbers of the tags that the template shows, in order, or None if it refuses the outline."""
        try:
            text = self._first_that_renders(json.loads(outline), json.loads(variables))
        except (TemplateError, ArgumentError):
            return None
        return dict.fromkeys(map(int, _NUMBERED_TAG.findall(text)))

    def _first_that_renders(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        variables = {**self._special_tokens, **variables}
        try:
            return render_chat(self._source, variables, messages)
        except (TemplateError, ArgumentError):
            for other in _other_forms(messages):
                with contextlib.suppress(TemplateError, ArgumentError):
                    return render_chat(self._source, variables, other)
            raise

    @functools.cached_property
    def _shows_names_of_calls(self) -> bool:
        """Tells whether the template shows a call's tool name. Kimi's shows only the id, which must then hold it."""
        question, answer = _example("user", "call")
        call = {**answer["tool_calls"][0], "function": {"name": _TAG, "arguments": {}}}
        with contextlib.suppress(TemplateError, ArgumentError):
            return _TAG in self._first_that_renders([question, {**answer, "tool_calls": [call]}], {})
        return True

    def _with_readable_parts(self, message: Message) -> Message:
        role, content = message["role"], message.get("content")
        if not isinstance(content, list) or (role in _WITH_ROLE and self._reads_parts(role)):
            return message
        return {**message, "content": joined_text(content)}

    def _probe_parts(self, role: str) -> bool:
        """Tells whether a role's content may be a list. Many templates drop one, or print its Python or JSON."""
        example, place = _WITH_ROLE[role]
        parts = [{"type": "text", "text": _TAG + each} for each in "12"]
        messages = [*example[:place], {**example[place], "content": parts}, *example[place + 1 :]]
        try:
            text = self._first_that_renders(messages, {})
        except (TemplateError, ArgumentError):
            return False
        is_printed = any(f"text{quote}: {quote}{_TAG}" in text for quote in ("'", '"', '\\"'))
        return all(part["text"] in text for part in parts) and not is_printed


def _outline(messages: Messages) -> tuple[Messages, list[str]]:
    """Returns the chat with a numbered tag for each text and for each call's arguments, and the role of each tag."""
    owners: list[str] = []

    def tag(role: str) -> str:
        owners.append(role)
        return f"{_TAG}{len(owners) - 1:07}"

    def outlined_call(call: Message, role: str) -> Message:
        arguments: Any = {"a": tag(role)}
        if isinstance(call.get("function", call).get("arguments"), str):
            arguments = json.dumps(arguments)
        function = {"name": "f", "arguments": arguments}
        return {**call, "function": function} if "function" in call else {**call, **function}

    outline = []
    for message in messages:
        role, own = message["role"], {key: "?" for key in REASONING_KEYS if message.get(key)}
        if text_of(message):
            own["content"] = tag(role)
        calls = [outlined_call(call, role) for call in message.get("tool_calls") or ()]
        outline.append({**message, **own} | ({"tool_calls": calls} if calls else {}))
    return outline, owners


def _is_complete(shown: Mapping[int, None], owners: list[str]) -> bool:
    """Tells whether all tags are shown, and no instruction from mid-chat has moved to the start."""
    first_turn = len(list(itertools.takewhile(INSTRUCTION_ROLES.__contains__, owners)))
    later = [number for number in shown if first_turn <= number < len(owners)]
    return all(number in shown for number in range(len(owners))) and owners[later[0]] not in INSTRUCTION_ROLES


def _other_forms(messages: Messages) -> Iterator[Messages]:
    """Yields variants to retry with. Templates differ in needing content, reasoning, or arguments as JSON text."""
    filled = [{**message, "content": message.get("content", "")} for message in messages]
    if filled != messages:
        yield filled
    if (merged := list(map(_with_reasoning_as_text, filled))) != filled:
        yield merged
    reasoned = [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in filled]
    if reasoned != filled:
        yield reasoned
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if (converted := list(map(_with_converted_calls, filled))) != filled:
            yield converted


def _with_reasoning_as_text(message: Message) -> Message:
    """Merges the reasoning beside a tool call into its text, since gpt-oss's template refuses to have both."""
    if not (message.get("tool_calls") and message.get("reasoning_content") and text_of(message)):
        return message
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return {**others, "content": f"{message['reasoning_content']}\n\n{text_of(message)}"}


def _with_converted_calls(message: Message) -> Message:
    """Converts each call's arguments from an object to JSON text, or the other way round."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = function["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message
