"""`/v1/messages`, of Anthropic's API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from ktiree.engine.generation import Generation
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.blocks import Block, BlocksWriter
from ktiree.server.body import BodyWithMessages
from ktiree.server.completion import (
    Completion,
    Event,
    Items,
    Part,
    StopStrings,
    Writer,
    function_call,
    function_tool,
    new_id,
    only_functions,
    text_parts,
)
from ktiree.server.refusals import Json, RefusalError
from ktiree.server.unsupported import SEVERAL_CHOICES, Unsupported
from ktiree.text.codec import TextCodec

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    is_error: bool | None = None
    content: Items[Part] | str | None = None


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Items[_Block] | str

    def plain(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        parts: list[Json] = []
        calls, thoughts, results = [], [], []
        for block in self.content:
            if block.type == "tool_result":
                result = {"role": "tool", "tool_call_id": block.tool_use_id, "is_error": block.is_error}
                results.append(result | {"content": text_parts(block.content)})
            elif block.type == "tool_use":
                calls.append(function_call(block.id, block.name, block.input or {}))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type != "redacted_thinking":
                parts += text_parts([block])
        yield from results
        if parts or calls or not results:
            reasoning = "\n".join(thoughts) or None
            yield {"role": self.role, "content": parts, "tool_calls": calls or None, "reasoning_content": reasoning}


class _Tool(BaseModel):
    type: str | None = None
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def plain(self) -> Json:
        if self.type not in (None, "custom"):
            raise only_functions(self.type or "")
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(BaseModel):
    type: str


class _Format(BaseModel):
    definition: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None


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
    output_format: _Format | None = None  # Its earlier place.

    def completion(self) -> Completion:
        if not self.messages:
            raise RefusalError(400, "messages: at least one is needed")
        messages = [{"role": "system", "content": text_parts(self.system)}] if self.system else []
        messages += [each for message in self.messages for each in message.plain()]
        choice, wanted = (
            self.tool_choice or _ToolChoice(),
            (self.output_config and self.output_config.format) or self.output_format,
        )
        template_args = self.template_args(self.thinking.type != "disabled" if self.thinking else None, None)
        if messages[-1]["role"] == "assistant":
            template_args.setdefault("continue_final_message", True)
        settings = {
            "stop": self.stop_sequences or self.stop or None,
            "tools": [tool.plain() for tool in self.tools or ()] or None,
            "tool_choice": {"any": "required", "tool": choice.name}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "template_args": template_args,
        }
        return Completion([{"messages": messages}], self.settings(wanted.definition if wanted else None) | settings)

    def writer(self, model_name: str, text: TextCodec, jobs: Sequence[Generation]) -> Writer:
        return _MessagesWriter(model_name, text, jobs)


class _MessagesWriter(BlocksWriter):
    def answer(self) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}
        return (
            head
            | {"content": [_described(block, is_whole=True) for block in self.blocks], "usage": self._usage()}
            | self._stop()
        )

    def begin(self) -> Iterable[Event]:
        yield {"type": "message_start", "message": self.answer()}

    def opened(self, block: Block) -> Iterable[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _described(block, is_whole=False)}

    def added(self, block: Block, piece: str, logprobs: list[TokenLogprobs]) -> Event:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def closed(self, block: Block) -> Iterable[Event]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterable[Event]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, refusal: RefusalError) -> Event:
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
