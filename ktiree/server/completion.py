"""The common request that every API is translated to, and the interface for writing each API's response."""

import abc
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple, TypeVar

from pydantic import Field

from ktiree.engine.generation import Generation
from ktiree.engine.replies import Reply
from ktiree.server.call_stream import CallStream
from ktiree.server.offered_tools import OfferedTools
from ktiree.server.refusals import ApiError, Json
from ktiree.text.codec import TextCodec

MAX_CHOICES = 128

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(max_length=2**15, fail_fast=True)]
_StopString = Annotated[str, Field(max_length=256)]  # The engine's thread looks for them after each token.
StopStrings = Annotated[list[_StopString], Field(max_length=64)] | _StopString | None

Event = Json | str  # The data of a server-sent event.


@dataclass(frozen=True)
class Completion:
    """A request in the engine's terms."""

    prompts: list[Json]  # Each has a "prompt" or "messages", as in `Model.generate`.
    settings: Json  # Keywords of `Model.generate`. None selects the default.
    copies: int = 1  # The number of choices for each prompt.
    scores_prompt: bool = False
    adds_special_tokens: bool = True  # Whether a raw prompt gets the BOS token.
    tools: OfferedTools = field(default_factory=OfferedTools)
    effort: str | None = None  # The reasoning effort, as the API names it.


class ResponseContext(NamedTuple):
    """The context that a writer needs besides the request's body."""

    model_name: str
    text: TextCodec
    tools: OfferedTools
    jobs: Sequence[Generation]


class Writer(abc.ABC):
    """Writes one response: whole, or as a stream of events from `begin`, `add` for each piece, and `end`."""

    names_events: ClassVar[bool]  # Whether each server-sent event is named after its "type".

    def __init__(self, response_context: ResponseContext) -> None:
        self.model_name, self.text, self.tools, self.jobs = response_context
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
        """Yields an empty event. Some clients reset their timeout only on a real event, and not on an SSE comment."""

    @abc.abstractmethod
    def end(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def failure(self, refusal: ApiError) -> Event:
        """Returns the error event that ends a stream in place of `end`."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
