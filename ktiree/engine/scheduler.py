"""Chooses the tokens of the next step, and allocates their blocks. It holds no tensors.

Priority is first come, first served: a request may preempt any that arrived later. The oldest therefore always
advances, and none starves. While a request waits for blocks, later ones that fit may start.

With an on-disk prompt cache, a request that is being restored holds its blocks but is not scheduled. A request that
needs blocks which are still being saved waits for them, and does not preempt.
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
from ktiree.kvcache.manager import SMALL_STEP_TOKENS, Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import Prefix, PrefixCache, common_length, rounded_down
from ktiree.kvcache.prompt_store import Hit
from ktiree.kvcache.states import START_SLOT
from ktiree.tables.layouts import BLOCK_TOKENS

_Request = TypeVar("_Request", bound=Request)


class Scheduled(NamedTuple, Generic[_Request]):
    """The tokens that a step computes for one request. The last `rows` of them need logits."""

    request: _Request
    allocation: Allocation
    tokens: list[int]
    rows: int
    slot: int = START_SLOT  # The state slot to read. The allocation's snapshots name the slots to write.


class NoRoomError(Exception):
    """The oldest request does not fit, even with every other request preempted."""

    def __init__(self, request: Request) -> None:
        self.request = request


class Scheduler(Generic[_Request]):
    """Keeps the requests, and the prefix cache of those that have finished.

    Args:
        retained_tokens: The prefix cache is evicted before more tokens than this are in use.
        writes_previous_block: Whether computing a token also updates the previous block, as the dynamic anchor does.
        writes_previous_token: Whether it updates the previous token's place, as a draft head does. The head needs
            that token's hidden state, so without snapshots a sequence resumes by computing one token again.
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
        writes_previous_token: bool = False,
        message_ends: Collection[int] = (),
        reasoning_ends: Collection[int] = (),
        prompt_cache: PromptCache | None = None,
    ) -> None:
        self.cache, self.prefixes = cache, PrefixCache(cache, message_ends)
        self._retained_tokens, self._writes_previous_block = retained_tokens, writes_previous_block
        self._rewritten_tokens = BLOCK_TOKENS if writes_previous_block else int(writes_previous_token)
        self._recomputed_tokens = int(writes_previous_token and not cache.states)
        self.requests: dict[_Request, None] = {}  # In the order of their arrival.
        self.running: dict[_Request, Allocation] = {}  # The requests that hold blocks.
        self.preemptions, self._turns = 0, itertools.count(1)
        self._snapshots = Snapshots(cache, self.prefixes, reasoning_ends) if cache.states else None
        self._waiting_for_prefix: dict[_Request, tuple[_Request, int]] = {}  # Who prefills it, and its length.
        self._waiting_for_room: dict[_Request, list[_Request]] = {}  # The earlier requests that held the blocks.
        self._plans: dict[_Request, SnapshotPlan] = {}  # For the running requests.
        self.prompt_cache = prompt_cache
        self._restoring: dict[_Request, tuple[Task, int]] = {}  # With the number of tokens being restored.
        self._waiting_for_saves: set[_Request] = set()

    @property
    def started(self) -> list[_Request]:
        """Lists the running requests whose cached prefix is settled, in order of admission."""
        return [request for request in self.running if request not in self._restoring]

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
        elif self.prompt_cache and request.last_scheduled:  # It was preempted, and preemption does not save.
            match = self.prefixes.longest_match(request.cache_ids, request.scope)
            self._save(request, match.prefix if match and match.common == len(match.prefix.tokens) else None)

    def save_running(self) -> None:
        """Starts to save what the unfinished requests have computed, before the model closes or the process exits."""
        for request in list(self.running) if self.prompt_cache else ():
            self._save(request, self._release(request))

    def finish_transfers(self) -> None:
        """Processes the saves and restores that have finished."""
        if not (self.prompt_cache and (finished := self.prompt_cache.collect())):
            return
        self._waiting_for_room.clear()
        self._waiting_for_saves.clear()
        for request, (task, length) in list(self._restoring.items()):
            if task in finished and task.has_succeeded:
                del self._restoring[request]
                request.cached = length - self._recomputed_tokens
            elif task in finished:
                self._release(request)  # It will be admitted again, without the broken record.

    def preempt(self, request: _Request) -> None:
        """Moves a request's blocks to the prefix cache, from which it later recovers whatever was not evicted."""
        self.preemptions += 1
        self._release(request)

    def evict(self, allocation: Allocation, start: int, end: int, snapshots: int = 0) -> None:
        """Evicts from the prefix cache until these positions and new `snapshots` fit, or nothing is left to evict."""
        if self._snapshots:
            self._snapshots.evict(snapshots)
        limit = self._retained_tokens
        while self.prefixes.can_evict and not self.cache.has_room(allocation, start, end, max_used_tokens=limit):
            self.prefixes.evict_block()

    def reserve(self, request: _Request, start: int, count: int) -> int:
        """Allocates blocks for up to `count` draft tokens from `start` on, without preemption. Returns for how many."""
        allocation = self.running[request]
        self.evict(allocation, start, start + count)
        count = min(count, BLOCK_TOKENS * blocks_for(start) - start + self.cache.free_tokens)
        self.cache.make_writable(allocation, start, start + count)
        return count

    def plan(
        self, tokens_at: Callable[[int], int], max_rows: int, only: Callable[[_Request], bool] | None = None
    ) -> list[Scheduled[_Request]]:
        """Schedules the next step, and allocates its blocks. The caller then advances each request's `cached`.

        Args:
            tokens_at: Returns a step's token budget, given the length of its longest sequence. It applies while
                no request decodes, and a step is small otherwise.
            max_rows: The maximum number of rows of logits.
            only: Selects the requests that may be scheduled.
        """
        self.finish_transfers()
        for request in self._plans:
            self._prune_snapshots(request)
        if not (ready := self._ready_requests(only)):
            return []
        tokens = tokens_at(max(len(request.tokens) + len(request.draft) for request in ready))
        if any(request.pending == 1 for request in ready):
            tokens = min(tokens, SMALL_STEP_TOKENS)
        awaited: dict[_Request, int] = {}
        for leader, length in self._waiting_for_prefix.values():
            awaited[leader] = min(length, awaited.get(leader, length))
        budget = StepBudget(tokens, max_rows, ready, awaited)
        for request in budget.shares:
            request.last_scheduled = next(self._turns)
        shares = {request: budget.shares[request] for request in ready if request in budget.shares}
        return self._work(shares, min(budget.tokens, budget.rows))

    def _ready_requests(self, only: Callable[[_Request], bool] | None) -> list[_Request]:
        """Allocates blocks to the requests in order of arrival, and returns those that can run."""
        ready: list[_Request] = []
        earlier: dict[_Request, None] = {}  # Running requests that a later one may not preempt.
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
            # Later arrivals would start saves of their own, and could starve this request.
            may_admit &= request not in self._waiting_for_saves
        return ready

    def _start(self, request: _Request, earlier: dict[_Request, None], promised_slots: int) -> bool:
        """Admits a request and allocates its blocks. Returns False if it has to wait."""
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
        """Finds a saved sequence that covers at least one block more of the request than `cached` tokens."""
        if not self.prompt_cache or len(request.tokens) <= cached + BLOCK_TOKENS:
            return None
        hit = self.prompt_cache.find(request)
        return hit if hit and hit.length >= cached + BLOCK_TOKENS else None

    def _restore(self, request: _Request, hit: Hit, earlier: dict[_Request, None], promised_slots: int) -> bool:
        """Starts to read a saved sequence into a newly admitted request's blocks. Returns False if it has to wait.

        Full blocks from the prefix cache are kept. Snapshots and sliding windows all come from the disk.
        """
        assert self.prompt_cache
        first_block, former = self._written_span(request)[0] // BLOCK_TOKENS, self.running[request]
        self.running[request] = own = self.cache.fork_without_snapshots(former)
        self.cache.free(former)
        request.cached = 0  # So that no other request shares its blocks before they are read and verified.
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
        """Tells cheaply whether the reason for which a request last had to wait still holds."""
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

    def _work(self, shares: dict[_Request, int], spare: int) -> list[Scheduled[_Request]]:
        """Adds draft tokens to the requests' shares while the step has `spare` tokens, and places their snapshots."""
        planned: list[Scheduled[_Request]] = []
        for request, share in shares.items():
            later = len(shares) - len(planned) - 1  # Each later request needs a state slot.
            spare_slots = self._snapshots.free_slots - 1 - later if self._snapshots else spare
            allocation, start, end = self.running[request], request.cached, request.cached + share
            if end - (first_written := self._written_span(request)[0]) > SMALL_STEP_TOKENS:
                end = self.cache.extend_windows(allocation, first_written, end)
            end = request.images.step_end(start, end) if request.images else end
            draft = self._fitting_draft(request, min(spare, spare_slots), end)
            spare -= len(draft)
            rows = end - start if request.needs_all_logits else int(end == len(request.tokens)) + len(draft)
            tokens, slot = request.tokens[start:end] + draft, START_SLOT
            if self._snapshots:
                slot = self._snapshots.place(request, allocation, tokens, len(draft), self._plans[request], later)
            planned.append(Scheduled(request, allocation, tokens, rows, slot))
        return planned

    def _fitting_draft(self, request: _Request, max_length: int, end: int) -> list[int]:
        if not request.draft or end < len(request.tokens):
            return []
        return request.draft[: self.reserve(request, end, min(len(request.draft), max_length))]

    def _admit(self, request: _Request, earlier: dict[_Request, None]) -> bool:
        """Admits a request at its longest cached prefix, unless an earlier request is prefilling a longer one."""
        shared, max_common, source, match = 0, 0, None, None
        pinned: Collection[int] = ()
        if not request.needs_all_logits:
            if match := self.prefixes.longest_match(request.cache_ids, request.scope):
                source, max_common, pinned = match.prefix.allocation, match.common, match.prefix.pinned
                shared = self.cache.resumable(source, self._reusable(request, max_common, len(match.prefix.tokens)))
            coming, leader = 0, None
            for other, allocation in self.running.items():
                common = self._common_length(request, other)
                max_common = max(max_common, common)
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
        request.cached = shared = max(shared - self._recomputed_tokens, 0)
        self.running[request] = own = self.cache.fork(source, shared) if source else self.cache.allocate()
        if self._snapshots:
            self._plans[request] = self._snapshots.plan(request, own, max_common, pinned)
        if match and self._continues(request, match.prefix):
            self.prefixes.supersede(match.prefix)
        return True

    def _continues(self, request: Request, prefix: Prefix) -> bool:
        """Tells whether a request extends a finished sequence's prompt, ignoring the template's generation prompt."""
        prompt_length = min(prefix.replies[-1].start, len(prefix.tokens))
        return request.prompt_length > prompt_length and request.cached >= max(1, prompt_length - BLOCK_TOKENS // 4)

    def _common_length(self, request: Request, other: Request) -> int:
        """Returns the length of the prefix that a request may share with a running one, by the prefix cache's rules."""
        if request.scope != other.scope:
            return 0
        common = common_length(request.cache_ids, other.cache_ids)
        if common < other.prompt_length:
            common = rounded_down(request.tokens, common, self.prefixes.message_ends)
        return min(common, other.reusable_tokens)

    def _reusable(self, request: Request, common: int, cached: int) -> int:
        """Returns how many tokens a request can reuse, given a sequence's `common` prefix and `cached` tokens."""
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
        """Makes blocks writable for all of a request's tokens, preempting if needed. Returns False if it must wait."""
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
        """Preempts one request to make room. Returns False if there is no victim, or a pending save will make room."""
        if self.prompt_cache and self.prompt_cache.will_free_blocks:
            self._waiting_for_saves.add(request)
            return False
        if victim := self._victim(request, earlier):
            self.preempt(victim)
        return victim is not None

    def _written_span(self, request: Request) -> tuple[int, int]:
        return max(request.cached - self._rewritten_tokens, 0), len(request.tokens)

    def _victim(self, request: _Request, earlier: dict[_Request, None]) -> _Request | None:
        """Chooses whom to preempt: the newest paused request, or else the newest that arrived after this one."""
        protected = {request, *earlier}
        others = [each for each in self.requests if each in self.running and each not in protected]
        candidates = [each for each in others if each.is_paused] or others
        return candidates[-1] if candidates else None

    def _prune_snapshots(self, request: _Request) -> None:
        if self._snapshots and request not in self._restoring:
            self._snapshots.prune(request, self.running[request], self._plans[request])

    def _release(self, request: _Request) -> Prefix | None:
        """Moves a request's blocks to the prefix cache, and returns the resulting prefix."""
        self._prune_snapshots(request)
        if request in self._restoring:
            task, _ = self._restoring.pop(request)
            task.is_cancelled = True
        plan = self._plans.pop(request, None)
        kept = min(request.cached, request.reusable_tokens)
        if self._writes_previous_block and kept < request.cached:
            kept -= kept % BLOCK_TOKENS
        allocation = self.running.pop(request)
        prefix = self.prefixes.add(request.cache_ids[:kept], allocation, request.scope, request.prompt_length)
        if prefix and plan:
            prefix.pinned, prefix.branch_points = plan.pinned, plan.branch_points
        request.cached = 0
        if request.images:
            request.images.rows.clear()
        return prefix
