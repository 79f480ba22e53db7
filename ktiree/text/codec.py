"""Between text and tokens: a model's tokenizer, special tokens and suggested sampling."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.text.chat_template import ChatTemplate
from ktiree.text.streaming import StreamingDecoder
from ktiree.text.vocabulary import Vocabulary


class TextCodec:
    """Encodes prompts and chats, and makes streaming decoders."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._special_tokens = vocabulary.tokenizer, vocabulary.special_tokens
        self._template_source, self._generation = vocabulary.chat_template, vocabulary.generation
        ends = [*vocabulary.end_tokens, self._special_id("eos_token")]
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))

    @property
    def suggested_sampling(self) -> dict[str, Any]:
        """The settings that the model's makers suggest, if they suggest sampling at all."""
        if not self._generation.get("do_sample"):
            return {}
        given = {key: self._generation.get(key) for key in ("temperature", "top_k", "top_p")}
        return {"temperature": 1.0} | {key: value for key, value in given.items() if value is not None and value != -1}

    def encode_prompt(self, prompt: object) -> list[int]:
        if tokens := self._encode(prompt, add_special_tokens=True):
            return tokens
        if (beginning := self._special_id("bos_token")) is None:
            raise ArgumentError("the prompt is empty, and this model has no token to begin a text with")
        return [beginning]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if tokens := self._encode(self._template.render(messages), add_special_tokens=False):
            return tokens
        raise CheckpointError("the model's chat template made no text of these messages")

    def streaming_decoder(self, after: Sequence[int] = (), stop: Sequence[str] = ()) -> StreamingDecoder:
        return StreamingDecoder(self._required_tokenizer(), after, stop)

    def shares_tokens_with(self, other: "TextCodec") -> bool:
        return self._tokens_hash == other._tokens_hash

    @functools.cached_property
    def _tokens_hash(self) -> int:
        return hash(frozenset(self._required_tokenizer().get_vocab(with_added_tokens=False).items()))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise CheckpointError("this model has no chat template; continue raw text with generate(), or --raw")
        return ChatTemplate(self._template_source, self._special_tokens)

    def _encode(self, text: object, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise ArgumentError(f"a prompt must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self._required_tokenizer().encode(text, add_special_tokens=add_special_tokens).ids)

    def _special_id(self, name: str) -> Any:
        token = self._special_tokens.get(name)
        return self._tokenizer.token_to_id(token) if token and not isinstance(self._tokenizer, str) else None

    def _required_tokenizer(self) -> Any:
        if isinstance(self._tokenizer, str):
            raise CheckpointError(self._tokenizer)
        return self._tokenizer
