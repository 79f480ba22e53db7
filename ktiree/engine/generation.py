"""Jobs: requests that sample tokens from their logits and detokenize them, or that collect the logits."""

import abc
import queue
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from ktiree.engine.draft_policy import HeadRequest
from ktiree.engine.request import Request
from ktiree.engine.speculation import Speculation
from ktiree.errors import ArgumentError, Error
from ktiree.kvcache.prefixes import common_length
from ktiree.ops.guessing import Guesser
from ktiree.ops.logprobs import TokenLogprobs
from ktiree.ops.sampling import NotFiniteError, Sampler
from ktiree.runtime.buffers import Buffer
from ktiree.text.guide import ReplyGuide
from ktiree.text.reply_parser import ReplyParser
from ktiree.text.streaming import StreamingDecoder

_MAX_UNREAD_PIECES = 8  # A stream pauses when it is this many pieces ahead of its reader.


@dataclass
class Statistics:
    """What a request computed, and how long its steps took."""

    cached: int = 0  # Prompt tokens that were in the cache.
    prefilled: int = 0  # Prompt tokens that were not in the cache.
    prefill_seconds: float = 0.0
    decoded: int = 0  # Tokens after the first.
    decode_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    ended: bool = False  # By an end token, a stop string or a grammar, not by a limit.

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


class Job(Request, abc.ABC):
    """A request that consumes its logits. Once it is submitted, only the engine's thread changes it."""

    is_proposal = False  # True for a draft model's job, which the target model waits for.

    def __init__(self, prompt: Sequence[int], scope: str = "") -> None:
        super().__init__(list(prompt), scope)
        self.statistics = Statistics()
        # A stream's pieces of text, followed by None on success or by the exception on failure.
        self.events = queue.SimpleQueue[str | BaseException | None]()
        self.is_done = False  # It needs no more steps.
        self.has_ended = False  # Its last event has been sent.
        self.on_event: Callable[[], None] | None = None  # For a reader that cannot block on `events`.
        self.owner: Callable[[], object] | None = None  # A weak reference to its handle, whose death cancels it.

    @abc.abstractmethod
    def take(self, computed: list[int], rows: Sequence[Buffer]) -> Future[list[int]] | None:
        """Advances past the tokens that a step computed, given their last `rows` of logits. May request a draft."""

    @property
    def first_sampler(self) -> Sampler | None:
        """Returns the sampler that `take` is certain to call on its first row, if there is one."""
        return None

    def take_draft(self, proposal: list[int]) -> None:
        """Receives the result of the future that `take` returned."""

    def unblock_target(self) -> None:
        """Lets the target model continue without a draft, if a step has left this proposal still in prefill."""

    def resume(self, received: int) -> None:
        """Unpauses the job for a reader that has consumed `received` events."""
        self.is_paused = False

    def end(self, failure: BaseException | None) -> None:
        self.has_ended, self.owner = True, None
        self._send(failure)
        self.on_event = None

    def _send(self, event: str | BaseException | None) -> None:
        self.events.put(event)
        if self.on_event:
            self.on_event()


class Scoring(Job):
    """Collects the logits at every position."""

    def __init__(self, tokens: Sequence[int], vocabulary: int) -> None:
        super().__init__(tokens)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)
        self.needs_all_logits, self.is_done = True, not tokens

    def take(self, computed: list[int], rows: Sequence[Buffer]) -> None:
        for position, row in enumerate(rows, self.cached):
            if not np.isfinite(row.array).all():
                raise _not_finite(position)
            self.logits[position] = row.array
        self.cached += len(computed)
        self.is_done = self.cached == len(self.tokens)


