"""The result of `details=True`: a reply with its parsed parts, its tokens and its token counts."""

from dataclasses import dataclass, field
from typing import Literal

from ktiree.engine.generation import Generation
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.text.reply_parser import Parsed
from ktiree.text.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reply:
    """A whole reply, or one piece of a stream. Joining the pieces' first five attributes gives the whole reply's.

    Attributes:
        token_ids: The generated tokens, without the end token.
        logprobs: One for each of `token_ids`, if they were requested.
        finish_reason: None in all pieces but the last.
        cached_tokens: How many of the `prompt_tokens` came from a cache.
        drafted_tokens: How many draft tokens have been verified so far, of which `accepted_tokens` were kept.
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int
    # These depend on timing, so replies that differ only in them are equal.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)


class ReplyReader:
    """Builds replies from a job's output on the caller's thread. That is safe because the job only appends."""

    def __init__(self, job: Generation) -> None:
        self._job, self._pieces, self._tokens = job, 0, 0

    def next_piece(self) -> Reply:
        """Returns the next piece, which the job must have sent already."""
        text, tokens = self._job.pieces[self._pieces]
        self._pieces += 1
        return self._reply(self._job.parser.read(text) if self._job.parser else Parsed(text=text), tokens, None)

    def rest(self) -> Reply:
        """Returns everything that is still unread. The job must have ended."""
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
            job.statistics.drafted,
            job.statistics.accepted,
        )
