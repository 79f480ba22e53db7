"""Decides after which tokens a request keeps snapshots, in a model with windows or recurrent layers.

A later prompt can reuse a sequence only up to a snapshot, so those go where prompts are likely to part.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ktiree.kvcache.manager import STEP_TOKENS, Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import PrefixCache
from ktiree.kvcache.states import START_SLOT

_MOST_KEPT = 8  # By one sequence, besides that of its last token.
_NEAR = 16  # So few tokens are not worth a snapshot.


@dataclass
class Wishes:
    """The positions at which one request would have snapshots."""

    marks: set[int]  # Where another prompt is expected to part from it.
    others: set[int]  # These bound what any other edit costs.

    def __contains__(self, position: int) -> bool:
        return position in self.marks or position in self.others


class Snapshots:
    def __init__(self, cache: CacheManager[Group], prefixes: PrefixCache) -> None:
        assert cache.states
        self._cache, self._prefixes, self._message_ends = cache, prefixes, prefixes.message_ends
        self._capacity = cache.states.capacity
        # Beyond so many snapshots in all, finished sequences lose theirs, and running ones take only what they must.
        self._budget = self._capacity // 2

    @property
    def free_slots(self) -> int:
        return self._capacity - self._cache.used_slots

    def wishes(self, tokens: Sequence[int], allocation: Allocation, cached: int, common: int) -> Wishes:
        """For a prompt that resumes after `cached` tokens, though another sequence had `common` ones like its own."""
        last = len(tokens) - 1  # The same prompt again would need that token's logits.
        ends = [at + 1 for at in range(cached, last) if tokens[at] in self._message_ends]
        marks = {*ends[-2:], *(() if cached else ends[:1])}
        for position in (last, min(common, last)):
            if position > cached and not any(position - _NEAR <= mark <= position for mark in marks):
                marks.add(position)
        return Wishes(marks, {*allocation.snapshots, *range(STEP_TOKENS, last, STEP_TOKENS)})

    def tidy(self, allocation: Allocation, cached: int, wishes: Wishes) -> None:
        """After a step, gives up what is behind or beyond the request. Older snapshots are kept farther apart."""
        kept = sorted(position for position in allocation.snapshots if position < cached and position in wishes)
        while len(kept) > _MOST_KEPT:
            gaps = zip(kept, kept[1:], [*kept[2:], cached], strict=False)
            worth = [
                (own in wishes.marks, (after - before) / (cached - own + STEP_TOKENS), own)
                for before, own, after in gaps
            ]
            kept.remove(min(worth)[-1])
        self._cache.keep_only(allocation, cached, [*kept, cached])

    def evict(self, wanted: int) -> bool:
        """Has finished sequences give up snapshots, and tells whether so many more are then within the budget."""
        while self._cache.used_slots + wanted > self._budget:
            if not self._prefixes:
                return False
            self._prefixes.evict_snapshot()
        return True

    def place(self, allocation: Allocation, start: int, end: int, drafts: int, wishes: Wishes, spared: int) -> int:
        """Gives slots to the positions that a step must leave or should, and returns the slot that it starts from.

        Those that it must leave are `end`, and one for each drafted token after it. `spared` slots stay free.
        """

        def can_afford_one() -> bool:
            return self.evict(1) and self.free_slots > spared + 1 + drafts

        source = allocation.snapshots.get(start, START_SLOT)
        replaced = None if start in wishes and can_afford_one() else start
        for position in range(start + 1, end + drafts + 1):
            if position >= end or (position in wishes and can_afford_one()):
                self._cache.add_snapshot(allocation, position, instead_of=replaced)
                replaced = None
        return source
