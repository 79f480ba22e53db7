"""Guesses the next tokens, so that one step can check several."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Buffer

RULES = ("exact", "top_p")
_LONGEST_MATCH, _SHORTEST_MATCH = 4, 2
_CANDIDATES = 16  # The most that the top-p rule accepts.
_PROBES_TO_RESUME = 2


class Drafter(Protocol):
    """A source of guesses."""

    probe_interval: int  # The steps between guesses while drafts fail.

    def propose(self, tokens: list[int], count: int) -> Future[list[int]]:
        """At most so many tokens that may follow. `tokens` only ever grow."""


class PromptLookup:
    """Proposes what followed the last few tokens when they last occurred."""

    probe_interval = 1

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> Future[list[int]]:
        proposal = Future[list[int]]()
        proposal.set_result(self.look_up(tokens, count))
        return proposal

    def look_up(self, tokens: list[int], count: int) -> list[int]:
        sizes = range(_LONGEST_MATCH, _SHORTEST_MATCH - 1, -1)
        for end in range(self._indexed, len(tokens)):
            for size in sizes:
                self._ends[tuple(tokens[max(end - size, 0) : end])] = end
        self._indexed = len(tokens)
        for size in sizes:
            if start := self._ends.get(tuple(tokens[-size:])):
                return [tokens[start + i % (len(tokens) - start)] for i in range(count)]  # A loop goes round.
        return []


class Speculation:
    """Adapts the length of one request's drafts.

    The draft length starts at zero, where a guess is only a probe: it is compared with the next token, and costs the
    model nothing. Two right probes in a row turn drafting on.
    """

    def __init__(self, drafter: Drafter, most: int, rule: str, window: int) -> None:
        self._drafter, self._most, self._rule, self._window = drafter, most, rule, window
        self.length, self._pause, self._right_probes = 0, 0, 0
        self._probe: list[int] = []

    def propose(self, tokens: list[int], room: int) -> Future[list[int]] | None:
        """Asks the drafter what follows `tokens`, which end with those of the last step, if it is time to."""
        if self._probe:
            self._right_probes = self._right_probes + 1 if self._probe == tokens[-1:] else 0
            self._pause = 0 if self._right_probes else self._drafter.probe_interval - 1
            self._probe = []
            if self._right_probes == _PROBES_TO_RESUME:
                self.length, self._right_probes = min(2, self._most), 0
        if self.length:
            return self._drafter.propose(tokens, min(self.length, room)) if room else None
        if self._pause:
            self._pause -= 1
            return None
        return self._drafter.propose(tokens, 1)

    def draft(self, proposal: list[int]) -> list[int]:
        """What the next step should compute of the drafter's answer."""
        if self.length:
            return proposal
        self._probe = proposal
        if not proposal:
            self._right_probes = 0
        return []

    def adapt(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self.length = min(self.length + 2, self._most)
        else:
            self.length = self.length - 1 if 2 * accepted >= drafted else min(self.length // 2, 2 * accepted)
            self._pause = 0 if self.length else self._drafter.probe_interval - 1

    def verify(self, sampler: Sampler, rows: Sequence[Buffer], draft: list[int]) -> Iterator[int]:
        """Yields the accepted part of a draft, and then a token of the model's own. Row i precedes `draft[i]`."""
        for index, guess in enumerate(draft):
            if self._rule == "exact":
                # Drawing as if there were no draft keeps the distribution, and even a seed's text.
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
