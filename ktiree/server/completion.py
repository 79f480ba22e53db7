"""The one kind of request that each API is translated to, and what each must do to answer it."""

import abc
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from ktiree.engine.generation import Generation
from ktiree.engine.replies import Reply
from ktiree.server.call_stream import CallStream
from ktiree.server.offered_tools import OfferedTools
from ktiree.server.refusals import Json, RefusalError
from ktiree.text.codec import TextCodec

MAX_CHOICES = 128

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(max_length=2**15, fail_fast=True)]
_StopString = Annotated[str, Field(max_length=256)]  # The engine's thread looks for them after each token.
StopStrings = Annotated[list[_StopString], Field(max_length=64)] | _StopString | None

Event = Json | str  # Its data.


@dataclass(frozen=True)
class Completion:
    """Attributes:
    prompts: Each has a "prompt" or "messages", as in `Model.generate`.
    settings: Its keywords. None leaves one to the model.
    copies: Of each prompt.
    adds_special_tokens: A raw prompt gets the tokens with which the model's texts begin.
    """

    prompts: list[Json]
    settings: Json
    copies: int = 1
    scores_prompt: bool = False
    adds_special_tokens: bool = True
    tools: OfferedTools = field(default_factory=OfferedTools)
    effort: str | None = None  # Of reasoning, by the API's name for it.


class Part(BaseModel):
    """Of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None


class Answering(NamedTuple):
    """What a writer needs besides the request's body."""

    model_name: str
    text: TextCodec
    tools: OfferedTools
    jobs: Sequence[Generation]


class Writer(abc.ABC):
    """Writes the answer to one request: whole, or as events from `begin`, `add` for each piece, and `end`."""

    names_events: ClassVar[bool]  # By their "type".

    def __init__(self, answering: Answering) -> None:
        self.model_name, self.text, self.tools, self.jobs = answering
        self.calls = [CallStream(job.parser) for job in self.jobs]
        self.created = int(time.time())

    @abc.abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    @abc.abstractmethod
    def begin(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def add(self, index: int, piece: Reply) -> Iterable[Event]: ...

    @abc.abstractmethod
    def keep_alive(self) -> Iterable[Event]:
        """An event that adds nothing. Some clients count only real events against their timeout, and no comments."""

    @abc.abstractmethod
    def end(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def failure(self, refusal: RefusalError) -> Event:
        """What ends a stream in place of `end`."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def text_parts(content: Sequence[Part] | str | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    texts = [part.refusal if part.text is None else part.text for part in content or ()]
    if others := [part.type for part, text in zip(content or (), texts, strict=True) if text is None]:
        raise RefusalError(400, f"content of the type {others[0]!r} is not supported; ktiree reads only text")
    return [{"type": "text", "text": text} for text in texts]


def result_parts(content: Sequence[Part] | str | None) -> list[Json]:
    """As `text_parts`, for a tool's result. A note stands for what is not text, so that the agent can go on."""
    if not isinstance(content, Sequence) or isinstance(content, str):
        return text_parts(content)
    texts = (
        f"[{part.type} left out: this model reads only text]" if part.text is None else part.text for part in content
    )
    return [{"type": "text", "text": text} for text in texts]


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
