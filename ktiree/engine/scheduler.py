"""Decides which tokens the next step computes, and gives them blocks. It holds no tensors.

Requests have a claim to blocks in the order of their arrival: each can take those of later ones. The first therefore
always advances, and each in turn becomes the first. One that has to wait for room lets later ones that fit go ahead.

With a prompt cache on disk, a request that is being restored has its blocks but takes no part in steps. A request that
needs blocks which are still being saved waits for them, and preempts nobody.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from ktiree.engine.disk_threads import Task
from ktiree.engine.prompt_cache import PromptCache
from ktiree.engine.request import Request
from ktiree.engine.snapshots import SnapshotPlan, Snapshots
from ktiree.engine.step_budget import StepBudget
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import Prefix, PrefixCache, common_length
from ktiree.kvcache.prompt_store import Hit
from ktiree.kvcache.states import START_SLOT
from ktiree.tables.layouts import BLOCK_TOKENS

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
        prompt_cache: Saves finished sequences to disk, and restores them.
    """

    def __init__(
        self,
        cache: CacheManager[Group],
        *,
        retained_tokens: int | None = None,
        writes_previous_block: bool = False,
        message_ends: Collection[int] = (),
        reasoning_ends: Collection[int] = (),
        prompt_cache: PromptCache | None = None,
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
        self.prompt_cache = prompt_cache
        self._restoring: dict[_Request, tuple[Task, int]] = {}  # With the tokens that it will then have cached.
        self._waiting_for_saves: set[_Request] = set()

    def add(self, request: _Request) -> None:
        self.requests[request] = None

    def remove(self, request: _Request) -> None:
        """Ends or cancels a request. Its tokens stay in the cache until their blocks are needed."""
        self.requests.pop(request, None)
        self._waiting_for_prefix.pop(request, None)
        self._waiting_for_room.pop(request, None)
        self._waiting_for_saves.discard(request)
        if request in self.running:
            self._save(request, self._release(request))
        elif self.prompt_cache and request.last_turn:  # It was preempted, which saves nothing.
            match = self.prefixes.longest_match(request.tokens, request.scope)
            self._save(request, match.prefix if match and match.common == len(match.prefix.tokens) else None)

    def save_running(self) -> None:
        """Starts to save what the unfinished requests have computed, before the model closes or the process exits."""
        for request in list(self.running) if self.prompt_cache else ():
            self._save(request, self._release(request))

    def finish_transfers(self) -> None:
        """Takes note of the saves and restores that have ended."""
        if not (self.prompt_cache and (finished := self.prompt_cache.collect())):
            return
        self._waiting_for_room.clear()
        self._waiting_for_saves.clear()
        for request, (task, length) in list(self._restoring.items()):
            if task in finished and task.has_succeeded:
                del self._restoring[request]
                request.cached = length
            elif task in finished:
                self._release(request)  # It is admitted again, without that record.

    def preempt(self, request: _Request) -> None:
        """Takes a request's blocks. It recovers whatever is left of them when its turn comes again."""
        self.preemptions += 1
        self._release(request)

    def evict(self, allocation: Allocation, start: int, end: int, snapshots: int = 0) -> None:
        """Has finished sequences give way, until these positions and so many snapshots have room or none is left."""
        if self._snapshots:
            self._snapshots.evict(snapshots)
        most = self._retained_tokens
        while self.prefixes.can_evict and not self.cache.has_room(allocation, start, end, most_tokens=most):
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
        self.finish_transfers()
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
        may_admit = True
        for request in self.requests:
            if request.is_paused or (only and not only(request)):
                continue
            if request not in self.running:
                has_room = may_admit and self._start(request, earlier, len(ready))
            else:
                has_room = request in self._restoring or self._make_room(request, earlier, len(ready))
            if has_room and request not in self._restoring:
                ready.append(request)
            if request in self.running:
                earlier[request] = None
            # Later arrivals would bring saves of their own, and could keep it waiting for ever.
            may_admit &= request not in self._waiting_for_saves
        return ready

    def _start(self, request: _Request, earlier: dict[_Request, None], promised_slots: int) -> bool:
        """Admits a request and gives it blocks, unless it has to wait."""
        if self._still_waits(request, earlier) or not self._admit(request, earlier):
            return False
        if self._could_fit(request, earlier) and self._make_room(request, earlier, promised_slots):
            hit = self._find_on_disk(request, request.cached)
            if not hit or self._restore(request, hit, earlier, promised_slots):
                return True
        self._release(request)
        self._waiting_for_room[request] = list(earlier)
        return False

    def _find_on_disk(self, request: _Request, cached: int) -> Hit | None:
        """Finds a saved sequence that has at least a block more of the request than `cached` tokens."""
        if not self.prompt_cache or len(request.tokens) <= cached + BLOCK_TOKENS:
            return None
        hit = self.prompt_cache.find(request)
        return hit if hit and hit.length >= cached + BLOCK_TOKENS else None

    def _restore(self, request: _Request, hit: Hit, earlier: dict[_Request, None], promised_slots: int) -> bool:
        """Starts to read a saved sequence into the blocks that a request was just given, unless it has to wait.

        The whole blocks that it shares are kept. Its snapshots and windows all come from the disk.
        """
        assert self.prompt_cache
        first_block, former = self._written_span(request)[0] // BLOCK_TOKENS, self.running[request]
        self.running[request] = own = self.cache.fork_without_snapshots(former)
        self.cache.free(former)
        request.cached = 0  # So nobody shares its blocks before they are read and checked.
        if self._snapshots:
            while not self._snapshots.make_room_to_restore(own, hit, promised_slots + 1):
                if not self._preempt_for(request, earlier):
                    return False
            request.cached = hit.length
            self._plans[request] = self._snapshots.plan(request, own, hit.common, hit.record.pinned)
            request.cached = 0
        self._restoring[request] = self.prompt_cache.restore(hit, own, first_block), hit.length
        return True

    def _save(self, request: _Request, prefix: Prefix | None) -> None:
        if self.prompt_cache and prefix and request.uses_prompt_cache:
            self.prompt_cache.save(prefix, request.prompt_length)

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
            if leader and coming >= shared + BLOCK_TOKENS and not self._find_on_disk(request, coming):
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
            if self._preempt_for(request, earlier):
                continue
            if earlier or request in self._waiting_for_saves:
                return False
            if not request.cached:
                raise NoRoomError(request)
            request.cached = 0  # Its prefix is in blocks that another process owns.
            self.cache.truncate(allocation, 0)

    def _preempt_for(self, request: _Request, earlier: dict[_Request, None]) -> bool:
        """Preempts one request for another that lacks room, unless none is left or the end of a save will make room."""
        if self.prompt_cache and self.prompt_cache.will_free_blocks:
            self._waiting_for_saves.add(request)
            return False
        if victim := self._victim(request, earlier):
            self.preempt(victim)
        return victim is not None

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
        if self._snapshots and request not in self._restoring:
            self._snapshots.tidy(request, self.running[request], self._plans[request])

    def _release(self, request: _Request) -> Prefix | None:
        """Hands a request's blocks to the prefix cache, and returns the sequence that they are there."""
        self._tidy(request)
        if request in self._restoring:
            task, _ = self._restoring.pop(request)
            task.is_cancelled = True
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
        return prefix
