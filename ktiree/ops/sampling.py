"""Samples tokens from logits."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments

_MIN_TEMPERATURE = 1e-30  # Below this, dividing by the temperature is not defined in float32.
_ONLY_IN_PROMPT = 0.5  # The count that marks a token which is in the prompt but not in the output.


class NotFiniteError(ArgumentError):
    """The logits hold NaN or infinity, so no token can be sampled."""


class Constraint(Protocol):
    """Restricts which tokens may come next, for constrained decoding."""

    def fill_mask(self, mask: Array) -> bool:
        """Fills an int32 bitmask of the allowed tokens. Returns False if every token is allowed."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Constraint | None":
        """Returns a copy that can advance by draft tokens, or None if the next tokens are free."""


class _Settings(NamedTuple):
    """One row's settings, in the order of `ukernels/ops/sampling.h`. Its index in each table follows them."""

    temperature: float  # Zero is greedy.
    top_k: float  # Zero is no limit.
    top_p: float
    min_p: float
    uniform: float
    repetition: float
    frequency: float
    presence: float


class _Tables(NamedTuple):
    """One row's optional arrays over the vocabulary."""

    counts: Buffer | None
    biases: Buffer | None
    masks: Buffer | None


class _Scratch(NamedTuple):
    """The small operands for sampling a single row."""

    token: Buffer
    settings: Buffer
    no_mask: Buffer


_COLUMNS = len(_Settings._fields) + len(_Tables._fields)