class Generation(Job):
    """Generates until an end token, a stop string or `limit` tokens. With a `reader`, it also detokenizes.

    It sends its text as events only if it `streams`, since waking the caller for each piece costs time.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        limit: int,
        end_tokens: Collection[int] = (),
        reader: StreamingDecoder | None = None,
        speculation: Speculation | None = None,
        *,
        streams: bool = False,
        guide: ReplyGuide | None = None,
        scorer: Callable[[Buffer, int], TokenLogprobs] | None = None,
        scores_prompt: bool = False,
        parser: ReplyParser | None = None,
        scope: str = "",
    ) -> None:
        super().__init__(prompt, scope)
        self._sampler, self._end_tokens, self._reader, self._speculation = sampler, end_tokens, reader, speculation
        self.guide, self._scorer = guide, scorer
        self.parser = parser  # Used by the reader of a chat's reply, never by the engine's thread.
        self.needs_all_logits = scores_prompt and scorer is not None
        self._left, self._chosen, self.is_done = limit, 0, not (limit or self.needs_all_logits)
        self._streams, self._received = streams, 0
        self.pieces: list[tuple[str, int]] = []  # The text, and the reply's length in tokens after each piece.
        self.logprobs: list[TokenLogprobs] | None = [] if scorer else None
        self.prompt_logprobs: list[TokenLogprobs] = []  # With `scores_prompt`, from the prompt's second token on.
        self.stop_string: str | None = None
        self.keeps_stop_string = False  # Whether the text includes the stop string.

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    @property
    def first_sampler(self) -> Sampler | None:
        is_certain = not (self.needs_all_logits or self.draft)
        return self._sampler if is_certain and isinstance(self._sampler, Sampler) else None

    @property
    def head_request(self) -> HeadRequest | None:
        return self._speculation.head if self._speculation else None

    @property
    def room_for_draft(self) -> int:
        return self._left - 1

    def ends_at(self, token: int) -> bool:
        return token in self._end_tokens

    def new_guesser(self) -> Guesser:
        return Guesser(self._sampler)

    def resume(self, received: int) -> None:
        self.is_paused, self._received = False, received

    def take(self, computed: list[int], rows: Sequence[Buffer]) -> Future[list[int]] | None:
        draft, known = computed[len(self.tokens) - self.cached :], len(self.tokens)
        if not self.statistics.prefilled:
            self.statistics.cached = self.cached
        if self.needs_all_logits:
            rows = self._score_prompt(rows)
        self.cached += len(computed) - len(draft)
        if not self._chosen:
            self.statistics.prefilled += len(computed)
        if not rows:
            return None
        speculation, self.draft = self._speculation, []
        try:
            chosen = speculation.verify(self._sampler, rows, draft) if speculation else [self._sampler(rows[0])]
            for token, row in zip(chosen, rows, strict=False):
                self._add(token, row)
                if self.is_done:
                    break
        except NotFiniteError:
            if self.guide and np.isfinite(rows[len(self.tokens) - known].array).all():
                raise ArgumentError("banned_tokens and min_tokens leave no token that the schema allows") from None
            raise _not_finite(len(self.tokens) - 1) from None
        # The keys and values of rejected draft tokens are overwritten later.
        self.cached = max(known, len(self.tokens) - 1)
        if self.is_done and self._reader:
            self._write(self._reader.finish())
            self.stop_string = self._reader.stopped_by
            self.statistics.ended |= bool(self.stop_string)
            if self.stop_string and self.keeps_stop_string:
                self._write(self.stop_string)
        self.statistics.drafted += len(draft)
        self.statistics.accepted += common_length(draft, self.tokens[known:])
        if self.is_done or not (speculation and speculation.proposer):
            return None
        return speculation.proposer.propose(self.tokens, self.room_for_draft, self.new_guesser)

    def take_draft(self, proposal: list[int]) -> None:
        if self._speculation and self._speculation.proposer:  # The job may have ended meanwhile.
            self.draft = self._speculation.proposer.draft(proposal)

    def end(self, failure: BaseException | None) -> None:
        # The caller may keep the job for long, and these hold vocabulary-sized arrays.
        del self._sampler
        self._reader = self._speculation = self.guide = self._scorer = self.images = None
        super().end(failure)

    def _score_prompt(self, rows: Sequence[Buffer]) -> Sequence[Buffer]:
        """Records the prompt's logprobs. Returns the row for the reply's first token, once the prefill is complete."""
        assert self._scorer
        del self.prompt_logprobs[self.cached :]  # After a preemption it starts again.
        for position, row in enumerate(rows, self.cached):
            if not np.isfinite(row.array).all():
                raise _not_finite(position)
            if position + 1 < self.prompt_length:
                self.prompt_logprobs.append(self._scorer(row, self.tokens[position + 1]))
        if self.cached + len(rows) < self.prompt_length:
            return []
        self.needs_all_logits, self.is_done = False, not self._left
        return [] if self.is_done else rows[-1:]

    def _add(self, token: int, row: Buffer) -> None:
        self.statistics.decoded = self._chosen
        self._chosen += 1
        self._left -= 1
        if token in self._end_tokens:
            self.statistics.ended = True
        else:
            self.tokens.append(token)
            if self._scorer and self.logprobs is not None:
                self.logprobs.append(self._scorer(row, token))
            if self._reader:
                self._write(self._reader.read(token))
                self.statistics.ended = bool(self._reader.stopped_by)
            if self.guide and self.guide.is_complete:
                self.statistics.ended = True
        self.is_done = self.statistics.ended or not self._left

    def _write(self, piece: str) -> None:
        if not piece:
            return
        self.pieces.append((piece, self.reply_length))
        if self._streams:
            self._send(piece)
            self.is_paused = len(self.pieces) - self._received > _MAX_UNREAD_PIECES


def _not_finite(position: int) -> Error:
    return Error(
        f"the model's logits at position {position} are NaN or infinite. Most likely a value has overflowed the f16 "
        "of the KV cache, which holds up to 65,504, so try the cache type bf16; otherwise "
        "the checkpoint's weights or config are damaged"
    )
