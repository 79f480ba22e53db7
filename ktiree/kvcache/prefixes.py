"""The prefix cache: finished sequences, which keep their blocks until those are needed."""

import array
import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.layouts import BLOCK_TOKENS

_LAST_SNAPSHOTS = 3  # Before the last message, after it, and after the reply.


@dataclass(eq=False)
class Prefix:
    """Tokens whose keys and values are all in the cache."""

    tokens: "array.array[int]"
    allocation: Allocation


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences of the same type begin with alike."""
    length, most = 0, min(len(first), len(second))
    for step in (16 * BLOCK_TOKENS, BLOCK_TOKENS, 1):
        while length + step <= most and first[length : length + step] == second[length : length + step]:
            length += step
    return length


class PrefixCache:
    """Iterates from the sequence that loses its blocks first to the latest."""

    def __init__(self, manager: CacheManager[Group]) -> None:
        self._manager = manager
        self._by_age: dict[Prefix, None] = {}
        self._by_tokens: list[Prefix] = []  # Sorted, so that the longest match is beside a prompt's own place.

    def __iter__(self) -> Iterator[Prefix]:
        return iter(list(self._by_age))

    def __bool__(self) -> bool:
        return bool(self._by_age)

    @property
    def latest(self) -> Prefix:
        return next(reversed(self._by_age))

    def add(self, tokens: Sequence[int], allocation: Allocation) -> None:
        """Takes over the blocks of a sequence. It replaces one that it begins with."""
        length = self._manager.resumable(allocation, len(tokens))
        self._manager.truncate(allocation, length)
        if not length:
            return
        prefix = Prefix(array.array("i", tokens[:length]), allocation)
        place = self._place(prefix.tokens)
        if place and (before := self._by_tokens[place - 1]).tokens == prefix.tokens[: len(before.tokens)]:
            self.remove(before)
        self._by_tokens.insert(self._place(prefix.tokens), prefix)
        self._by_age[prefix] = None

    def longest_match(self, tokens: Sequence[int]) -> tuple[Prefix, int] | None:
        """The sequence from which most of `tokens` but the last can be resumed, and how many they have in common."""
        wanted = array.array("i", tokens)
        place = self._place(wanted)
        match, best = None, (-1, -1)
        for farther in (range(place - 1, -1, -1), range(place, len(self._by_tokens))):
            for prefix in map(self._by_tokens.__getitem__, farther):
                common = common_length(prefix.tokens, wanted)
                usable = min(common, max(len(wanted) - 1, 0))
                if (rating := (self._manager.resumable(prefix.allocation, usable), common)) > best:
                    match, best = (prefix, common), rating
                if usable <= best[0]:  # The next ones have no more in common.
                    break
        return match

    def remove(self, prefix: Prefix) -> None:
        del self._by_age[prefix]
        self._by_tokens.remove(prefix)
        self._manager.free(prefix.allocation)

    def evict_block(self) -> None:
        """Takes the last block from the oldest sequence, and any others after its last snapshot."""
        oldest = next(iter(self._by_age))
        length = self._manager.resumable(oldest.allocation, (blocks_for(len(oldest.tokens)) - 1) * BLOCK_TOKENS)
        if not length:
            self.remove(oldest)
            return
        self._by_tokens.remove(oldest)
        del oldest.tokens[length:]
        self._by_tokens.insert(self._place(oldest.tokens), oldest)
        self._manager.truncate(oldest.allocation, length)

    def evict_snapshot(self) -> None:
        """Takes an early one from the oldest sequence that has many, or else removes the oldest."""
        for prefix in self._by_age:
            if len(positions := sorted(prefix.allocation.snapshots)) > _LAST_SNAPSHOTS:
                self._manager.keep_only(prefix.allocation, len(prefix.tokens), positions[1:])
                return
        self.remove(next(iter(self._by_age)))

    def _place(self, tokens: "array.array[int]") -> int:
        return bisect.bisect_right(self._by_tokens, tokens, key=lambda prefix: prefix.tokens)
