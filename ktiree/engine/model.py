"""A loaded model's public interface."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from ktiree.engine import prompts
from ktiree.engine.decoder import Decoder
from ktiree.engine.generation import Generation, Scoring
from ktiree.engine.serving import Engine
from ktiree.engine.settings import Settings, generation_for
from ktiree.errors import ArgumentError, Error
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.closing import Closing
from ktiree.text.codec import TextCodec


class Stream(Iterator[str]):
    """Generated text, in pieces of whole characters."""

    def __init__(self, engine: Engine, job: Generation) -> None:
        self._pieces, self._statistics = _pieces(engine, job), job.statistics

    def __next__(self) -> str:
        return next(self._pieces)


class Model(Closing):
    """A language model, which `ktiree.load` makes.

    Sampling settings that are left out come from the model's `generation_config.json`. If that does
    not ask for sampling, and no setting is given, decoding is greedy, as it is with `temperature=0`.
    """

    def __init__(self, decoder: Decoder, text: TextCodec, identity: str, weights_file: Path) -> None:
        self._weights_file = weights_file
        self._decoder, self._engine, self._text, self._identity = decoder, Engine(decoder), text, identity

    def generate(
        self,
        prompt: str | Sequence[str | Mapping[str, Any]],
        *,
        stream: bool = False,
        return_errors: bool = False,
        **settings: Unpack[Settings],
    ) -> Any:
        """The continuation of raw text: a string, or with `stream` an iterator of its pieces.

        A list of prompts runs as a batch and gives a list, each as if it had been given alone. A dict in it has a
        "prompt" or "messages", and any settings of its own.

        Args:
            return_errors: A prompt of a list that is refused gives its exception, and the others still run.
        """
        if not isinstance(prompt, list | tuple):
            return self._reply(self._job(prompt, settings), stream)
        if stream:
            raise ArgumentError("stream=True takes one prompt, not a list")
        outcomes = self._in_batch(prompt, settings, return_errors=return_errors)
        return [each if isinstance(each, Error) else "".join(each.pieces) for each in outcomes]

    def chat(self, messages: Sequence[Mapping[str, Any]], *, stream: bool = False, **settings: Unpack[Settings]) -> Any:
        """The assistant's reply to messages like `{"role": "user", "content": "Hi"}`, as `generate` gives it."""
        return self._reply(self._job({"messages": messages}, settings), stream)

    def logits(self, token_ids: Any) -> Array:
        """The float32 logits [T, vocabulary] that follow each of the tokens."""
        job = Scoring(
            self._checked(arrays.integers("token_ids", token_ids, "T")), self._decoder.architecture.vocabulary
        )
        with self._engine.running([job]):
            self._engine.finish(job)
        return job.logits

    def save_prompt(self, path: str | os.PathLike[str]) -> None:
        """Writes the KV cache of the last prompt and its reply to a file."""
        prompts.save(self._engine, path, self._identity)

    def load_prompt(self, path: str | os.PathLike[str]) -> None:
        """Reads such a file. The next prompt is then only computed from where it differs from the saved one."""
        prompts.load(self._engine, path, self._identity)

    def lend_prompt(self) -> contextlib.AbstractContextManager[list[int]]:
        """Gives a ticket for the last prompt in a shared cache, whose blocks stay as they are within `with`."""
        return prompts.lend(self._engine, self._identity)

    def borrow_prompt(self, ticket: Any) -> contextlib.AbstractContextManager[None]:
        """Within `with`, prompts that begin like the lent one read it where it is."""
        return prompts.borrow(self._engine, ticket, self._identity)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        with self._engine.paused():
            self._decoder.close()

    def _reply(self, job: Generation, stream: bool) -> Any:
        reply = Stream(self._engine, job)
        return reply if stream else "".join(reply)

    def _in_batch(
        self, items: Sequence[Any], settings: Mapping[str, Any], *, return_errors: bool
    ) -> Iterator[Generation | Error]:
        """Yields each in order, as soon as it is done."""
        outcomes: list[Generation | Error] = []
        for index, item in enumerate(items):
            try:
                outcomes.append(self._job(item, settings))
            except Error as error:
                if not return_errors:
                    raise type(error)(f"prompt {index}: {error}") from None
                outcomes.append(error)
        with self._engine.running([each for each in outcomes if isinstance(each, Generation)]):
            for outcome in outcomes:
                if isinstance(outcome, Generation):
                    self._engine.finish(outcome)
                yield outcome

    def _job(self, item: object, settings: Mapping[str, Any]) -> Generation:
        own: dict[str, Any] = dict(item) if isinstance(item, Mapping) else {"prompt": item}
        if (is_raw := "prompt" in own) == ("messages" in own):
            raise ArgumentError('a request needs either a "prompt" or "messages"')
        tokens = self._text.encode_prompt(own.pop("prompt")) if is_raw else self._text.encode_chat(own.pop("messages"))
        return generation_for(
            self._engine, self._text, self._checked(tokens), {**settings, **own}, continues_text=is_raw
        )

    def _checked(self, tokens: Any) -> list[int]:
        if len(tokens) > (context := self._decoder.context):
            raise ArgumentError(f"there are {len(tokens)} tokens, and the context holds {context}; shorten the input")
        return arrays.token_ids("token_ids", tokens, self._decoder.architecture.vocabulary)


def _pieces(engine: Engine, job: Generation) -> Iterator[str]:
    """The job is paused while nobody waits for a piece."""
    with engine.running([job]):
        while not job.done or job.pieces:
            if job.pieces:
                job.wanted = False
                yield job.pieces.popleft()
            else:
                job.wanted = True
                engine.step(job)
