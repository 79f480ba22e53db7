"""Between text and tokens: a model's tokenizer, special tokens and suggested sampling."""

import functools
from collections.abc import Sequence
from typing import Any

from ktiree import arguments
from ktiree.errors import ArgumentError, CheckpointError, warn
from ktiree.text.chat_template import checked_messages, render_chat
from ktiree.text.markers import MarkerGuard
from ktiree.text.streaming import StreamingDecoder
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.vocabulary import ADDED_TURN_ENDS, TURN_ENDS, Vocabulary

_SUGGESTIBLE = {"temperature": (0, 1e6), "top_k": (0, 2**31 - 1), "top_p": (0, 1), "min_p": (0, 1)}
_PENALTIES = {"repetition_penalty": (1e-3, 1e3), "frequency_penalty": (-1e6, 1e6), "presence_penalty": (-1e6, 1e6)}


class TextCodec:
    """Encodes prompts and chats, and makes streaming decoders."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._vocabulary.tokenizer, str):
            raise CheckpointError(self._vocabulary.tokenizer)
        return self._vocabulary.tokenizer

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those that the files list, and those that are known by name."""
        id_of = self.tokenizer.id_of
        names = set(TURN_ENDS)
        names |= {name for name in ADDED_TURN_ENDS if id_of(name) in self.tokenizer.added_tokens}
        if id_of("<|return|>") is not None:
            names.remove("<|end|>")  # In gpt-oss's format it ends one of a turn's messages.
        ends = [*self._vocabulary.end_tokens, self._special_id("eos_token"), *map(id_of, names)]
        return frozenset(token for token in ends if isinstance(token, int))

    @property
    def message_ends(self) -> frozenset[int]:
        """The tokens that follow a message in a chat. There are none without a tokenizer."""
        if isinstance(self._vocabulary.tokenizer, str):
            return frozenset()
        return self.end_tokens | {token for token in map(self.tokenizer.id_of, TURN_ENDS) if token is not None}

    @functools.cached_property
    def suggested_sampling(self) -> dict[str, Any]:
        """The settings that the model's makers suggest. Penalties apply to greedy decoding too."""
        generation = self._vocabulary.generation
        samples = bool(generation.get("do_sample"))
        settings: dict[str, Any] = {"temperature": 1.0} if samples else {}
        for name, bounds in (_SUGGESTIBLE | _PENALTIES if samples else _PENALTIES).items():
            if generation.get(name) in (None, -1):
                continue
            try:
                value = arguments.real(name, generation[name], *bounds)
                settings[name] = int(value) if name == "top_k" else value
            except ArgumentError as error:
                warn(f"a setting that the model suggests is ignored: {error}")
        return settings

    def encode_prompt(self, prompt: object, context: int | None = None) -> list[int]:
        """Special tokens are parsed. `context` lets a text that is far too long be refused sooner."""
        if not isinstance(prompt, str):
            raise ArgumentError(f"a prompt must be a string, not {type(prompt).__name__}")
        return self.tokenizer.encode(prompt, is_raw=True, context=context)

    def empty_prompt(self) -> list[int]:
        if (beginning := self._special_id("bos_token")) is None:
            raise ArgumentError("the prompt is empty, and this model has no token to begin a text with")
        return [beginning]

    def encode_chat(self, messages: object, context: int | None = None) -> list[int]:
        """In user and tool messages, what spells a special token stays text."""
        render = functools.partial(render_chat, self._template_source, self._vocabulary.special_tokens)
        if tokens := self._guard.encode(checked_messages(messages), render, context):
            return tokens
        raise CheckpointError("the model's chat template made no text of these messages")

    def streaming_decoder(self, after: Sequence[int] = (), stop: Sequence[str] = ()) -> StreamingDecoder:
        begins_text = list(after[:2]) == [self._special_id("bos_token")]
        return StreamingDecoder(self.tokenizer, () if begins_text else after, stop)

    def shares_tokens_with(self, other: "TextCodec") -> bool:
        return self._tokens_hash == other._tokens_hash

    @functools.cached_property
    def _tokens_hash(self) -> int:
        return hash(frozenset(self.tokenizer.backend.get_vocab(with_added_tokens=False).items()))

    @functools.cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self.tokenizer, self._template_source)

    @property
    def _template_source(self) -> str:
        if self._vocabulary.chat_template is None:
            raise CheckpointError("this model has no chat template; continue raw text with generate(), or --raw")
        return self._vocabulary.chat_template

    def _special_id(self, role: str) -> int | None:
        spelling = self._vocabulary.special_tokens.get(role)
        return self.tokenizer.id_of(spelling) if spelling else None
