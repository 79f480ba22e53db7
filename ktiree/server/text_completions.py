"""OpenAI's Completions API, `/v1/completions`."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar

from pydantic import Field, StrictInt

from ktiree.engine.replies import Reply
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.server.choices import ChoicesBody, ChoicesWriter, token_text
from ktiree.server.completion import Completion, Event, Items, ResponseContext, Writer
from ktiree.server.refusals import ApiError, Json
from ktiree.server.unsupported import Unsupported

_Ids = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]


class TextBody(ChoicesBody):
    unsupported: ClassVar = {name: each for name, each in ChoicesBody.unsupported.items() if name != "best_of"} | {
        "suffix": Unsupported("put the model's fill-in-the-middle tokens in the prompt"),
        **dict.fromkeys(["tools", "chat_template_kwargs"], Unsupported("use /v1/chat/completions")),
    }

    default_max_tokens: ClassVar = 16  # OpenAI's default.

    prompt: _Ids | Items[str | _Ids] | str
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> Sequence[object]:
        return [self.prompt] if isinstance(self.prompt, str) or _are_ids(self.prompt) else self.prompt

    def completion(self) -> Completion:
        if self.best_of not in (None, self.n or 1):
            raise ApiError(400, "best_of is not supported; ask for n choices with logprobs", parameter="best_of")
        if not self.prompts:
            raise ApiError(400, "the list of prompts is empty", parameter="prompt")
        settings = self.settings() | {"logprobs": self.logprobs}
        prompts = [{"prompt": each} for each in self.prompts]
        return Completion(prompts, settings, self.n or 1, bool(self.echo), self.add_special_tokens is not False)

    def writer(self, response_context: ResponseContext) -> Writer:
        return _TextWriter(self, response_context)


def _are_ids(prompt: Sequence[object]) -> bool:
    return bool(prompt) and isinstance(prompt[0], int)


class _Offsets:
    """Tracks each token's character offset. Tokens that form one character together share its offset."""

    def __init__(self, start: int) -> None:
        self._position, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, data: bytes) -> int:
        offset = self._position
        self._position += len(self._decoder.decode(data))
        return max(offset, 0)


class _TextWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def __init__(self, body: TextBody, response_context: ResponseContext) -> None:
        super().__init__(body, response_context)
        self._echoes = bool(body.echo)
        self._prompts = [each for each in body.prompts for _ in range(body.n or 1)]
        self._offsets: dict[int, _Offsets] = {}  # By the index of each choice that has begun.

    def choice(self, index: int, reply: Reply) -> Json:
        job, text, scored, first = self.jobs[index], reply.text, reply.logprobs, None
        if index not in self._offsets:
            tokens, given = job.tokens[: job.prompt_length], self._prompts[index]
            prompt = given if isinstance(given, str) else self.text.tokenizer.decode(tokens)
            start = len(prompt)
            if self._echoes:
                text = prompt + text
            if self._echoes and scored is not None:
                first, scored = tokens[0], job.prompt_logprobs + scored
                # The tokens may decode to more than the prompt, for example with a BOS token.
                start -= len(b"".join(map(self.text.tokenizer.bytes_of, tokens)).decode(errors="replace"))
            self._offsets[index] = _Offsets(start)
        logprobs = None if scored is None else self._logprobs(self._offsets[index], first, scored)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def begin(self) -> Iterable[Event]:
        return ()

    def add(self, index: int, piece: Reply) -> Iterable[Event]:
        yield (self.last_chunk if piece.finish_reason else self.chunk)(self.choice(index, piece))

    def keep_alive(self) -> Iterable[Event]:
        yield self.chunk({"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def _logprobs(self, offsets: _Offsets, first: int | None, scored: list[TokenLogprobs]) -> Json:
        """Returns a choice's logprobs. `first` is an echoed prompt's first token, which has no logprob."""
        bytes_of, unscored = self.text.tokenizer.bytes_of, [] if first is None else [first]
        spelled = [bytes_of(token) for token in [*unscored, *(each.token for each in scored)]]
        tops = [
            {token_text(bytes_of(token)): value for token, value in (each.top | {each.token: each.logprob}).items()}
            for each in scored
        ]
        return {
            "tokens": list(map(token_text, spelled)),
            "token_logprobs": [*(None for _ in unscored), *(each.logprob for each in scored)],
            "top_logprobs": [*(None for _ in unscored), *tops],
            "text_offset": list(map(offsets.of, spelled)),
        }
