"""OpenAI's Responses API, `/v1/responses`. Nothing is stored, so each request must carry its whole conversation."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

from pydantic import BaseModel

from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.accounting import timings
from ktiree.server.blocks import Block, BlocksWriter
from ktiree.server.body import BodyWithMessages
from ktiree.server.choices import format_logprobs
from ktiree.server.completion import Completion, Event, Items, ResponseContext, Writer, new_id
from ktiree.server.offered_tools import OfferedTools, custom_input
from ktiree.server.refusals import ApiError, Json
from ktiree.server.responses_input import Item, Tool
from ktiree.server.structured import ResponseFormat
from ktiree.server.unsupported import SEVERAL_CHOICES, Unsupported

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tools", "tool_choice"}
_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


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

    input: Items[Item] | str
    instructions: str | None = None
    tools: Items[Tool] | None = None
    tool_choice: Tool | str | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: Items[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = None

    def completion(self) -> Completion:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        offered, choice = OfferedTools(), self.tool_choice
        for tool in self.tools or ():
            tool.add_to(offered)
        for item in [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            item.add_to(messages, offered)
        effort = self.reasoning.effort if self.reasoning else None
        is_scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        settings = self.settings(self.text.format.wanted_schema() if self.text and self.text.format else None)
        settings |= choice.as_choice(offered) if isinstance(choice, Tool) else offered.settings(choice)
        settings |= {
            "logprobs": self.top_logprobs or 0 if is_scored else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": self.template_args(None, effort),
        }
        return Completion([{"messages": messages}], settings, tools=offered, effort=effort)

    def writer(self, response_context: ResponseContext) -> Writer:
        return _ResponsesWriter(self, response_context)


class _ResponsesWriter(BlocksWriter):
    def __init__(self, body: ResponsesBody, response_context: ResponseContext) -> None:
        super().__init__(response_context)
        self._numbers = itertools.count()
        self._sent_input = ""  # The input streamed so far for the latest custom tool call.
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": self.model_name}
        self._head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": body.parallel_tool_calls is not False}
        self._head |= body.model_dump(include=_ECHOED, exclude_none=True, exclude_unset=True) | {"store": False}

    def answer(self) -> Json:
        is_cut_short = self.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut_short else "completed" if self.finish_reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "error": None,
            "output": [self._item(block) for block in self.blocks if block.is_whole or not self._is_custom(block)],
            "usage": self._usage() if self.finish_reason else None,
            **({"timings": timings(self.jobs)} if self.finish_reason else {}),
        }

    def begin(self) -> Iterable[Event]:
        return [self._event(kind, response=self.answer()) for kind in ("created", "in_progress")]

    def keep_alive(self) -> Iterable[Event]:
        """Yields an event without the output, which would repeat the whole reply so far."""
        yield self._event("in_progress", response=self._head | {"status": "in_progress", "output": []})

    def opened(self, block: Block) -> Iterable[Event]:
        self._sent_input = ""
        empty: Json = {"input": ""} if self._is_custom(block) else {} if block.call else {"content": []}
        item = self._item(block) | {"status": "in_progress"} | empty
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._event("content_part.added", **_place(block), part=self._part(block))

    def added(self, block: Block, piece: str, logprobs: list[TokenLogprobs]) -> Iterable[Event]:
        if block.call and self._is_custom(block):
            sent, self._sent_input = self._sent_input, custom_input(block.call)
            if delta := self._sent_input[len(sent) :]:
                yield self._event("custom_tool_call_input.delta", **_place(block), delta=delta)
        else:
            yield self._event(
                f"{_EVENTS[block.kind]}.delta", **_place(block), delta=piece, **self._scores(block, logprobs)
            )

    def closed(self, block: Block) -> Iterable[Event]:
        item = self._item(block)
        if self._is_custom(block):
            if not block.is_whole:  # A client rejects truncated JSON, but would run truncated text.
                return
            yield self._event("custom_tool_call_input.done", **_place(block), input=item["input"])
        elif block.call:
            yield self._event("function_call_arguments.done", **_place(block), name=item["name"], arguments=block.text)
        else:
            scores = self._scores(block, block.logprobs)
            yield self._event(f"{_EVENTS[block.kind]}.done", **_place(block), text=block.text, **scores)
            yield self._event("content_part.done", **_place(block), part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> Iterable[Event]:
        answer = self.answer()
        yield self._event(answer["status"], response=answer)

    def failure(self, refusal: ApiError) -> Event:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": refusal.message}
        return self._event("failed", response=self.answer() | {"status": "failed", "error": error})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> Json:
        is_cut_short = not block.is_whole or (
            self.finish_reason == "length" and block is self.blocks[-1] and not block.call
        )
        item = {"id": _PREFIXES[block.kind] + block.id, "status": "incomplete" if is_cut_short else "completed"}
        if block.call:
            name, namespace, is_custom = self.tools.origin(block.call.name)
            call = {"call_id": f"call_{block.id}", "name": name} | ({"namespace": namespace} if namespace else {})
            if is_custom:
                return item | call | {"type": "custom_tool_call", "input": custom_input(block.call)}
            return item | call | {"type": "function_call", "arguments": block.text}
        content = {"content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []} | content
        return item | {"type": "message", "role": "assistant"} | content

    def _is_custom(self, block: Block) -> bool:
        return block.call is not None and self.tools.origin(block.call.name).is_custom

    def _part(self, block: Block) -> Json:
        part = {"type": _EVENTS[block.kind], "text": block.text} | self._scores(block, block.logprobs)
        return part | ({"annotations": []} if block.kind == "text" else {})

    def _scores(self, block: Block, logprobs: list[TokenLogprobs]) -> Json:
        return {"logprobs": format_logprobs(self.text, logprobs)} if block.kind == "text" else {}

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
