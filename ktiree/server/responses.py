"""`/v1/responses`, of OpenAI's API. Nothing is stored, so a request brings its whole conversation."""

import itertools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel

from ktiree.engine.generation import Generation
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.blocks import Block, BlocksWriter
from ktiree.server.body import BodyWithMessages
from ktiree.server.choices import described_logprobs
from ktiree.server.completion import (
    Completion,
    Event,
    Items,
    Part,
    Writer,
    function_call,
    function_tool,
    new_id,
    only_functions,
    text_parts,
)
from ktiree.server.refusals import Json, RefusalError
from ktiree.server.structured import ResponseFormat
from ktiree.server.unsupported import SEVERAL_CHOICES, Unsupported
from ktiree.text.codec import TextCodec

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tools", "tool_choice"}
_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Item(BaseModel):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Items[Part] | str | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Items[Part] | str | None = None


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def checked(self) -> "_Tool":
        if self.type != "function":
            raise only_functions(self.type)
        return self


class _Text(BaseModel):
    format: ResponseFormat | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class ResponsesBody(BodyWithMessages):
    unsupported: ClassVar = (BodyWithMessages.unsupported | SEVERAL_CHOICES) | {
        **dict.fromkeys(
            ["previous_response_id", "conversation"], Unsupported("nothing is stored, so send all of it as input")
        ),
        "prompt": Unsupported("send its text as instructions"),
        "background": Unsupported("wait for the response, or stream it"),
    }

    input: Items[_Item] | str
    instructions: str | None = None
    tools: Items[_Tool] | None = None
    tool_choice: _Tool | str | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: Items[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = None

    def completion(self) -> Completion:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            _add(item, messages)
        schema = self.text.format.wanted_schema() if self.text and self.text.format else None
        choice = self.tool_choice
        tools = [tool.checked() for tool in self.tools or ()]
        is_scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        settings = {
            "logprobs": self.top_logprobs or 0 if is_scored else None,
            "tools": [function_tool(each.name, each.description, each.parameters, each.strict) for each in tools]
            or None,
            "tool_choice": choice.checked().name if isinstance(choice, _Tool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": self.template_args(None, self.reasoning.effort if self.reasoning else None),
        }
        return Completion([{"messages": messages}], self.settings(schema) | settings)

    def writer(self, model_name: str, text: TextCodec, jobs: Sequence[Generation]) -> Writer:
        return _ResponsesWriter(self, model_name, text, jobs)


def _add(item: _Item, messages: list[Json]) -> None:
    """The reasoning, text and calls of one turn are items of their own, and become one message."""
    if item.type == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_parts(item.output)})
        return
    if item.type == "message" and item.role != "assistant":
        if item.role is None or item.content is None:
            raise RefusalError(400, "a message needs a role and content", parameter="input")
        messages.append({"role": item.role, "content": text_parts(item.content)})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if item.type == "message":
        turn["content"] += text_parts(item.content)
    elif item.type == "function_call":
        turn.setdefault("tool_calls", []).append(function_call(item.call_id, item.name, item.arguments))
    elif item.type == "reasoning":
        thoughts = [turn.get("reasoning_content"), *(part["text"] for part in text_parts(item.content))]
        turn["reasoning_content"] = "\n".join(filter(None, thoughts)) or None
    else:
        raise RefusalError(400, f"an item of the type {item.type!r} is not supported", parameter="input")


class _ResponsesWriter(BlocksWriter):
    def __init__(self, body: ResponsesBody, model_name: str, text: TextCodec, jobs: Sequence[Generation]) -> None:
        super().__init__(model_name, text, jobs)
        self._numbers = itertools.count()
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": model_name}
        self._head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": body.parallel_tool_calls is not False}
        self._head |= body.model_dump(include=_ECHOED, exclude_none=True, exclude_unset=True) | {"store": False}

    def answer(self) -> Json:
        is_cut_short = self.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut_short else "completed" if self.finish_reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "error": None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage() if self.finish_reason else None,
        }

    def begin(self) -> Iterable[Event]:
        return [self._event(kind, response=self.answer()) for kind in ("created", "in_progress")]

    def opened(self, block: Block) -> Iterable[Event]:
        empty: Json = self._item(block) | {"status": "in_progress"} | ({} if block.call else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=empty)
        if not block.call:
            yield self._event("content_part.added", **_place(block), part=self._part(block))

    def added(self, block: Block, piece: str, logprobs: list[TokenLogprobs]) -> Event:
        return self._event(
            f"{_EVENTS[block.kind]}.delta", **_place(block), delta=piece, **self._scores(block, logprobs)
        )

    def closed(self, block: Block) -> Iterable[Event]:
        whole = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
        yield self._event(
            f"{_EVENTS[block.kind]}.done", **_place(block), **whole, **self._scores(block, block.logprobs)
        )
        if not block.call:
            yield self._event("content_part.done", **_place(block), part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self) -> Iterable[Event]:
        answer = self.answer()
        yield self._event(answer["status"], response=answer)

    def failure(self, refusal: RefusalError) -> Event:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": refusal.message}
        return self._event("failed", response=self.answer() | {"status": "failed", "error": error})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> Json:
        is_cut_short = self.finish_reason == "length" and block is self.blocks[-1] and not block.call
        item = {"id": _PREFIXES[block.kind] + block.id, "status": "incomplete" if is_cut_short else "completed"}
        if block.call:
            return item | {
                "type": "function_call",
                "call_id": f"call_{block.id}",
                "name": block.call.name,
                "arguments": block.text,
            }
        own: Json = (
            {"type": "reasoning", "summary": []}
            if block.kind == "reasoning"
            else {"type": "message", "role": "assistant"}
        )
        return item | own | {"content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        part = {"type": _EVENTS[block.kind], "text": block.text} | self._scores(block, block.logprobs)
        return part | ({"annotations": []} if block.kind == "text" else {})

    def _scores(self, block: Block, logprobs: list[TokenLogprobs]) -> Json:
        return {"logprobs": described_logprobs(self.text, logprobs)} if block.kind == "text" else {}

    def _usage(self) -> Json:
        job, thoughts = self.job, "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning = min(len(self.text.tokenizer.encode(thoughts, is_raw=False)), job.reply_length)
        return {
            "input_tokens": job.prompt_length,
            "input_tokens_details": {"cached_tokens": job.statistics.cached, "cache_write_tokens": 0},
            "output_tokens": job.reply_length,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": len(job.tokens),
        }


def _place(block: Block) -> Json:
    place: Json = {"item_id": _PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.call else place | {"content_index": 0}
