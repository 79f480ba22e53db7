"""`/v1/chat/completions`, of OpenAI's API."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from ktiree.engine.generation import Generation
from ktiree.engine.replies import Reply
from ktiree.server.body import BodyWithMessages
from ktiree.server.choices import ChoicesBody, ChoicesWriter, described_logprobs
from ktiree.server.completion import (
    Completion,
    Event,
    Items,
    Part,
    Writer,
    arguments_json,
    function_call,
    function_tool,
    new_id,
    only_functions,
    text_parts,
)
from ktiree.server.refusals import Json, RefusalError
from ktiree.server.unsupported import Unsupported
from ktiree.text.codec import TextCodec

_ROLES = ("system", "developer", "user", "assistant", "tool")


class _Function(BaseModel):
    name: str
    arguments: Json | str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Tool(BaseModel):
    type: str = "function"
    function: _Function | None = None

    def checked(self) -> _Function:
        if self.type != "function":
            raise only_functions(self.type)
        if self.function is None:
            raise RefusalError(400, 'a tool needs a "function" with its name', parameter="tools")
        return self.function


class _Message(BaseModel):
    role: str
    content: Items[Part] | str | None = None
    name: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None  # The older form of a call.
    is_error: bool | None = None

    def plain(self) -> Json:
        if self.role not in _ROLES:
            raise RefusalError(
                400, f"a role must be one of {', '.join(_ROLES)}, not {self.role!r}", parameter="messages"
            )
        if self.content is None and self.role != "assistant":
            raise RefusalError(400, f"a {self.role} message needs content", parameter="messages")
        message = self.model_dump(exclude={"content", "tool_calls", "refusal", "function_call"}, exclude_none=True)
        older = [_Call(function=self.function_call)] if self.function_call else []
        if calls := [*(self.tool_calls or ()), *older]:
            message["tool_calls"] = [
                function_call(each.id, each.function.name, each.function.arguments) for each in calls
            ]
        parts = [*text_parts(self.content), *text_parts(self.refusal)]
        return message | {"content": None if self.content is None and not parts else parts}


class ChatBody(ChoicesBody, BodyWithMessages):
    unsupported: ClassVar = BodyWithMessages.unsupported | {
        "functions": Unsupported("use tools"),
        "function_call": Unsupported("use tool_choice", ("none", "auto")),
        "audio": Unsupported("ktiree writes only text"),
        "modalities": Unsupported("ktiree writes only text", ([], ["text"])),
        "web_search_options": Unsupported("offer a function that searches", ()),
    }

    messages: Items[_Message]
    tools: Items[_Tool] | None = None
    tool_choice: _Tool | str | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None

    def completion(self) -> Completion:
        functions = [tool.checked() for tool in self.tools or ()]
        choice = self.tool_choice
        settings: dict[str, Any] = {
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "tools": [function_tool(each.name, each.description, each.parameters, each.strict) for each in functions]
            or None,
            "tool_choice": choice.checked().name if isinstance(choice, _Tool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": self.template_args(None, self.reasoning_effort),
        }
        messages = [message.plain() for message in self.messages]
        return Completion([{"messages": messages}], self.settings() | settings, self.n or 1)

    def writer(self, model_name: str, text: TextCodec, jobs: Sequence[Generation]) -> Writer:
        return _ChatWriter(self, model_name, text, jobs)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def choice(self, index: int, reply: Reply) -> Json:
        message = {"role": "assistant", "content": None if reply.tool_calls else "", "refusal": None} | _parts(reply)
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def begin(self) -> Iterable[Event]:
        for index in range(len(self.jobs)):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def add(self, index: int, piece: Reply) -> Iterable[Event]:
        if (delta := _parts(piece)) or piece.logprobs:
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            yield self._delta(index, delta, self._logprobs(piece))
        if piece.finish_reason:
            yield self._delta(index, {}, reason=piece.finish_reason)

    def _delta(self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return self.chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason})

    def _logprobs(self, reply: Reply) -> Json | None:
        if reply.logprobs is None:
            return None
        return {"content": described_logprobs(self.text, reply.logprobs), "refusal": None}


def _parts(reply: Reply) -> Json:
    calls = [function_call(new_id("call_"), call.name, arguments_json(call)) for call in reply.tool_calls]
    parts = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}
