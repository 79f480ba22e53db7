"""The one kind of request that each API is translated to, and what each must do to answer it."""

import abc
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field

from ktiree.engine.generation import Generation
from ktiree.engine.replies import Reply
from ktiree.server.refusals import Json, RefusalError
from ktiree.text.codec import TextCodec
from ktiree.text.tools import ToolCall

MOST_CHOICES = 128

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


class Part(BaseModel):
    """Of a message's content."""

    type: str
    text: str | None = None


class Writer(abc.ABC):
    """Writes the answer to one request: whole, or as events from `begin`, `add` for each piece, and `end`."""

    names_events: ClassVar[bool]  # By their "type".

    def __init__(self, model_name: str, text: TextCodec, jobs: Sequence[Generation]) -> None:
        self.model_name, self.text, self.jobs = model_name, text, jobs
        self.created = int(time.time())

    @abc.abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    @abc.abstractmethod
    def begin(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def add(self, index: int, piece: Reply) -> Iterable[Event]: ...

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
    if others := [part.type for part in content or () if part.text is None]:
        raise RefusalError(400, f"content of the type {others[0]!r} is not supported; ktiree reads only text")
    return [{"type": "text", "text": part.text} for part in content or ()]


def only_functions(kind: str) -> RefusalError:
    return RefusalError(400, f"a tool of the type {kind!r} is not supported; offer only functions", parameter="tools")


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    """As chat templates expect one."""
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_json(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
