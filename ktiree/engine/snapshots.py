"""Decides where a request keeps snapshots, in a model with sliding windows or recurrent layers.

A later prompt can reuse a sequence only up to a snapshot, so snapshots go where prompts are likely to diverge.
"""

from collections.abc import Collection
from dataclasses import dataclass

from ktiree.engine.request import Request
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import PrefixCache, rounded_down
from ktiree.kvcache.prompt_store import Hit
from ktiree.kvcache.states import START_SLOT
from ktiree.tables.layouts import BLOCK_TOKENS

_MIN_KEPT, _MAX_KEPT = 2, 8  # Per sequence, besides the pinned snapshots and the one at its last token.
_MAX_PINNED_TURNS = 3  # Besides the system prompt.
_SPACING = 512  # Of the snapshots within a prompt, before they are thinned out.
_NEAR = 16  # Recomputing this few tokens is not worth another snapshot.


@dataclass
class SnapshotPlan:
    """The positions at which one request should have snapshots."""

    pinned: set[int]  # The ends of the system prompt and of the latest user turns. Later steps never drop these.
    branch_points: set[int]  # Where the next prompt is expected to diverge from this sequence.
    others: set[int]  # These bound the cost of any other edit, as does a snapshot after each block of the reply.
    prompt_length: int

    def __contains__(self, position: int) -> bool:
        is_in_reply = position > self.prompt_length and position % BLOCK_TOKENS == 0
        return is_in_reply or position in self.pinned or position in self.branch_points or position in self.others


class Snapshots:
    def __init__(self, cache: CacheManager[Group], prefixes: PrefixCache, reasoning_ends: Collection[int]) -> None:
        assert cache.states
        self._cache, self._prefixes = cache, prefixes
        self._reply_breaks = {*prefixes.message_ends, *reasoning_ends}
        self._capacity = cache.states.capacity
        # Above this many used slots, the prefix cache loses its snapshots, and running requests take only pinned
        # snapshots and branch points.
        self._budget = self._capacity // 2
        self._max_kept = max(_MIN_KEPT, min(self._budget // 6, _MAX_KEPT))  # So that several conversations fit.

    @property
    def free_slots(self) -> int:
        return self._capacity - self._cache.used_slots

    def plan(self, request: Request, allocation: Allocation, common: int, pinned: Collection[int]) -> SnapshotPlan:
        """Plans the snapshots of a newly admitted request.

        Args:
            common: Its longest common prefix with another sequence, whether or not it could resume there.
            pinned: The pinned snapshots of the sequence that it continues.
        """
        tokens, cached = request.tokens, request.cached
        last = len(tokens) - 1  # The same prompt again would need that token's logits.
        ends = [at + 1 for at in range(cached, last) if tokens[at] in self._prefixes.message_ends]
        own = {rounded_down(tokens, min(end, last), self._prefixes.message_ends) for end in request.turn_ends}
        if not (cached or own):
            own = set(ends[:1])
        candidates = sorted(each for each in {*pinned, *own} if each in allocation.snapshots or cached < each in own)
        kept = {*candidates[:1], *candidates[-_MAX_PINNED_TURNS:]}
        points = set(ends[-2:])
        for position in (last, min(common, last)):
            if position > cached and not any(position - _NEAR <= each <= position for each in points | kept):
                points.add(position)
        others = {*allocation.snapshots, *range(_SPACING, last, _SPACING)}
        return SnapshotPlan(kept, points, others, request.prompt_length)

    def prune(self, request: Request, allocation: Allocation, plan: SnapshotPlan) -> None:
        """Frees the snapshots and window pages that a step has made useless. Older snapshots are thinned out."""
        cached = request.cached
        kept = sorted(each for each in allocation.snapshots.keys() - plan.pinned if each < cached and each in plan)
        while len(kept) > self._max_kept:
            gaps = zip([0, *kept], kept, [*kept[1:], cached], strict=False)
            worth = [
                (own in plan.branch_points, (after - before) / (cached - own + BLOCK_TOKENS), own)
                for before, own, after in gaps
            ]
            kept.remove(min(worth)[-1])
        self._cache.keep_only(allocation, cached, [*kept, *(each for each in plan.pinned if each < cached), cached])

    def evict(self, wanted: int) -> bool:
        """Evicts snapshots from the prefix cache, and tells whether `wanted` new ones then fit in the budget."""
        while self._cache.used_slots + wanted > self._budget:
            if not self._prefixes.can_evict:
                return False
            self._prefixes.evict_snapshot()
        return True

    def make_room_to_restore(self, allocation: Allocation, hit: Hit, spared: int) -> bool:
        """Allocates the state slots and window pages of a saved sequence, and tells whether there was room.

        If room is short, only the pinned snapshots are restored, or only the last one. `spared` slots stay free.
        """
        for wanted in (hit.record.snapshots, hit.record.pinned, []):
            positions = sorted({hit.length, *(each for each in wanted if each < hit.length)})
            self.evict(len(positions))
            while not (fits := self._cache.has_blocks_for_restore(allocation, hit.length, positions)):
                if not self._prefixes.can_evict:
                    break
                self._prefixes.evict_block()
            if fits and self.free_slots >= len(positions) + spared:
                self._cache.allocate_for_restore(allocation, hit.length, positions)
                return True
        return False

    def place(
        self, request: Request, allocation: Allocation, tokens: list[int], drafts: int, plan: SnapshotPlan, spared: int
    ) -> int:
        """Allocates state slots for the snapshots that a step will write, and returns the slot that it starts from.

        The last `drafts` of the `tokens` are speculative. The step must leave a snapshot before each draft token and
        after the last token. Planned snapshots are added if there is room. `spared` slots stay free.
        """
        start, end = request.cached, request.cached + len(tokens) - drafts
        if start >= request.prompt_length:  # Templates often rewrite a reply from the end of its reasoning on.
            plan.branch_points |= {at + 1 for at, token in enumerate(tokens, start) if token in self._reply_breaks}

        def can_afford(position: int) -> bool:
            is_needed = position in plan.pinned or position in plan.branch_points
            if not is_needed and start < position < end - self._max_kept * _SPACING:
                return False  # It would evict another sequence's snapshot, only to be thinned out after this step.
            is_within_budget = self.evict(1)
            return (is_within_budget or is_needed) and self.free_slots > spared + 1 + drafts

        source = allocation.snapshots.get(start, START_SLOT)
        replaced = None if start in plan and can_afford(start) else start
        for position in range(start + 1, end + drafts + 1):
            if position >= end or (position in plan and can_afford(position)):
                self._cache.add_snapshot(allocation, position, instead_of=replaced)
                replaced = None
        return source
