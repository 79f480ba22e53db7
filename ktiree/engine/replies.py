"""What `details=True` gives: a reply with its parts, its tokens and its counts."""

from dataclasses import dataclass
from typing import Literal

from ktiree.engine.generation import Generation
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.text.reply_parser import Parsed
from ktiree.text.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reply:
    """A whole reply, or a piece of a streamed one. The first five attributes of the pieces add up to the whole's.

    Attributes:
        token_ids: Without the end token.
        logprobs: For each of those, if they were asked for.
        finish_reason: None in all pieces but the last.
        cached_tokens: Those of the `prompt_tokens` that did not have to be computed.
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int


class ReplyReader:
    """Reads what a job has made, on its caller's thread. The job only ever appends to that."""

    def __init__(self, job: Generation) -> None:
        self._job, self._pieces, self._tokens = job, 0, 0

    def next_piece(self) -> Reply:
        """For one that the job has sent."""
        text, tokens = self._job.pieces[self._pieces]
        self._pieces += 1
        return self._reply(self._job.parser.read(text) if self._job.parser else Parsed(text=text), tokens, None)

    def rest(self) -> Reply:
        """All that has not been read, once the job has ended."""
        job = self._job
        text, is_cut_short = "".join(text for text, _ in job.pieces[self._pieces :]), not job.statistics.ended
        parsed = job.parser.finish(text, is_cut_short=is_cut_short) if job.parser else Parsed(text=text)
        reason: FinishReason = "length" if is_cut_short else "tool_calls" if parsed.tool_calls else "stop"
        return self._reply(parsed, job.reply_length, reason)

    def _reply(self, parsed: Parsed, end: int, reason: FinishReason | None) -> Reply:
        job, start, self._tokens = self._job, self._tokens, end
        return Reply(
            parsed.text,
            parsed.reasoning,
            parsed.tool_calls,
            job.tokens[job.prompt_length + start : job.prompt_length + end],
            None if job.logprobs is None else job.logprobs[start:end],
            reason,
            job.prompt_length,
            job.statistics.cached,
        )
