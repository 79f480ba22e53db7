"""The prefix cache: finished sequences, which keep their blocks until other requests need them.

A cache hit is a side channel, visible in `cached_tokens` and in latency. So sequences of different scopes share
nothing. Within a scope, a request reuses only whole blocks or whole messages of another, unless it contains the
other's whole prompt. A client therefore cannot guess another's prompt one token at a time.
"""

import array
import bisect
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.tables.layouts import BLOCK_TOKENS


@dataclass(eq=False)
class Prefix:
    """A finished sequence whose keys and values are all in the cache."""

    tokens: "array.array[int]"
    allocation: Allocation
    scope: str
    # For each request merged into it, the lengths from that request's whole prompt to its last token. A match of such
    # a length is not rounded down.
    replies: list[range]
    pinned: set[int] = field(default_factory=set)  # Snapshots that continuations of this sequence keep too.
    branch_points: set[int] = field(default_factory=set)  # Other snapshots that survive when slots are short.
    save_hold: Allocation | None = None  # The fork that pins its blocks during a save to disk, and is then emptied.

    @property
    def is_being_saved(self) -> bool:
        return bool(self.save_hold and self.save_hold.tables[0])


class Match(NamedTuple):
    """The finished sequence that matches a prompt best."""

    prefix: Prefix
    common: int  # The length of the common prefix, rounded down as `shareable_length` requires.


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the common prefix of two sequences of the same type."""
    length, limit = 0, min(len(first), len(second))
    for step in (16 * BLOCK_TOKENS, BLOCK_TOKENS, 1):
        while length + step <= limit and first[length : length + step] == second[length : length + step]:
            length += step
    return length


def rounded_down(tokens: Sequence[int], length: int, message_ends: Collection[int]) -> int:
    """Returns the last end of a block or of a message within the first `length` tokens."""
    block_end = length - length % BLOCK_TOKENS
    return next((end for end in range(length, block_end, -1) if tokens[end - 1] in message_ends), block_end)


def shareable_length(tokens: Sequence[int], common: int, replies: list[range], message_ends: Collection[int]) -> int:
    """Returns how many of its `common` tokens a prompt may reuse from a sequence that has these `replies`."""
    exact = (min(common, each[-1]) for each in replies if each.start <= common)
    return max([rounded_down(tokens, common, message_ends), *exact])


class PrefixCache:
    """Finished sequences, which it iterates in eviction order. `message_ends` are the tokens that end a message."""

    def __init__(self, manager: CacheManager[Group], message_ends: Collection[int] = ()) -> None:
        self._manager, self.message_ends = manager, message_ends
        self._by_age = OrderedDict[Prefix, None]()
        self._by_tokens: list[Prefix] = []  # Sorted, so that bisection finds the longest match.

    def __iter__(self) -> Iterator[Prefix]:
        return iter(list(self._by_age))

    def __bool__(self) -> bool:
        return bool(self._by_age)

    @property
    def can_evict(self) -> bool:
        """Tells whether any sequence can be evicted. Evicting one that is being saved would free nothing."""
        return any(self._evictable())

    @property
    def latest(self) -> Prefix:
        return next(reversed(self._by_age))

    def add(
        self, tokens: Sequence[int], allocation: Allocation, scope: str = "", prompt_length: int = 0
    ) -> Prefix | None:
        """Takes over the blocks of a finished sequence, replacing a cached sequence that is a prefix of it."""
        length = self._manager.resumable(allocation, len(tokens))
        self._manager.truncate(allocation, length)
        if not length:
            return None
        replies = [range(min(prompt_length, length), length + 1)]
        prefix = Prefix(array.array("i", tokens[:length]), allocation, scope, replies)
        place = self._place(scope, prefix.tokens)
        before = self._by_tokens[place - 1] if place else None
        if before and before.scope == scope and before.tokens == prefix.tokens[: len(before.tokens)]:
            # The replaced sequence's client must not be able to detect the replacement.
            prefix.replies = merged_ranges([*before.replies, *replies])
            prefix.save_hold = before.save_hold
            self.remove(before)
        self._by_tokens.insert(self._place(scope, prefix.tokens), prefix)
        self._by_age[prefix] = None
        return prefix

    def supersede(self, prefix: Prefix) -> None:
        """Moves a sequence to the front of the eviction order, since its conversation has branched off from it."""
        self._by_age.move_to_end(prefix, last=False)

    def longest_match(self, tokens: Sequence[int], scope: str = "") -> Match | None:
        """Finds the sequence that lets the most `tokens` be reused, not counting the last token."""
        wanted = array.array("i", tokens)
        place, last = self._place(scope, wanted), max(len(wanted) - 1, 0)
        match, best = None, (-1, -1)
        for farther in (range(place - 1, -1, -1), range(place, len(self._by_tokens))):
            common = rounded = len(wanted)  # Sequences that are farther away have no more in common.
            for prefix in map(self._by_tokens.__getitem__, farther):
                if prefix.scope != scope or (min(common, last), common) <= best:
                    break
                if (min(rounded, last), rounded) <= best and prefix.replies[0].start > common:
                    continue
                common = common_length(prefix.tokens, wanted)
                rounded = rounded_down(wanted, common, self.message_ends)
                known = shareable_length(wanted, common, prefix.replies, self.message_ends)
                if (rating := (self._manager.resumable(prefix.allocation, min(known, last)), known)) > best:
                    match, best = Match(prefix, known), rating
        return match

    def remove(self, prefix: Prefix) -> None:
        del self._by_age[prefix]
        self._by_tokens.remove(prefix)
        self._manager.free(prefix.allocation)

    def evict_block(self) -> None:
        """Evicts the oldest sequence's last block, and any other blocks after its last remaining snapshot."""
        oldest = next(self._evictable())
        length = self._manager.resumable(oldest.allocation, (blocks_for(len(oldest.tokens)) - 1) * BLOCK_TOKENS)
        if not length:
            self.remove(oldest)
            return
        self._by_tokens.remove(oldest)
        del oldest.tokens[length:]
        self._by_tokens.insert(self._place(oldest.scope, oldest.tokens), oldest)
        self._manager.truncate(oldest.allocation, length)

    def evict_snapshot(self) -> None:
        """Evicts the oldest sequence's snapshot that is neither pinned nor a branch point, or else a whole sequence."""
        for prefix in self._evictable():
            positions = prefix.allocation.snapshots.keys()
            if spare := positions - {*prefix.pinned, *prefix.branch_points, len(prefix.tokens)}:
                self._manager.keep_only(prefix.allocation, len(prefix.tokens), positions - {min(spare)})
                return
        self.remove(next(self._evictable()))

    def _evictable(self) -> Iterator[Prefix]:
        return (prefix for prefix in self._by_age if not prefix.is_being_saved)

    def _place(self, scope: str, tokens: "array.array[int]") -> int:
        return bisect.bisect_right(self._by_tokens, (scope, tokens), key=lambda prefix: (prefix.scope, prefix.tokens))


def merged_ranges(ranges: list[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged
