"""Chooses tokens from logits."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Buffer, aligned, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of

_COLDEST = 1e-30  # Below this, dividing by the temperature is no longer defined in float32.


class NotFiniteError(ArgumentError):
    """No token can be chosen from such logits."""


class Sampler:
    """The settings, history and random state of one request.

    Penalties apply first, to the tokens that it has chosen or recorded; then the temperature, top-k, top-p and min-p.
    `end_tokens` are banned until it has had `min_tokens`.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        banned_tokens: Collection[int] = (),
        min_tokens: int = 0,
        end_tokens: Collection[int] = (),
        runtime: Runtime | ExecutionContext | None = None,
    ) -> None:
        self._execution = runtime if isinstance(runtime, ExecutionContext) else execution_of(runtime)
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._top_k = 0 if top_k is None else arguments.integer("top_k", top_k, 0)
        self._top_p = 1.0 if top_p is None else arguments.real("top_p", top_p, 0, 1)
        min_p = 0.0 if min_p is None else arguments.real("min_p", min_p, 0, 1)
        self._log_min_p = math.log(min_p) if min_p else -math.inf
        self._is_greedy = min(self._temperature, self._top_p) < _COLDEST
        self._random = np.random.default_rng(None if seed is None else arguments.integer("seed", seed, 0, 2**64 - 1))
        self._penalties = (
            arguments.real("repetition_penalty", repetition_penalty, 1e-3, 1e3),
            arguments.real("frequency_penalty", frequency_penalty, -1e6, 1e6),
            arguments.real("presence_penalty", presence_penalty, -1e6, 1e6),
        )
        self._banned, self._ends = banned_tokens, end_tokens
        self._min_tokens, self._seen = arguments.integer("min_tokens", min_tokens, 0), 0
        self._vocabulary = 0
        self._barred: list[int] = []
        self._counts: Buffer | None = None
        self._token = Buffer(empty((), np.int64))

    def prepare(self, vocabulary: int) -> None:
        """Checks the tokens in the settings. The first logits do that too."""
        self._banned = arrays.token_ids("banned_tokens", self._banned, vocabulary)
        ends = arrays.token_ids("end_tokens", self._ends, vocabulary)
        self._barred = sorted({*self._banned, *(ends if self._min_tokens else ())})
        if len(self._barred) == vocabulary:
            raise ArgumentError("banned_tokens and min_tokens leave no token to choose")
        self._vocabulary = vocabulary

    def __call__(self, logits: Any) -> int:
        """Chooses from logits [vocabulary], and records the choice."""
        row = self._penalized(logits)
        if self._is_greedy:
            self._call("greedy", row, self._token)
        else:
            if self._top_p < 1:
                row = self._filter("keep_top_p", row, self._temperature, self._top_p)
            uniform = Buffer(empty(row.array.shape, np.float32))
            self._random.random(dtype=np.float32, out=uniform.array)
            self._call("draw", row, self._temperature, self._log_min_p, uniform, self._token)
        if (token := int(self._token.array)) < 0:
            raise NotFiniteError("the logits hold NaN or infinity, or none that may be chosen is finite")
        return self.record(token)

    def candidates(self, logits: Any, count: int) -> tuple[list[int], int]:
        """The likeliest tokens that could be chosen, best first, and how many of them it takes to reach top-p."""
        row = self._penalized(logits)
        ids, _, within = _candidates(
            self._execution,
            row.array[None],
            [0.0 if self._is_greedy else self._top_p],
            min(arguments.integer("count", count, 1), self._vocabulary),
            1.0 if self._is_greedy else self._temperature,
        )
        best = row.array[ids[0]]
        floor = -np.inf if self._is_greedy else best[0] + self._temperature * self._log_min_p
        possible = ids[0][np.isfinite(best) & (best >= floor)].tolist()
        return possible, min(int(within[0]), len(possible))

    def record(self, token: int) -> int:
        """Adds a token that was chosen elsewhere to the history, and returns it."""
        if not self._vocabulary:
            raise ArgumentError("the sampler has seen no logits; call prepare(vocabulary) first")
        if counts := self._token_counts():
            token = arguments.integer("token", token, 0, self._vocabulary - 1)
            counts.array[token] += counts.array[token] >= 0
        self._seen += 1
        return token

    def _token_counts(self) -> Buffer | None:
        """How often each token has occurred, or -1 while it is banned. Made late, as many requests may wait."""
        if self._counts is None and (self._barred or self._penalties != (1, 0, 0)):
            counts = np.zeros(self._vocabulary, np.float32)
            counts[self._barred] = -1
            self._counts = Buffer(counts)
        return self._counts

    def _penalized(self, logits: Any) -> Buffer:
        """Applies bans and penalties, then top-k."""
        if not isinstance(row := logits, Buffer):
            row = Buffer(aligned(arrays.activations("logits", logits, self._vocabulary or "V"), np.float32))
        if not self._vocabulary:
            self.prepare(arguments.integer("the number of logits", row.array.size, 1))
        if counts := self._token_counts():
            if self._seen >= self._min_tokens and len(self._barred) > len(set(self._banned)):
                counts.array[list(set(self._barred).difference(self._banned))] = 0
                self._barred = []
            row = self._filter("penalize", row, counts, *self._penalties)
        if 0 < self._top_k < self._vocabulary and not self._is_greedy:
            row = self._filter("keep_top_k", row, float(self._top_k))
        return row

    def _filter(self, function: str, logits: Buffer, *settings: Argument) -> Buffer:
        kept = Buffer(empty(logits.array.shape, np.float32))
        self._call(function, logits, *settings, kept)
        return kept

    def _call(self, function: str, *operands: Argument) -> None:
        # One row is too little work to wake the workers for.
        self._execution.inline.call(self._execution.module("sampling"), function, *operands)


def top_p_candidates(logits: Any, top_p: Any, count: int, *, runtime: Runtime | None = None) -> tuple[Any, Any, Any]:
    """Each row's `count` likeliest ids, their probabilities, and how many of them it takes to reach its `top_p`.

    `logits` is [T, vocabulary], and `top_p` a number or [T]. The lower id wins a tie.
    """
    rows = arrays.activations("logits", logits, "T", "V")
    shares = arrays.per_item("top_p", top_p, len(rows))
    found = _candidates(execution_of(runtime), rows, shares, arguments.integer("count", count, 1, rows.shape[1]), 1.0)
    ids, probabilities, within = (arrays.like(each, logits) for each in found)
    return ids, probabilities, within


def _candidates(
    execution: ExecutionContext, logits: Any, top_p: Any, count: int, temperature: float
) -> tuple[Any, ...]:
    shape = len(logits), count
    results = empty(shape, np.int64), empty(shape, np.float32), empty(shape[:1], np.int64)
    if len(logits):
        inputs = (Buffer(aligned(np.asarray(each), np.float32)) for each in (logits, top_p))
        execution.inline.call(
            execution.module("sampling"), "candidates", *inputs, count, temperature, *map(Buffer, results)
        )
    return results
