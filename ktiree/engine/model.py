"""A loaded model's public interface."""

import contextlib
import numbers
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from ktiree.engine.batch import MAX_CONCURRENT, Batch
from ktiree.engine.generation import Generation, Scoring
from ktiree.engine.parts import ModelParts
from ktiree.engine.replies import ReplyReader
from ktiree.engine.settings import Prompt, generation_for
from ktiree.engine.stream import Stream
from ktiree.errors import ArgumentError, CheckpointError, ContextError, Error
from ktiree.kvcache.prefixes import common_length
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.closing import Closing
from ktiree.text.chats import Chat

_CHAT_SETTINGS = ("tools", "tool_choice", "allowed_tools", "template_args", "reasoning_budget")


class Settings(TypedDict, total=False):
    """The keywords of `generate` and `chat`, which docs/models.md explains. None selects the default."""

    max_tokens: int
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    banned_tokens: Collection[int] | None
    end_tokens: Collection[int] | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    cache_salt: str | None
    tools: Sequence[Any] | None
    tool_choice: str | None
    allowed_tools: Sequence[str] | None
    reasoning_budget: int | None
    parallel_tool_calls: bool | None
    template_args: Mapping[str, Any] | None
    draft: "Literal['mtp', 'lookup', 'mtp+lookup', 'off'] | Model | None"
    draft_tokens: int | None
    accept: str | None
    accept_window: int | None


