"""Anthropic's Messages API, `/v1/messages`."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.accounting import timings
from ktiree.server.blocks import Block, BlocksWriter
from ktiree.server.body import BodyWithMessages
from ktiree.server.completion import Completion, Event, Items, ResponseContext, StopStrings, Writer, new_id
from ktiree.server.history import Part, function_call, parts_for, result_parts, text_parts
from ktiree.server.offered_tools import OfferedTools, ToolOrigin, builtin_tool_error
from ktiree.server.refusals import ApiError, Json
from ktiree.server.unsupported import SEVERAL_CHOICES, Unsupported

_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n?")
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Part):
    """A content block. Extra fields are allowed because each of the API's built-in tools has its own."""

    model_config = ConfigDict(extra="allow")

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    source: Json | str | None = None
    content: Items["_Block"] | Json | str | None = None

    def as_part(self) -> Part:
        """Returns the block as an image, or as text if it can be read as text at all."""
        text = self.text
        if self.type == "image" and isinstance(source := self.source, dict):
            inline = f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else None
            return Part(type=self.type, image_url=inline or str(source.get("url")))
        if self.type == "tool_reference":  # Every tool is in the prompt already, which keeps the cached prefix.
            text = f"The tool {self.tool_name} is available."
        elif self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            title = (self.model_extra or {}).get("title")
            text = "\n".join(str(each) for each in (title, self.source.get("data")) if each)
        elif self.type == "search_result" or self.type.endswith(("_tool_use", "_tool_result")):
            fields = self.model_dump(exclude={"type", "id", "tool_use_id", "cache_control"}, exclude_defaults=True)
            text = f"[{self.type}] {json.dumps(fields, ensure_ascii=False)}"
        return Part(type=self.type, text=text)

    def as_result(self) -> Json:
        content = self.content
        parts = [each.as_part() for each in content] if isinstance(content, list) else content
        text = result_parts(json.dumps(parts, ensure_ascii=False) if isinstance(parts, dict) else parts)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "is_error": self.is_error, "content": text}


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Items[_Block] | str

    def plain(self) -> Iterator[Json]:
        """Yields this message in OpenAI's format, in which each tool result is a separate message."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        parts: list[Json] = []
        calls, thoughts, results = [], [], []
        for block in self.content:
            if block.type == "tool_result":
                results.append(block.as_result())
            elif block.type == "tool_use":
                calls.append(function_call(block.id, block.name, block.input or {}))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type != "redacted_thinking":
                parts += parts_for(self.role, [block.as_part()])
        yield from results
        if parts or calls or not results:
            reasoning = "\n".join(thoughts) or None
            yield {"role": self.role, "content": parts, "tool_calls": calls or None, "reasoning_content": reasoning}


class _Tool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def add_to(self, offered: OfferedTools) -> None:
        if self.type in (None, "custom"):
            offered.add_function(ToolOrigin(self.name), self.description, self.input_schema, self.strict)
        else:
            offered.left_out.append(self.type or "")


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(BaseModel):
    type: str
    budget_tokens: int | None = None


class _Format(BaseModel):
    definition: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None
    effort: str | None = None


class MessagesBody(BodyWithMessages):
    unsupported: ClassVar = (BodyWithMessages.unsupported | SEVERAL_CHOICES) | {
        "mcp_servers": Unsupported("offer their tools as functions"),
        "container": Unsupported("ktiree runs no code"),
    }

    messages: Items[_Message]
    system: Items[Part] | str | None = None
    stop_sequences: StopStrings = None
    tools: Items[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # The deprecated name of `output_config.format`.

    def completion(self) -> Completion:
        if not self.messages:
            raise ApiError(400, "messages: at least one is needed")
        system = [part for part in map(_without_billing_header, text_parts(self.system)) if part["text"]]
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.plain()]
        config, choice = self.output_config or _OutputConfig(), self.tool_choice or _ToolChoice()
        wanted = config.format or self.output_format
        # An effort alone does not ask for thinking in this API.
        template_args = self.template_args(self.thinking.type != "disabled" if self.thinking else None, None)
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            template_args.setdefault("continue_final_message", True)
        offered = OfferedTools()
        for tool in self.tools or ():
            tool.add_to(offered)
            if choice.type == "tool" and tool.name == choice.name and tool.name not in offered.origins:
                raise builtin_tool_error(tool.type or "")
        settings = self.settings(wanted.definition if wanted else None)
        settings |= offered.settings({"any": "required", "tool": choice.name}.get(choice.type, choice.type))
        settings |= {
            "stop": self.stop_sequences or self.stop or None,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "template_args": template_args,
        }
        if self.thinking and self.thinking.budget_tokens is not None:
            settings["reasoning_budget"] = self.thinking.budget_tokens
        return Completion([{"messages": messages}], settings, tools=offered, effort=config.effort)

    def writer(self, response_context: ResponseContext) -> Writer:
        return _MessagesWriter(response_context)


def _without_billing_header(part: Json) -> Json:
    """Removes the telemetry line from Claude Code's system prompt. It varies, and would defeat the prefix cache."""
    return part | {"text": _BILLING_HEADER.sub("", part["text"])}


class _MessagesWriter(BlocksWriter):
    def answer(self) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}
        content = [_described(block, is_whole=True) for block in self.blocks]
        message = head | {"content": content, "usage": self._usage()} | self._stop()
        return message | {"timings": timings(self.jobs)} if self.finish_reason else message

    def begin(self) -> Iterable[Event]:
        yield {"type": "message_start", "message": self.answer()}

    def opened(self, block: Block) -> Iterable[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _described(block, is_whole=False)}

    def added(self, block: Block, piece: str, logprobs: list[TokenLogprobs]) -> Iterable[Event]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def closed(self, block: Block) -> Iterable[Event]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterable[Event]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), "timings": timings(self.jobs)}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterable[Event]:
        yield {"type": "ping"}

    def failure(self, refusal: ApiError) -> Event:
        return refusal.for_anthropic()

    def _stop(self) -> Json:
        if self.finish_reason == "stop" and self.job.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.job.stop_string}
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {"stop_reason": self.finish_reason and reasons[self.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        cached = self.job.statistics.cached
        return {
            "input_tokens": self.job.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.job.reply_length,
        }


def _described(block: Block, *, is_whole: bool) -> Json:
    if block.call:
        arguments = block.call.arguments if is_whole else {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
