"""What a request does with its logits: choosing tokens and making text of them, or keeping them."""

import abc
import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.engine.scheduler import Request
from ktiree.engine.speculation import Speculation
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Buffer
from ktiree.text.streaming import StreamingDecoder


@dataclass
class Statistics:
    prefilled: int = 0  # Prompt tokens that were not in the cache.
    prefill_seconds: float = 0.0
    decoded: int = 0  # Tokens after the first.
    decode_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    ended: bool = False  # By an end token or a stop string, not by a limit.

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


class Job(Request, abc.ABC):
    def __init__(self, prompt: Sequence[int]) -> None:
        super().__init__(list(prompt))
        self.prompt_length, self.statistics, self.done = len(prompt), Statistics(), False

    @abc.abstractmethod
    def take(self, computed: list[int], rows: Sequence[Buffer]) -> None:
        """Moves past the tokens that a step has computed, given the logits of the last."""


class Scoring(Job):
    def __init__(self, tokens: Sequence[int], vocabulary: int) -> None:
        super().__init__(tokens)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)
        self.scores_all, self.done = True, not tokens

    def take(self, computed: list[int], rows: Sequence[Buffer]) -> None:
        for position, row in enumerate(rows, self.cached):
            self.logits[position] = row.array
        self.cached += len(computed)
        self.done = self.cached == len(self.tokens)


class Generation(Job):
    """Adds tokens until an end token, a stop string, or `limit` of them. With a `reader` it also makes text."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        limit: int,
        end_tokens: Collection[int] = (),
        reader: StreamingDecoder | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        super().__init__(prompt)
        self._sampler, self._end_tokens, self._reader, self._speculation = sampler, end_tokens, reader, speculation
        self._left, self._chosen, self.done = limit, 0, not limit
        self.pieces = collections.deque[str]()

    def take(self, computed: list[int], rows: Sequence[Buffer]) -> None:
        draft, known = computed[len(self.tokens) - self.cached :], len(self.tokens)
        self.cached += len(computed) - len(draft)
        if not self._chosen:
            self.statistics.prefilled += len(computed)
        if not rows:
            return
        speculation, goes_on = self._speculation, True
        for token in speculation.verify(self._sampler, rows, draft) if speculation else [self._sampler(rows[0])]:
            if not (goes_on := self._add(token)):
                break
        # What the cache holds of a rejected draft is simply written over.
        self.cached = max(known, len(self.tokens) - 1)
        if not goes_on:
            if self._reader and (rest := self._reader.finish()):
                self.pieces.append(rest)
            self.done = True
        elif speculation:
            if draft:
                speculation.adapt(len(draft), accepted := self.cached - known)
                self.statistics.drafted += len(draft)
                self.statistics.accepted += accepted
            self.draft = speculation.draft(self.tokens, self._left - 1)

    def _add(self, token: int) -> bool:
        """Whether more may follow."""
        self.statistics.decoded, self._chosen, self._left = self._chosen, self._chosen + 1, self._left - 1
        if token in self._end_tokens:
            self.statistics.ended = True
            return False
        self.tokens.append(token)
        if self._reader:
            if piece := self._reader.read(token):
                self.pieces.append(piece)
            self.statistics.ended = self._reader.stopped
        return self._left > 0 and not self.statistics.ended
