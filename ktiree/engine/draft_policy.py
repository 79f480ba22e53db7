"""What decides the length of a draft head's drafts: how often its guesses are right, and what they cost."""

import collections
import statistics
from collections.abc import Iterable

import numpy as np

from ktiree.ops.guessing import Guess
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import PADDING

# The head considers only some of the vocabulary. Tokenizers number their tokens roughly from common to rare.
_COMMON_SHARE, _MIN_COMMON_TOKENS = 8, 32768
_CONFIDENCE_LEVELS = 4
_PRIOR_WEIGHT, _PRIOR_ACCEPTANCE, _MEMORY = 2, 0.7, 0.95
_GOOD_ACCEPTANCE = 0.8
_LONGEST_PAUSE = 16  # While a request does not draft, the steps between guesses double with each miss, up to this.
_PRIOR_TOKEN_SHARE, _PRIOR_HEAD_SHARE = 0.35, 0.05  # Of a step for one sequence.
_KEPT_SAMPLES, _ENOUGH_SAMPLES = 15, 6
_FRESH_STEPS = 3  # A step is compared with a plain one only so soon after it, as the machine's speed drifts.
_FIRST_INTERVAL, _LATER_INTERVAL = 8, 64  # The steps between two such comparisons.


class _Rate:
    """Counts hits and tries, of which the older ones fade."""

    hits = tries = 0.0

    def add(self, is_hit: bool) -> None:
        self.hits, self.tries = _MEMORY * self.hits + is_hit, _MEMORY * self.tries + 1

    def estimate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.tries + _PRIOR_WEIGHT)


class HeadRequest:
    """What one request has learned about the head's guesses, and which tokens the head considers for it."""

    def __init__(self, vocab_size: int, max_length: int, end_tokens: Iterable[int]) -> None:
        self.max_length = max_length
        self._groups = np.zeros(-(-vocab_size // PADDING), bool)
        self._groups[: max(vocab_size // _COMMON_SHARE, _MIN_COMMON_TOKENS) // PADDING] = True
        self._groups[[token // PADDING for token in end_tokens]] = True
        self._overall, self._by_level = _Rate(), [_Rate() for _ in range(_CONFIDENCE_LEVELS)]
        self._guesses: list[Guess] = []
        self._position, self._pause, self._backoff = 0, 0, 1

    @property
    def acceptance(self) -> float:
        """Returns the chance of a guess that has not been made yet."""
        return self._overall.estimate(_PRIOR_ACCEPTANCE)

    @property
    def is_probe_due(self) -> bool:
        return self._pause <= 0

    @property
    def groups(self) -> Array:
        """Marks the groups of 32 tokens to consider: the common ones, and all that occur in the request."""
        return self._groups

    def chance_of(self, guess: Guess) -> float:
        """Corrects the head's confidence by how such guesses have fared, which also reflects the temperature."""
        return self._rate_of(guess).estimate(guess.confidence)

    def observe(self, tokens: list[int]) -> None:
        """Judges the last guesses by the tokens that have been sampled since, whether or not they were verified."""
        new, self._position, self._pause = tokens[self._position :], len(tokens), self._pause - 1
        self._groups[np.array(new, np.int64) // PADDING] = True
        for guess, token in zip(self._guesses, new, strict=False):
            for rate in (self._overall, self._rate_of(guess)):
                rate.add(guess.token == token)
            if guess.token != token:
                self._pause = self._backoff = min(2 * self._backoff, _LONGEST_PAUSE)
                break
            self._backoff = 1
            self._pause = 0 if self.acceptance < _PRIOR_ACCEPTANCE else _LONGEST_PAUSE
        self._guesses = []

    def record(self, guess: Guess) -> None:
        self._guesses.append(guess)

    def _rate_of(self, guess: Guess) -> _Rate:
        return self._by_level[min(int(guess.confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)]


class DraftCosts:
    """Measures what drafts cost at one size of batch and context, in units of one sequence's share of a plain step."""

    def __init__(self, sequences: int) -> None:
        # The larger the batch, the less of a step's time is shared among its tokens.
        share = sequences / (1 + _PRIOR_TOKEN_SHARE * (sequences - 1))
        self._token_costs = collections.deque([_PRIOR_TOKEN_SHARE * share], _KEPT_SAMPLES)
        self._head_costs = collections.deque([_PRIOR_HEAD_SHARE * share], _KEPT_SAMPLES)
        self._plain = 0, 0.0  # The sequences and the seconds of the last step without drafts.
        self._since_plain = self._since_sample = _FIRST_INTERVAL

    @property
    def token(self) -> float:
        """Returns the cost of verifying one more token."""
        return statistics.median(self._token_costs)

    @property
    def head(self) -> float:
        """Returns the cost of guessing one more token."""
        return statistics.median(self._head_costs)

    @property
    def may_pay(self) -> bool:
        """Tells whether a draft would gain anything with a good head."""
        return self.token + self.head < _GOOD_ACCEPTANCE

    @property
    def wants_plain_step(self) -> bool:
        return self._is_due and self._since_plain >= _FRESH_STEPS

    @property
    def wants_draft(self) -> bool:
        """Tells whether a step should verify a draft just to be timed."""
        return self._is_due and self._since_plain < _FRESH_STEPS

    def add_step(self, sequences: int, draft_tokens: int, seconds: float) -> None:
        """Records a step in which all sequences decoded."""
        self._since_plain, self._since_sample = self._since_plain + 1, self._since_sample + 1
        plain_sequences, plain_seconds = self._plain
        if not draft_tokens:
            self._plain, self._since_plain = (sequences, seconds), 0
        elif self._since_plain <= _FRESH_STEPS and sequences == plain_sequences:
            self._token_costs.append(max(seconds / plain_seconds - 1, 0) * sequences / draft_tokens)
            self._since_sample = 0

    def add_guesses(self, count: int, seconds: float) -> None:
        plain_sequences, plain_seconds = self._plain
        if plain_seconds:
            self._head_costs.append(seconds / count * plain_sequences / plain_seconds)

    @property
    def _is_due(self) -> bool:
        is_urgent = self.may_pay and len(self._token_costs) <= _ENOUGH_SAMPLES
        return self._since_sample >= (_FIRST_INTERVAL if is_urgent else _LATER_INTERVAL)
