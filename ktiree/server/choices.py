"""The parts that OpenAI's chat and text completions share: choices, streamed chunks and usage."""

import abc
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar

from pydantic import AliasChoices, BaseModel, Field

from ktiree.engine.replies import Reply
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.accounting import timings
from ktiree.server.body import Body
from ktiree.server.completion import MAX_CHOICES, Event, ResponseContext, Writer, new_id
from ktiree.server.refusals import ApiError, Json
from ktiree.text.codec import TextCodec


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = Field(None, validation_alias=AliasChoices("n", "n_cmpl"))
    stream_options: _StreamOptions | None = None


class ChoicesWriter(Writer):
    names_events = False
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The "object" field of a response and of a streamed chunk.

    def __init__(self, body: ChoicesBody, response_context: ResponseContext) -> None:
        super().__init__(response_context)
        self._head = {"id": new_id(self.id_prefix), "created": self.created, "model": self.model_name}
        self._ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._copies, self._unfinished = body.n or 1, len(self.jobs)

    @abc.abstractmethod
    def choice(self, index: int, reply: Reply) -> Json:
        """Returns one choice of a non-streamed response."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [self.choice(index, reply) for index, reply in enumerate(replies)]
        return self._head | {
            "object": self.objects[0],
            "choices": choices,
            "usage": self._usage(),
            "timings": timings(self.jobs),
        }

    def chunk(self, *choices: Json) -> Json:
        return self._head | {"object": self.objects[1], "choices": choices}

    def last_chunk(self, choice: Json) -> Json:
        """Returns the chunk that ends a choice, with the timings if no other choice is still running."""
        self._unfinished -= 1
        return self.chunk(choice) | ({} if self._unfinished else {"timings": timings(self.jobs)})

    def end(self) -> Iterable[Event]:
        if self._ends_with_usage:
            yield self.chunk() | {"usage": self._usage(), "timings": timings(self.jobs)}
        yield "[DONE]"

    def failure(self, refusal: ApiError) -> Event:
        return refusal.for_openai()

    def _usage(self) -> Json:
        originals = self.jobs[:: self._copies]
        prompt, completion = sum(job.prompt_length for job in originals), sum(job.reply_length for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.statistics.cached for job in originals)},
        }


def format_logprobs(text: TextCodec, scored: Iterable[TokenLogprobs]) -> list[Json]:
    """Returns logprobs in the format of OpenAI's Chat Completions and Responses APIs."""

    def described(token: int, logprob: float) -> Json:
        data = text.tokenizer.bytes_of(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return [
        described(token, logprob) | {"top_logprobs": [described(*other) for other in top.items()]}
        for token, logprob, top in scored
    ]


def token_text(data: bytes) -> str:
    """Decodes a token's bytes. An incomplete UTF-8 character is escaped as in OpenAI's API."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