class Sampler:
    """The sampling settings, token history and random state of one request.

    Penalties are applied first, to the tokens sampled or recorded so far. `repetition_penalty` also applies to the
    `prompt`. Then come `logit_bias`, temperature, top-k, top-p and min-p. `end_tokens` are banned until there have been
    `min_tokens` tokens.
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
        logit_bias: Mapping[int, float] | None = None,
        banned_tokens: Collection[int] = (),
        min_tokens: int = 0,
        end_tokens: Collection[int] = (),
        prompt: Collection[int] = (),
        runtime: Runtime | ExecutionContext | None = None,
    ) -> None:
        self._execution = runtime if isinstance(runtime, ExecutionContext) else execution_of(runtime)
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._top_k = 0 if top_k is None else arguments.integer("top_k", top_k, 0)
        self._top_p = 1.0 if top_p is None else arguments.real("top_p", top_p, 0, 1)
        self._min_p = 0.0 if min_p is None else arguments.real("min_p", min_p, 0, 1)
        self._is_greedy = min(self._temperature, self._top_p) < _MIN_TEMPERATURE
        self._random = np.random.default_rng(None if seed is None else arguments.integer("seed", seed, 0, 2**64 - 1))
        self._penalties = (
            arguments.real("repetition_penalty", repetition_penalty, 1e-3, 1e3),
            arguments.real("frequency_penalty", frequency_penalty, -1e6, 1e6),
            arguments.real("presence_penalty", presence_penalty, -1e6, 1e6),
        )
        self._banned, self._ends = banned_tokens, end_tokens
        self._prompt = prompt if self._penalties[0] != 1 else ()
        self._min_tokens, self._seen = arguments.integer("min_tokens", min_tokens, 0), 0
        self._vocabulary = 0
        self._suppressed: list[int] = []
        self._bias_by_token = _checked_biases(logit_bias)
        self._counts: Buffer | None = None
        self._biases: Buffer | None = None
        self._mask: Buffer | None = None
        self._constraint: Constraint | None = None
        self._presampled: tuple[Buffer, int] | None = None

    def prepare(self, vocabulary: int) -> None:
        """Checks the settings' token ids against the vocabulary size. Otherwise the first call does so."""
        self._banned = arrays.token_ids("banned_tokens", self._banned, vocabulary)
        self._prompt = set(arrays.token_ids("prompt", self._prompt, vocabulary))
        ends = arrays.token_ids("end_tokens", self._ends, vocabulary)
        arrays.token_ids("logit_bias", list(self._bias_by_token), vocabulary)
        self._suppressed = sorted({*self._banned, *(ends if self._min_tokens else ())})
        if len(self._suppressed) == vocabulary:
            raise ArgumentError("banned_tokens and min_tokens leave no token to choose")
        self._vocabulary = vocabulary

    def __call__(self, logits: Any) -> int:
        """Samples a token from logits [vocabulary], and records it."""
        ahead, self._presampled = self._presampled, None
        if ahead and ahead[0] is logits:
            token = ahead[1]
        else:
            self._call("sample", self._checked(logits), self._next_settings(), self._scratch.token)
            token = int(self._scratch.token.array[0])
        if token < 0:
            raise NotFiniteError("the logits hold NaN or infinity, or none that may be chosen is finite")
        return self.record(token)

    def candidates(self, logits: Any, count: int) -> tuple[list[int], int]:
        """Returns up to `count` of the most likely allowed tokens, best first, and how many of them reach top-p."""
        row, size = self._checked(logits), self._vocabulary
        padded = Buffer(empty((1, size + -size % 16), np.float32))
        self._call("penalize", row, _Settings(0, 0, 1, 0, 0, *self._penalties), padded)
        scores = padded.array[:, :size]
        if 0 < self._top_k < size and not self._is_greedy:
            scores[scores < np.partition(scores[0], -self._top_k)[-self._top_k]] = -np.inf
        top_p, temperature = (0.0, 1.0) if self._is_greedy else (self._top_p, self._temperature)
        count = min(arguments.integer("count", count, 1), size)
        ids, _, within = _candidates(self._execution, scores, [top_p], count, temperature)
        best = scores[0, ids[0]]
        has_floor = self._min_p and not self._is_greedy
        floor = best[0] + self._temperature * math.log(self._min_p) if has_floor else -np.inf
        possible = ids[0][np.isfinite(best) & (best >= floor)].tolist()
        return possible, min(int(within[0]), len(possible))

    def record(self, token: int) -> int:
        """Adds a token that was chosen elsewhere to the history, and returns it."""
        if not self._vocabulary:
            raise ArgumentError("the sampler has seen no logits; call prepare(vocabulary) first")
        if counts := self._token_counts():
            token = arguments.integer("token", token, 0, self._vocabulary - 1)
            if (count := counts.array[0, token]) >= 0:
                counts.array[0, token] = int(count) + 1
        if self._constraint:
            self._constraint.advance(token)
        self._seen += 1
        return token

    @functools.cached_property
    def _scratch(self) -> _Scratch:
        """Allocates the operands on first use, since many requests may be waiting."""
        token, settings = empty((1,), np.int64), empty((1, _COLUMNS), np.float32)
        return _Scratch(Buffer(token), Buffer(settings), Buffer(np.zeros((1, 1), np.int32)))

    def _token_counts(self) -> Buffer | None:
        """Returns each token's count, or -1 while it is banned. They are allocated on first use, like `_scratch`."""
        if self._counts is None and (self._suppressed or self._penalties != (1, 0, 0)):
            counts = np.zeros((1, self._vocabulary), np.float32)
            counts[0, list(self._prompt)] = _ONLY_IN_PROMPT
            counts[0, self._suppressed] = -1
            self._counts = Buffer(counts)
        return self._counts

    def _current_counts(self) -> Buffer | None:
        """Returns the token counts, after unbanning the end tokens once `min_tokens` is reached."""
        counts = self._token_counts()
        if counts and self._seen >= self._min_tokens and len(self._suppressed) > len(set(self._banned)):
            for token in set(self._suppressed).difference(self._banned):
                counts.array[0, token] = _ONLY_IN_PROMPT if token in self._prompt else 0
            self._suppressed = []
        return counts

    def _tables(self) -> _Tables:
        if self._bias_by_token and self._biases is None:
            self._biases = Buffer(np.zeros((1, self._vocabulary), np.float32))
            self._biases.array[0, list(self._bias_by_token)] = list(self._bias_by_token.values())
        if self._constraint:
            self._mask = self._mask or Buffer(empty((1, -(-self._vocabulary // 32)), np.int32))
            if self._constraint.fill_mask(self._mask.array[0]):
                return _Tables(self._current_counts(), self._biases, self._mask)
        return _Tables(self._current_counts(), self._biases, None)

    def _checked(self, logits: Any) -> Buffer:
        """Returns the logits as a buffer [1, vocabulary]. The engine passes such a buffer already."""
        if not isinstance(row := logits, Buffer):
            row = Buffer(aligned(arrays.activations("logits", logits, self._vocabulary or "V"), np.float32)[None])
        if not self._vocabulary:
            self.prepare(arguments.integer("the number of logits", row.array.size, 1))
        return row

    def _next_settings(self) -> _Settings:
        if self._is_greedy:
            return _Settings(0, 0, 1, 0, 0, *self._penalties)
        top_k = self._top_k if self._top_k < self._vocabulary else 0
        uniform = self._random.random(dtype=np.float32)
        return _Settings(self._temperature, top_k, self._top_p, self._min_p, uniform, *self._penalties)

    def _call(self, function: str, row: Buffer, settings: _Settings, result: Buffer) -> None:
        counts, biases, mask = tables = self._tables()
        self._scratch.settings.array[0] = *settings, *(0 if table else -1 for table in tables)
        operands = row, self._scratch.settings, counts or row, biases or row, mask or self._scratch.no_mask, result
        # One row is too little work to wake the workers for.
        self._execution.inline.call(self._execution.module("sampling"), function, *operands)


def constrain(sampler: Sampler, constraint: Constraint) -> None:
    """Makes the sampler choose only tokens that the constraint allows, and advance it with each token."""
    sampler._constraint = constraint


def sample_batch(choices: Sequence[tuple[Sampler, Buffer]]) -> None:
    """Samples a batch in one call on the workers. Each sampler returns its token when next called with its row."""
    logits = _stacked([sampler._checked(row) for sampler, row in choices])
    samplers = [sampler for sampler, _ in choices]
    held: list[list[Buffer]] = [[] for _ in _Tables._fields]
    settings = []
    for sampler in samplers:
        places = []
        for rows, own in zip(held, sampler._tables(), strict=True):
            places.append(len(rows) if own else -1)
            if own:
                rows.append(own)
        settings.append([*sampler._next_settings(), *places])
    unread = logits, logits, samplers[0]._scratch.no_mask
    tables = [_stacked(rows) if rows else stand_in for rows, stand_in in zip(held, unread, strict=True)]
    tokens = Buffer(empty((len(samplers),), np.int64))
    samplers[0]._execution.call("sampling", "sample", logits, Buffer(np.array(settings, np.float32)), *tables, tokens)
    for (sampler, row), token in zip(choices, tokens.array.tolist(), strict=True):
        sampler._presampled = row, token


def _stacked(rows: Sequence[Buffer]) -> Buffer:
    whole = empty((len(rows), rows[0].array.size), rows[0].array.dtype)
    return Buffer(np.concatenate([row.array for row in rows], out=whole))


def _checked_biases(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"logit_bias must map token ids to numbers, not be a {type(given).__name__}")
    pairs = ((_as_id(token), bias) for token, bias in (given or {}).items())
    return {
        arguments.integer("a token id in logit_bias", token, 0): arguments.real("a logit_bias", bias, -1e6, 1e6)
        for token, bias in pairs
    }


def _as_id(key: object) -> object:
    """Converts a decimal string to an integer, because JSON keys are strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def top_p_candidates(logits: Any, top_p: Any, count: int, *, runtime: Runtime | None = None) -> tuple[Any, Any, Any]:
    """Returns each row's `count` most likely ids, their probabilities, and how many of them reach its `top_p`.

    `logits` is [T, vocabulary], and `top_p` is a scalar or [T]. The lower id wins a tie.
    """
    rows = arrays.activations("logits", logits, "T", "V")
    shares = arrays.broadcast_f32("top_p", top_p, len(rows))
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
        module = execution.module("sampling")
        execution.inline.call(module, "candidates", *inputs, count, temperature, *map(Buffer, results))
    return results