class Model(Closing):
    """A language model, as returned by `ktiree.load`.

    Omitted sampling settings default to the model's `generation_config.json` or GGUF file. If that has none either,
    decoding is greedy, as with `temperature=0`.
    """

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[str | Sequence[int] | Mapping[str, Any]],
        *,
        stream: bool = False,
        details: bool = False,
        return_errors: bool = False,
        **settings: Unpack[Settings],
    ) -> Any:
        """Continues raw text or token ids. Returns a string or, with `stream`, an iterator over its pieces.

        A list of prompts runs as a batch and returns a list, with the same results as separate calls. An item may be
        a dict with a "prompt" or "messages", and settings of its own.

        Args:
            details: Returns each reply or piece as an object, with its `text`, `token_ids`, `finish_reason` and more.
            return_errors: Puts a rejected or failed prompt's exception in the list, and still runs the other prompts.
        """
        if not isinstance(prompt, list | tuple) or _is_token_ids(prompt):
            return self._reply(prompt, settings, stream, details)
        if stream:
            raise ArgumentError("stream=True takes one prompt, not a list")
        with batch_of(self._parts, prompt, settings, return_errors=return_errors) as batch:
            return [each if isinstance(each, Error) else _whole(each, details) for _, each in batch.in_order()]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        stream: bool = False,
        details: bool = False,
        **settings: Unpack[Settings],
    ) -> Any:
        """Returns the assistant's reply to messages like `{"role": "user", "content": "Hi"}`, as `generate` does.

        A message's content may be a list of parts, such as `{"type": "image", "image": file_bytes}` and
        `{"type": "text", "text": "What is this?"}`. With `details`, the reply's `reasoning` and `tool_calls` are
        separated from its `text`.
        """
        return self._reply({"messages": messages}, settings, stream, details)

    def tokenize(
        self,
        text_or_messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the token ids that `generate` would use for raw text, or that `chat` would use for messages."""
        if isinstance(text_or_messages, str):
            return self._parts.text.encode_prompt(text_or_messages)
        return self._parts.chats.encode(Chat.of(text_or_messages, tools, template_args)).tokens

    def detokenize(self, token_ids: Any) -> str:
        """Returns the text of token ids, with special tokens spelled out."""
        tokens = arrays.token_ids("token_ids", token_ids, self._parts.runner.model.vocab_size)
        return self._parts.text.tokenizer.decode(tokens)

    def logits(self, token_ids: Any) -> Array:
        """Returns the float32 next-token logits [T, vocabulary] at every position."""
        tokens = _checked(self._parts, arrays.integers("token_ids", token_ids, "T"))
        job = Scoring(tokens, self._parts.runner.model.vocab_size)
        self._parts.engine.run(job)
        return job.logits

    def save_prompt(self, path: str | os.PathLike[str]) -> None:
        """Writes the KV cache of the last prompt and its reply to a file."""
        self._parts.prompts.save(path)

    def load_prompt(self, path: str | os.PathLike[str]) -> None:
        """Reads a file from `save_prompt`. A later prompt is computed only from where it differs from the saved one."""
        self._parts.prompts.load(path)

    def lend_prompt(self) -> contextlib.AbstractContextManager[list[int]]:
        """Yields a ticket for the last prompt in a shared cache. Its blocks stay unchanged within `with`."""
        return self._parts.prompts.lend()

    def borrow_prompt(self, ticket: Any) -> contextlib.AbstractContextManager[None]:
        """Lets prompts reuse the prefix that another process has lent, without copying it, within `with`."""
        return self._parts.prompts.borrow(ticket)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        self._parts.engine.close()

    def _reply(self, request: object, settings: Mapping[str, Any], stream: bool, details: bool) -> Any:
        job = job_for(self._parts, request, settings, streams=bool(stream))
        if stream:
            return Stream(self._parts.engine, job, details=bool(details))
        self._parts.engine.run(job)
        return _whole(job, details)


def parts_of(model: Model) -> ModelParts:
    return model._parts


def job_for(model: ModelParts, request: object, settings: Mapping[str, Any], *, streams: bool = False) -> Generation:
    return generation_for(model, prompt_for(model, request, settings), streams=streams)


def prompt_for(model: ModelParts, request: object, settings: Mapping[str, Any]) -> Prompt:
    """Validates and tokenizes a request: a prompt, or a dict with a "prompt" or "messages" and any settings."""
    own: dict[str, Any] = dict(request) if isinstance(request, Mapping) else {"prompt": request}
    is_raw = "prompt" in own
    if is_raw == ("messages" in own):
        raise ArgumentError('a request needs either a "prompt" or "messages"')
    source = own.pop("prompt" if is_raw else "messages")
    given = {**settings, **{name: _whole_floats_as_ints(value) for name, value in own.items()}}
    if unknown := [name for name in given if name not in Settings.__annotations__]:
        raise ArgumentError(f"there is no setting {unknown[0]!r}; use one of: {', '.join(Settings.__annotations__)}")
    if isinstance(given.get("draft"), Model):
        given["draft"] = parts_of(given["draft"])
    if is_raw and (unused := [name for name in _CHAT_SETTINGS if given.get(name) is not None]):
        raise ArgumentError(f"{unused[0]} needs messages, since a prompt does not go through the chat template")
    if is_raw:
        return Prompt(_checked(model, source if _is_token_ids(source) else _encoded(model, source)), None, given)
    tokens, images = model.chats.encode(chat := Chat.with_settings(source, given), model.engine.context)
    tokens = _checked(model, _in_vocabulary(model, tokens))
    if images and (encoder := model.engine.images):
        encoder.tower.load()  # On this thread, so that compiling stalls no step.
    return Prompt(
        tokens, chat, given, tuple(_turn_ends(model, chat, tokens)) if model.runner.cache.states else (), images
    )


def _turn_ends(model: ModelParts, chat: Chat, tokens: list[int]) -> Iterator[int]:
    for successor in chat.likely_successors():
        with contextlib.suppress(ArgumentError, CheckpointError):
            yield common_length(tokens, model.chats.encode(successor).tokens)


def batch_of(model: ModelParts, requests: Sequence[Any], settings: Mapping[str, Any], *, return_errors: bool) -> Batch:
    """Validates the requests, and returns a batch that has not started yet."""
    outcomes: list[Generation | Error] = []
    for index, request in enumerate(requests):
        try:
            outcomes.append(job := job_for(model, request, settings))
            if job.guide and index >= MAX_CONCURRENT:
                job.guide.release()
        except Error as error:
            if not return_errors:
                raise type(error)(f"prompt {index}: {error}") from None
            outcomes.append(error.with_traceback(None))
    return Batch(model.engine, outcomes, return_errors=return_errors)


def _whole(job: Generation, details: bool) -> Any:
    return ReplyReader(job).rest() if details else job.text


def _is_token_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and all(isinstance(each, numbers.Integral) for each in prompt)
    return getattr(prompt, "ndim", 0) == 1 and len(prompt) > 0


def _encoded(model: ModelParts, text: object) -> list[int]:
    return _in_vocabulary(model, model.text.encode_prompt(text, model.engine.context) or model.text.empty_prompt())


def _in_vocabulary(model: ModelParts, tokens: list[int]) -> list[int]:
    if (highest := max(tokens)) >= (vocab_size := model.runner.model.vocab_size):
        raise CheckpointError(f"the model's tokenizer gives the id {highest}, but the model has {vocab_size} tokens")
    return tokens


def _checked(model: ModelParts, tokens: Any) -> list[int]:
    context = model.engine.context
    if len(tokens) > context:
        raise ContextError(f"there are {len(tokens)} tokens, and the context holds {context}; shorten the input")
    return arrays.token_ids("token_ids", tokens, model.runner.model.vocab_size)


def _whole_floats_as_ints(value: Any) -> Any:
    """Converts whole floats to integers, since JSON has one number type and many tools write 3 as 3.0."""
    if isinstance(value, list):
        return [int(each) if isinstance(each, float) and each.is_integer() else each for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
