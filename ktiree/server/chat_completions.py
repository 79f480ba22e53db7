"""OpenAI's Chat Completions API, `/v1/chat/completions`."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from pydantic import BaseModel

from ktiree.engine.replies import Reply
from ktiree.server.body import BodyWithMessages
from ktiree.server.call_stream import CallDelta
from ktiree.server.choices import ChoicesBody, ChoicesWriter, format_logprobs
from ktiree.server.completion import Completion, Event, Items, ResponseContext, Writer, new_id
from ktiree.server.history import Part, function_call, parts_for, text_parts
from ktiree.server.offered_tools import CUSTOM_INPUT, OfferedTools, ToolOrigin, builtin_tool_error, custom_input
from ktiree.server.refusals import ApiError, Json
from ktiree.server.unsupported import Unsupported

_ROLES = ("system", "developer", "user", "assistant", "tool")


class _Function(BaseModel):
    """A function or a custom tool: its definition, or a call of it."""

    name: str
    arguments: Json | str = ""
    input: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class _Tool(BaseModel):
    """A tool definition, a tool call or a `tool_choice`, which all have the same shape."""

    type: str = "function"
    id: str = ""
    function: _Function | None = None
    custom: _Function | None = None
    allowed_tools: "_AllowedTools | None" = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    @property
    def definition(self) -> _Function:
        if (definition := self.custom if self.type == "custom" else self.function) is None:
            raise ApiError(400, f'a tool or a call needs a "{self.type}" with its name', parameter="tools")
        return definition

    def add_to(self, offered: OfferedTools) -> None:
        if self.is_hosted:
            offered.left_out.append(self.type)
        elif self.type == "custom":
            offered.add_custom(self.definition.name, None, self.definition.description, self.definition.format)
        else:
            function = self.definition
            offered.add_function(ToolOrigin(function.name), function.description, function.parameters, function.strict)

    def as_call(self) -> Json:
        arguments = {CUSTOM_INPUT: self.definition.input} if self.type == "custom" else self.definition.arguments
        return function_call(self.id, self.definition.name, arguments)

    def as_choice(self, offered: OfferedTools) -> Json:
        if allowed := self.allowed_tools:
            origins = [ToolOrigin(each.definition.name) for each in allowed.tools if not each.is_hosted]
            return offered.settings(allowed.mode, origins)
        if self.is_hosted:
            raise builtin_tool_error(self.type)
        return offered.settings(self.definition.name)


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _Message(BaseModel):
    role: str
    content: Items[Part] | str | None = None
    name: str | None = None
    tool_calls: Items[_Tool] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None  # OpenAI's deprecated form of a tool call.
    is_error: bool | None = None

    def plain(self) -> Json:
        if self.role not in _ROLES:
            raise ApiError(400, f"a role must be one of {', '.join(_ROLES)}, not {self.role!r}", parameter="messages")
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs content", parameter="messages")
        message = self.model_dump(exclude={"content", "tool_calls", "refusal", "function_call"}, exclude_none=True)
        older = [_Tool(function=self.function_call)] if self.function_call else []
        if calls := [*(self.tool_calls or ()), *older]:
            message["tool_calls"] = [each.as_call() for each in calls]
        parts = [*parts_for(self.role, self.content), *text_parts(self.refusal)]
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
        offered, choice = OfferedTools(), self.tool_choice
        for tool in self.tools or ():
            tool.add_to(offered)
        settings = self.settings()
        settings |= choice.as_choice(offered) if isinstance(choice, _Tool) else offered.settings(choice)
        settings |= {
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": self.template_args(None, self.reasoning_effort),
        }
        prompt = {"messages": [message.plain() for message in self.messages]}
        return Completion([prompt], settings, self.n or 1, tools=offered, effort=self.reasoning_effort)

    def writer(self, response_context: ResponseContext) -> Writer:
        return _ChatWriter(self, response_context)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def choice(self, index: int, reply: Reply) -> Json:
        message = {"role": "assistant", "content": None if reply.tool_calls else "", "refusal": None}
        calls = [self._call(delta) for delta in self.calls[index].deltas(reply)]
        message |= _parts(reply.text, reply.reasoning, calls)
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def begin(self) -> Iterable[Event]:
        for index in range(len(self.jobs)):
            yield self.chunk(_choice(index, {"role": "assistant", "content": ""}))

    def add(self, index: int, piece: Reply) -> Iterable[Event]:
        text = self.calls[index].text_of(piece)
        deltas = self.calls[index].deltas(piece)
        calls = [{"index": delta.number} | call for delta in deltas if (call := self._call(delta))]
        if (delta := _parts(text, piece.reasoning, calls)) or piece.logprobs:
            yield self.chunk(_choice(index, delta, self._logprobs(piece)))
        if piece.finish_reason:
            yield self.last_chunk(_choice(index, {}, reason=piece.finish_reason))

    def keep_alive(self) -> Iterable[Event]:
        yield self.chunk(_choice(0, {}))

    def _call(self, delta: CallDelta) -> Json:
        """Returns a tool call or its delta. This API has no delta for a custom tool, so such a call is sent whole."""
        name = delta.call.name
        if self.tools.origin(name).is_custom:
            custom = {"name": name, "input": custom_input(delta.call)}
            return {"id": new_id("call_"), "type": "custom", "custom": custom} if delta.is_whole else {}
        if delta.is_first:
            return function_call(new_id("call_"), name, delta.piece)
        return {"function": {"arguments": delta.piece}}

    def _logprobs(self, reply: Reply) -> Json | None:
        if reply.logprobs is None:
            return None
        return {"content": format_logprobs(self.text, reply.logprobs), "refusal": None}


def _choice(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _parts(text: str, reasoning: str, calls: list[Json]) -> Json:
    parts = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}
