"""A loaded model's public interface."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.engine.decoder import Decoder
from ktiree.engine.generation import Statistics, generate_tokens
from ktiree.engine.text import Text
from ktiree.errors import ArgumentError
from ktiree.ops.sampling import Sampler
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.closing import Closing

DEFAULT_MAX_TOKENS = 1024


class Stream(Iterator[str]):
    """Generated text, in pieces of whole characters."""

    def __init__(self, pieces: Iterator[str], statistics: Statistics) -> None:
        self._pieces, self._statistics = pieces, statistics

    def __next__(self) -> str:
        return next(self._pieces)


class Model(Closing):
    """A language model, which `ktiree.load` makes.

    Sampling settings that are left out come from the model's `generation_config.json`. If that does
    not ask for sampling, and no setting is given, decoding is greedy, as it is with `temperature=0`.
    """

    def __init__(self, decoder: Decoder, text: Text, identity: str) -> None:
        self._decoder, self._text, self._identity = decoder, text, identity

    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stream: bool = False,
    ) -> Any:
        """The continuation of raw text: a string, or with `stream` an iterator of its pieces.

        A list of prompts gives a list, each as if it had been given alone.
        """
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        is_list = isinstance(prompt, list | tuple)
        if is_list and stream:
            raise ArgumentError("stream=True takes one prompt, not a list")
        encoded = [self._text.encode_prompt(each) for each in (prompt if is_list else [prompt])]
        streams = [self._stream(tokens, max_tokens, settings, continues_text=True) for tokens in encoded]
        results = streams if stream else ["".join(each) for each in streams]
        return results if is_list else results[0]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stream: bool = False,
    ) -> Any:
        """The assistant's reply to messages like `{"role": "user", "content": "Hi"}`, as `generate` gives it."""
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        reply = self._stream(self._text.encode_chat(messages), max_tokens, settings, continues_text=False)
        return reply if stream else "".join(reply)

    def logits(self, token_ids: Any) -> Array:
        """The float32 logits [T, vocabulary] that follow each of the tokens."""
        tokens = self._checked(arrays.integers("token_ids", token_ids, "T"))
        history = self._decoder.begin()
        try:
            return self._decoder.all_logits(history, tokens)
        finally:
            self._decoder.finish(history)

    def save_prompt(self, path: str | os.PathLike[str]) -> None:
        """Writes the KV cache of the last prompt and its reply to a file."""
        self._decoder.save(path, self._identity)

    def load_prompt(self, path: str | os.PathLike[str]) -> None:
        """Reads such a file. The next prompt is then only computed from where it differs from the saved one."""
        self._decoder.restore(path, self._identity)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        self._decoder.close()

    def _stream(self, prompt: list[int], max_tokens: int, settings: dict[str, Any], *, continues_text: bool) -> Stream:
        """Checks everything now, and leaves the work to the iterator."""
        self._checked(np.array(prompt))
        given = self._text.suggested_sampling | {key: value for key, value in settings.items() if value is not None}
        given.setdefault("temperature", 1.0 if given.keys() & {"top_k", "top_p"} else 0.0)
        sampler, statistics = Sampler(self._decoder.kernels, **settings | given), Statistics()
        limit = arguments.integer("max_tokens", max_tokens, 0)
        tokens = generate_tokens(self._decoder, prompt, sampler, limit, self._text.end_tokens, statistics)
        return Stream(self._text.decode(tokens, after=prompt if continues_text else ()), statistics)

    def _checked(self, tokens: Array) -> list[int]:
        vocabulary, context = self._decoder.architecture.vocabulary, self._decoder.context
        if len(tokens) > context:
            raise ArgumentError(f"there are {len(tokens)} tokens, and the context holds {context}; shorten the input")
        if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
            raise ArgumentError(f"the token id {unknown[0]} is outside the model's vocabulary of {vocabulary}")
        return list(tokens.tolist())
