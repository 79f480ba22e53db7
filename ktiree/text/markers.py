"""Prevents special-token injection: text from a user or a tool cannot forge the tokens that structure a chat."""

import functools
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken

from ktiree.text.chats import Chat
from ktiree.text.rewrites import REASONING_KEYS, Message
from ktiree.text.tokenizer import Tokenizer, any_marker

_TRUSTED_ROLES = ("system", "developer", "assistant")
_MAX_MARKER_LENGTH = 64  # Real markers are shorter.
# Templates look these up or compare with them, so they must reach the template as they are.
_STRUCTURAL_WORDS = {
    *("role", "content", "name", "id", "type", "text", "function", "arguments", "tool_calls", "tools"),
    *("user", "tool", "thinking", "reasoning", "description", "parameters", "properties"),
}


class Trusted(str):
    """Text of our own in an untrusted message, whose markers are genuine."""


class MarkerGuard:
    """Encodes a chat so that only its template and its trusted messages can spell a marker.

    Markers are the special tokens, and the added tokens that the template spells, such as `<tool_response>`. In
    untrusted text they are hidden from the template behind placeholders. Those that the rendered chat then has are
    genuine, and are renamed to aliases. A second tokenizer knows the markers only by their aliases.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._markers = {
            id: token
            for id, token in tokenizer.added_tokens.items()
            if token.content.strip() and (token.special or token.content in template_source)
        }
        self._spellings = spellings = sorted({token.content for token in self._markers.values()}, key=len, reverse=True)
        self._pattern = any_marker(tuple(spellings))
        self._starts = {each[:size] for each in spellings for size in range(1, min(len(each), _MAX_MARKER_LENGTH))}
        # A template that writes a key as a tag, such as `<key>` or `</key>`, would complete these to markers.
        self._ends = tuple({each[cut:] for each in spellings for cut in (1, 1 + each.startswith("</"))} - {""})
        self._insides = {each[:-1] for each in self._ends} - _STRUCTURAL_WORDS - {""}
        self._nonce = str(10**19 + secrets.randbelow(9 * 10**19))  # Digits pass through a template's filters unchanged.

    def encode(self, chat: Chat, render: Callable[[Chat], str], context: int | None, reserved: str = "") -> list[int]:
        """Renders and tokenizes a chat. Tools and template arguments are untrusted, as third parties may write them.

        So is any message that spells the `reserved` marker.
        """
        hidden: dict[str, int] = {}
        messages = [self._guarded(message, hidden, reserved) for message in chat.messages]
        arguments = {name: self._hide(value, hidden) for name, value in chat.template_args.items()}
        text = render(Chat(messages, self._hide(chat.tools, hidden), arguments))
        if not hidden:
            return self._tokenizer.encode(text, is_raw=False, context=context)
        originals = list(hidden)
        text = self._pattern.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(rf"{self._nonce}(\d+?){self._nonce}", lambda match: originals[int(match[1])], text)
        aliased, marker_ids = self._aliased
        tokens = []
        for token in aliased.encode(text, is_raw=False, context=context):
            if token in self._markers:  # Some tokenizers also have it as an ordinary piece.
                for character in self._markers[token].content:
                    tokens += aliased.encode(character, is_raw=False)
            else:
                tokens.append(marker_ids.get(token, token))
        return tokens

    def _guarded(self, message: Message, hidden: dict[str, int], reserved: str) -> Message:
        """Hides a message's markers, except in a trusted role's text. Tool call arguments may quote untrusted files."""
        is_trusted = message["role"] in _TRUSTED_ROLES and not (reserved and reserved in str(message))
        trusted = ("role", "content", *REASONING_KEYS) if is_trusted else ()
        others = self._hide({key: value for key, value in message.items() if key not in trusted}, hidden)
        return {key: value for key, value in message.items() if key in trusted} | dict(others)

    def _hide(self, value: Any, hidden: dict[str, int]) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key, hidden): self._hide(each, hidden) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(each, hidden) for each in value]
        if not isinstance(value, str) or isinstance(value, Trusted):
            return value

        def placeholder(original: str) -> str:
            return f"{self._nonce}{hidden.setdefault(original, len(hidden))}{self._nonce}"

        if self._normalizes_to_marker(value):
            placeholder("")  # There is nothing to hide from the template, but the second tokenizer is needed.
        text = self._pattern.sub(lambda match: placeholder(match[0]), value)
        start = len(text) - len(text.lstrip())
        if text.strip() in self._insides or text.startswith(self._ends, start):
            text = text[:start] + placeholder(text[start]) + text[start + 1 :]
        # What follows in the chat could complete a marker that the text ends with the start of.
        end = len(text.rstrip())
        for start in range(max(0, end - _MAX_MARKER_LENGTH), end):
            if text[start:end] in self._starts:
                return text[:start] + placeholder(text[start:end]) + text[end:]
        return text

    def _normalizes_to_marker(self, text: str) -> bool:
        normalizer = self._tokenizer.backend.normalizer
        if normalizer is None or not any(token.normalized for token in self._markers.values()):
            return False
        return bool(self._pattern.search(normalizer.normalize_str(self._pattern.sub("", text))))

    def _alias(self, spelling: str) -> str:
        return f"\U0010fffd{self._nonce[:8]}.{self._tokenizer.id_of(spelling)}\U0010fffd"

    @functools.cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """Returns the second tokenizer, and the marker's id for each alias's id. Building it can take a second."""
        copy = Tokenizer.from_json(self._tokenizer.to_json(), "the model's tokenizer")
        copy.backend.add_special_tokens([AddedToken(each, special=True) for each in self._spellings])
        copy.backend.encode_special_tokens = True  # As ordinary text.
        aliases = {
            id: AddedToken(self._alias(old.content), lstrip=old.lstrip, rstrip=old.rstrip, normalized=old.normalized)
            for id, old in self._markers.items()
        }
        copy.backend.add_tokens(list(aliases.values()))
        return copy, {copy.id_of(alias.content): id for id, alias in aliases.items()}
