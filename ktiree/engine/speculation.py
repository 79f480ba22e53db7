"""Speculative decoding: proposes draft tokens, so that one step can verify several."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from ktiree.engine.draft_policy import HeadRequest
from ktiree.kvcache.prefixes import common_length
from ktiree.ops.guessing import Guesser
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Buffer

DRAFT_KINDS = ("mtp", "lookup", "mtp+lookup", "off")
RULES = ("exact", "top_p")
_MAX_NGRAM, _MIN_NGRAM = 4, 2
_CANDIDATES = 16  # The top-p rule accepts a draft token only among this many top tokens.
_PROBES_TO_RESUME = 2


class Drafter(Protocol):
    """A source of draft tokens."""

    probe_interval: int  # The number of steps between probes while drafting is off.

    def propose(self, tokens: list[int], count: int, new_guesser: Callable[[], Guesser]) -> Future[list[int]]:
        """Proposes up to `count` tokens to follow `tokens`, which only grow from call to call."""


def completed(proposal: list[int]) -> Future[list[int]]:
    future = Future[list[int]]()
    future.set_result(proposal)
    return future


class PromptLookup:
    """N-gram drafting: proposes the tokens that followed the previous occurrence of the last few tokens."""

    probe_interval = 1

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int, new_guesser: Callable[[], Guesser]) -> Future[list[int]]:
        if not (found := self.look_up(tokens, count)):
            return completed([])
        guesser = new_guesser()
        return completed([guesser.record(token) for token in itertools.takewhile(guesser.allows, found)])

    def look_up(self, tokens: list[int], count: int) -> list[int]:
        sizes = range(_MAX_NGRAM, _MIN_NGRAM - 1, -1)
        for end in range(self._indexed, len(tokens)):
            for size in sizes:
                self._ends[tuple(tokens[max(end - size, 0) : end])] = end
        self._indexed = len(tokens)
        for size in sizes:
            if start := self._ends.get(tuple(tokens[-size:])):
                return [tokens[start + i % (len(tokens) - start)] for i in range(count)]  # Repeats a short cycle.
        return []


class Proposer:
    """Asks a drafter for one request's drafts, and adapts their length to how the earlier ones fared.

    The length starts at zero, where a proposal is only a probe: it is compared with the next token, and costs the
    target model nothing. Two correct probes in a row turn drafting on.
    """

    def __init__(self, drafter: Drafter, max_length: int) -> None:
        self._drafter, self._max_length = drafter, max_length
        self.length, self._pause, self._correct_probes = 0, 0, 0
        self._proposal: list[int] = []
        self._position = 0  # Where the last proposal began.

    def propose(self, tokens: list[int], room: int, new_guesser: Callable[[], Guesser]) -> Future[list[int]] | None:
        """Requests a draft or a probe to follow `tokens`, which include the last step's, if one is due."""
        if self._proposal:
            self._adapt(self._proposal, tokens[self._position :])
        self._proposal, self._position = [], len(tokens)
        if self.length:
            return self._drafter.propose(tokens, min(self.length, room), new_guesser) if room else None
        if self._pause:
            self._pause -= 1
            return None
        return self._drafter.propose(tokens, 1, new_guesser)

    def draft(self, proposal: list[int]) -> list[int]:
        """Returns the tokens of a proposal that the next step should verify, which is none for a probe."""
        self._proposal = proposal
        if not proposal:
            self._correct_probes = 0
        return proposal if self.length else []

    def _adapt(self, proposal: list[int], sampled: list[int]) -> None:
        correct = common_length(proposal, sampled)
        is_right = correct == min(len(proposal), len(sampled))
        if not self.length:
            self._correct_probes = self._correct_probes + 1 if is_right else 0
            if self._correct_probes == _PROBES_TO_RESUME:
                self.length, self._correct_probes = min(2, self._max_length), 0
        elif is_right:
            self.length = min(self.length + 2, self._max_length)
        else:
            self.length = self.length - 1 if 2 * correct >= len(proposal) else min(self.length // 2, 2 * correct)
        self._pause = 0 if self.length or is_right else self._drafter.probe_interval - 1


class Speculation:
    """One request's sources of drafts, and the rule by which it accepts them."""

    def __init__(
        self, proposer: Proposer | None, head: HeadRequest | None, rule: str = "exact", window: int = 0
    ) -> None:
        self.proposer, self.head, self._rule, self._window = proposer, head, rule, window

    def verify(self, sampler: Sampler, rows: Sequence[Buffer], draft: list[int]) -> Iterator[int]:
        """Yields the accepted draft tokens, and then a sampled one. `rows[i]` holds the logits for `draft[i]`."""
        for index, guess in enumerate(draft):
            if self._rule == "exact":
                # Sampling as if there were no draft preserves the distribution, and even a seed's text.
                token = sampler(rows[index])
                yield token
                if token != guess:
                    return
                continue
            ranked, within = sampler.candidates(rows[index], _CANDIDATES)
            if guess in ranked[:within]:
                yield sampler.record(guess)
                continue
            end = index + 1 + self._window
            following = range(index + 1, end)
            if not (
                index + 1 < end <= len(draft)
                and ranked[1:2] == [guess]
                and all(sampler.candidates(rows[each], 1)[0] == [draft[each]] for each in following)
            ):
                end = index
            yield from map(sampler.record, draft[index:end])
            yield sampler(rows[end])
            return
        yield sampler(rows[len(draft)])
