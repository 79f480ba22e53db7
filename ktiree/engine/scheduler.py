"""Decides which tokens the next step computes, and gives them blocks. It holds no tensors.

Requests have a claim to blocks in the order of their arrival: each can take those of later ones. The first therefore
always advances, and each in turn becomes the first. One that has to wait for room lets later ones that fit go ahead.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from ktiree.engine.request import Request
from ktiree.engine.snapshots import SnapshotPlan, Snapshots
from ktiree.engine.step_budget import StepBudget
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import Prefix, PrefixCache, common_length
from ktiree.kvcache.states import START_SLOT
from ktiree.layouts import BLOCK_TOKENS

_Request = TypeVar("_Request", bound=Request)


class Work(NamedTuple, Generic[_Request]):
    """Tokens that go on from a request's cached ones, of which the last `rows` need logits."""

    request: _Request
    allocation: Allocation
    tokens: list[int]
    rows: int
    slot: int = START_SLOT  # Of the state before those tokens. The allocation's snapshots have those to be written.


class NoRoomError(Exception):
    """The first request does not fit, even with every other one preempted."""

    def __init__(self, request: Request) -> None:
        self.request = request


class Scheduler(Generic[_Request]):
    """Keeps the requests, and the prefix cache of those that have finished.

    Args:
        retained_tokens: Finished sequences lose their blocks before more than so many tokens' are in use.
        writes_previous_block: Computing a token also changes the block before its own.
        message_ends: The tokens that end a message of a chat.
        reasoning_ends: The tokens that end the reasoning of a reply.
    """

    def __init__(
        self,
        cache: CacheManager[Group],
        *,
        retained_tokens: int | None = None,
        writes_previous_block: bool = False,
        message_ends: Collection[int] = (),
        reasoning_ends: Collection[int] = (),
    ) -> None:
        self.cache, self.prefixes = cache, PrefixCache(cache, message_ends)
        self._retained_tokens, self._writes_previous_block = retained_tokens, writes_previous_block
        self.requests: dict[_Request, None] = {}  # In the order of their arrival.
        self.running: dict[_Request, Allocation] = {}  # Those that hold blocks.
        self.preemptions, self._turns = 0, itertools.count(1)
        self._snapshots = Snapshots(cache, self.prefixes, reasoning_ends) if cache.states else None
        self._waiting_for_prefix: dict[_Request, tuple[_Request, int]] = {}  # Who computes it, and its length.
        self._waiting_for_room: dict[_Request, list[_Request]] = {}  # The earlier requests that left too little.
        self._plans: dict[_Request, SnapshotPlan] = {}  # Of those that are running.

    def add(self, request: _Request) -> None:
        self.requests[request] = None

    def remove(self, request: _Request) -> None:
        """Ends or cancels a request. Its tokens stay in the cache until their blocks are needed."""
        self.requests.pop(request, None)
        self._waiting_for_prefix.pop(request, None)
        self._waiting_for_room.pop(request, None)
        if request in self.running:
            self._release(request)

    def preempt(self, request: _Request) -> None:
        """Takes a request's blocks. It recovers whatever is left of them when its turn comes again."""
        self.preemptions += 1
        self._release(request)

    def evict(self, allocation: Allocation, start: int, end: int, snapshots: int = 0) -> None:
        """Has finished sequences give way, until these positions and so many snapshots have room or none is left."""
        if self._snapshots:
            self._snapshots.evict(snapshots)
        while self.prefixes and not self.cache.has_room(allocation, start, end, most_tokens=self._retained_tokens):
            self.prefixes.evict_block()

    def plan(
        self, tokens_at: Callable[[int], int], most_rows: int, only: Callable[[_Request], bool] | None = None
    ) -> list[Work[_Request]]:
        """The next step's work, with its blocks ready. The caller then raises each request's `cached`.

        Args:
            tokens_at: How many tokens a step may have, given the length of its longest sequence.
            most_rows: How many rows of logits it may have.
            only: Leaves out the requests of which it is false.
        """
        for request in self._plans:
            self._tidy(request)
        if not (ready := self._ready_requests(only)):
            return []
        tokens = tokens_at(max(len(request.tokens) + len(request.draft) for request in ready))
        awaited: dict[_Request, int] = {}
        for leader, length in self._waiting_for_prefix.values():
            awaited[leader] = min(length, awaited.get(leader, length))
        budget = StepBudget(tokens, most_rows, ready, awaited)
        for request in budget.shares:
            request.last_turn = next(self._turns)
        shares = {request: budget.shares[request] for request in ready if request in budget.shares}
        return self._work(shares, min(budget.tokens, budget.rows))

    def _ready_requests(self, only: Callable[[_Request], bool] | None) -> list[_Request]:
        """Gives blocks to each request that can have them, in the order of arrival, and returns those requests."""
        ready: list[_Request] = []
        earlier: dict[_Request, None] = {}  # Those whose blocks a later request cannot take.
        for request in self.requests:
            if request.is_paused or (only and not only(request)):
                continue
            is_new = request not in self.running
            if is_new and (self._still_waits(request, earlier) or not self._admit(request, earlier)):
                continue
            if (not is_new or self._could_fit(request, earlier)) and self._make_room(request, earlier, len(ready)):
                ready.append(request)
            elif is_new:
                self._release(request)
                self._waiting_for_room[request] = list(earlier)
                continue
            earlier[request] = None
        return ready

    def _still_waits(self, request: _Request, earlier: dict[_Request, None]) -> bool:
        """Tells cheaply whether trying to start a request would end as it did the last time."""
        if request in self._waiting_for_prefix:
            leader, length = self._waiting_for_prefix[request]
            if leader in earlier and leader.cached < length:
                return True
            del self._waiting_for_prefix[request]
        if request in self._waiting_for_room:
            if self._waiting_for_room[request] == list(earlier):
                return True
            del self._waiting_for_room[request]
        return False

    def _work(self, shares: dict[_Request, int], spare: int) -> list[Work[_Request]]:
        """Adds as much of the requests' drafts as the step has `spare` tokens for, and places their snapshots."""
        planned: list[Work[_Request]] = []
        for request, share in shares.items():
            later = len(shares) - len(planned) - 1  # Each of those needs a slot.
            spare_slots = self._snapshots.free_slots - 1 - later if self._snapshots else spare
            allocation, start, end = self.running[request], request.cached, request.cached + share
            draft = self._fitting_draft(request, min(spare, spare_slots), end)
            spare -= len(draft)
            rows = share if request.scores_all else int(end == len(request.tokens)) + len(draft)
            tokens, slot = request.tokens[start:end] + draft, START_SLOT
            if self._snapshots:
                slot = self._snapshots.place(request, allocation, tokens, len(draft), self._plans[request], later)
            planned.append(Work(request, allocation, tokens, rows, slot))
        return planned

    def _fitting_draft(self, request: _Request, most: int, end: int) -> list[int]:
        """As much of the draft as has room without preempting anyone, with its blocks ready."""
        if not request.draft or end < len(request.tokens):
            return []
        allocation, draft = self.running[request], request.draft[:most]
        self.evict(allocation, end, end + len(draft))
        draft = draft[: BLOCK_TOKENS * blocks_for(end) - end + self.cache.free_tokens]
        self.cache.make_writable(allocation, end, end + len(draft))
        return draft

    def _admit(self, request: _Request, earlier: dict[_Request, None]) -> bool:
        """Starts a request from the longest prefix in the cache, unless an earlier one is computing a longer one."""
        shared, most_common, source, match = 0, 0, None, None
        pinned: Collection[int] = ()
        if not request.scores_all:
            if match := self.prefixes.longest_match(request.tokens, request.scope):
                source, most_common, pinned = match.prefix.allocation, match.common, match.prefix.pinned
                shared = self.cache.resumable(source, self._reusable(request, most_common, len(match.prefix.tokens)))
            coming, leader = 0, None
            for other, allocation in self.running.items():
                common = self._common_length(request, other)
                most_common = max(most_common, common)
                if (ready := self.cache.resumable(allocation, self._reusable(request, common, other.cached))) > shared:
                    shared, source = ready, allocation
                    pinned = self._plans[other].pinned if self._snapshots else ()
                reusable = self._reusable(request, common, len(other.tokens))
                if other in earlier and reusable > max(coming, other.cached):
                    coming, leader = reusable, other
            if leader and coming >= shared + BLOCK_TOKENS:
                if self._snapshots:
                    self._plans[leader].branch_points.add(coming)
                self._waiting_for_prefix[request] = leader, coming
                return False
        request.cached = shared
        self.running[request] = own = self.cache.fork(source, shared) if source else self.cache.allocate()
        if self._snapshots:
            self._plans[request] = self._snapshots.plan(request, own, most_common, pinned)
        if match and self._goes_on_from(request, match.prefix):
            self.prefixes.supersede(match.prefix)
        return True

    def _goes_on_from(self, request: Request, prefix: Prefix) -> bool:
        """Tells whether a request holds a finished sequence's prompt, but for how the template opened its reply."""
        prompt_length = min(prefix.replies[-1].start, len(prefix.tokens))
        return request.prompt_length > prompt_length and request.cached >= max(1, prompt_length - BLOCK_TOKENS // 4)

    def _common_length(self, request: Request, other: Request) -> int:
        """The tokens that a request may take from a running one, by the rules of the prefix cache."""
        if request.scope != other.scope:
            return 0
        common = common_length(request.tokens, other.tokens)
        if common < other.prompt_length:
            common = self.prefixes.rounded_down(request.tokens, common)
        return min(common, other.reusable_tokens)

    def _reusable(self, request: Request, common: int, cached: int) -> int:
        """How many tokens a request can take from a sequence that has `cached` ones, and `common` ones like its own."""
        # The last token is always computed, for its logits.
        shared = min(common, cached, request.reusable_tokens, len(request.tokens) - 1)
        return shared - shared % BLOCK_TOKENS if self._writes_previous_block and shared < cached else shared

    def _could_fit(self, request: _Request, earlier: dict[_Request, None]) -> bool:
        """Tells whether the earlier requests leave room for a new one. If not, nothing should be evicted for it."""
        own, span = self.running[request], self._written_span(request)
        if not earlier or self.cache.has_room(own, *span):
            return True
        return self.cache.has_room_beside(own, *span, [self.running[each] for each in earlier])

    def _make_room(self, request: _Request, earlier: dict[_Request, None], promised_slots: int) -> bool:
        """Gives a request blocks of its own for all its known tokens, unless it has to wait."""
        allocation = self.running[request]
        while True:
            self.evict(allocation, *(span := self._written_span(request)))
            has_slot = not self._snapshots or self._snapshots.free_slots > promised_slots
            if has_slot and self.cache.has_room(allocation, *span):
                self.cache.make_writable(allocation, *span)
                return True
            if victim := self._victim(request, earlier):
                self.preempt(victim)
            elif earlier:
                return False
            elif request.cached:  # Its prefix is in blocks that another process owns.
                request.cached = 0
                self.cache.truncate(allocation, 0)
            else:
                raise NoRoomError(request)

    def _written_span(self, request: Request) -> tuple[int, int]:
        return max(request.cached - BLOCK_TOKENS * self._writes_previous_block, 0), len(request.tokens)

    def _victim(self, request: _Request, earlier: dict[_Request, None]) -> _Request | None:
        """The latest paused request that holds blocks, or else the latest that arrived after this one."""
        others = [
            each for each in self.requests if each in self.running and each is not request and each not in earlier
        ]
        candidates = [each for each in others if each.is_paused] or others
        return candidates[-1] if candidates else None

    def _tidy(self, request: _Request) -> None:
        if self._snapshots:
            self._snapshots.tidy(request, self.running[request], self._plans[request])

    def _release(self, request: _Request) -> None:
        self._tidy(request)
        plan = self._plans.pop(request, None)
        kept = min(request.cached, request.reusable_tokens)
        if self._writes_previous_block and kept < request.cached:
            kept -= kept % BLOCK_TOKENS
        prefix = self.prefixes.add(
            request.tokens[:kept], self.running.pop(request), request.scope, request.prompt_length
        )
        if prefix and plan:
            prefix.pinned, prefix.branch_points = plan.pinned, plan.branch_points
        request.cached = 0
