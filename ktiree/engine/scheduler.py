"""Decides which tokens the next step computes, and gives them blocks. It holds no tensors.

Requests get blocks in the order of their arrival. The first can take those of all others, so it always advances, and
each in turn becomes the first. The step's tokens are shared, so that a long prompt does not hold up a short one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ktiree.engine.snapshots import SnapshotPolicy, Snapshots, Wishes
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import Allocation, CacheManager, Group
from ktiree.kvcache.prefixes import PrefixCache, common_length
from ktiree.kvcache.states import START_SLOT
from ktiree.layouts import BLOCK_TOKENS

_MOST_PASSED_OVER = 32  # Requests that wait for a prefix, beyond which a step looks no further.


@dataclass(eq=False)
class Request:
    """A sequence, of which the first `cached` tokens have been computed."""

    tokens: list[int]
    cached: int = 0
    is_paused: bool = False  # It then gets no tokens, and is the first to be preempted.
    draft: list[int] = field(default_factory=list)  # Guesses at the next tokens, to be computed if there is room.
    scores_all: bool = False  # Every token's logits are needed, so no prefix can be reused.
    one_token_steps_from: int | None = None  # From this position on, a step takes one token.

    @property
    def pending(self) -> int:
        """How many of its tokens the next step could compute."""
        end = len(self.tokens)
        if self.one_token_steps_from is not None:
            end = min(end, max(self.one_token_steps_from, self.cached + 1))
        return end - self.cached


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
        policy: For a cache with snapshots.
    """

    def __init__(
        self,
        cache: CacheManager[Group],
        *,
        retained_tokens: int | None = None,
        writes_previous_block: bool = False,
        policy: SnapshotPolicy | None = None,
    ) -> None:
        self.cache, self.prefixes = cache, PrefixCache(cache)
        self._retained_tokens, self._writes_previous_block = retained_tokens, writes_previous_block
        self.requests: dict[_Request, None] = {}  # In the order of their arrival.
        self.running: dict[_Request, Allocation] = {}  # Those that hold blocks.
        self.preemptions = 0
        self._snapshots = policy and Snapshots(cache, self.prefixes, policy)
        self._wishes: dict[_Request, Wishes] = {}  # Of those that are running.

    def add(self, request: _Request) -> None:
        self.requests[request] = None

    def remove(self, request: _Request) -> None:
        """Ends or cancels a request. Its tokens stay in the cache until their blocks are needed."""
        self.requests.pop(request, None)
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
        for request in self._wishes:
            self._tidy(request)
        shares: dict[_Request, int] = {}
        longest, taken, budget, passed_over = 0, 0, 0, 0
        # Each takes at most half of the tokens that are left, so that some remain for those behind it.
        for request in self.requests:
            if request.is_paused or (only and not only(request)):
                continue
            length = max(longest, len(request.tokens) + len(request.draft))
            left = tokens_at(length) - taken
            if min(left, most_rows) <= 0 or passed_over == _MOST_PASSED_OVER:
                break
            is_new = request not in self.running
            if is_new and not self._admit(request, shares):
                passed_over += 1
                continue
            if not self._make_room(request, shares, is_new=is_new):
                break
            half = max(1, (min(left, most_rows) if request.scores_all else left) // 2)
            shares[request] = min(request.pending, half)
            longest, budget, taken = length, left + taken, taken + shares[request]
            most_rows -= shares[request] if request.scores_all else 1
        return self._hand_out(shares, budget - taken, most_rows)

    def _hand_out(self, shares: dict[_Request, int], spare_tokens: int, spare_rows: int) -> list[Work[_Request]]:
        """Adds what is left of the step to the requests' shares and drafts, in their order."""
        planned: list[Work[_Request]] = []
        for request, share in shares.items():
            later = len(shares) - len(planned) - 1  # Each of those needs a slot.
            spare_slots = self._snapshots.free_slots - 1 - later if self._snapshots else spare_rows
            more = min(request.pending - share, spare_tokens, *([spare_rows] if request.scores_all else []))
            allocation, start, end = self.running[request], request.cached, request.cached + share + more
            draft = self._fitting_draft(request, min(spare_tokens - more, spare_rows, spare_slots), end)
            spare_tokens -= more + len(draft)
            spare_rows -= more if request.scores_all else len(draft)
            rows = end - start if request.scores_all else int(end == len(request.tokens)) + len(draft)
            slot = START_SLOT
            if self._snapshots:
                slot = self._snapshots.place(allocation, start, end, len(draft), self._wishes[request], later)
            planned.append(Work(request, allocation, request.tokens[start:end] + draft, rows, slot))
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

    def _admit(self, request: _Request, planned: dict[_Request, int]) -> bool:
        """Starts a request from the longest prefix in the cache, unless a planned one is computing a longer one."""
        shared, most_common, source, finished = 0, 0, None, None
        if not request.scores_all:
            if match := self.prefixes.longest_match(request.tokens):
                finished, most_common = match
                source = finished.allocation
                shared = self.cache.resumable(source, self._reusable(request, most_common, len(finished.tokens)))
            coming, leader = 0, None
            for other, allocation in self.running.items():
                common = common_length(request.tokens, other.tokens)
                most_common = max(most_common, common)
                if (ready := self.cache.resumable(allocation, self._reusable(request, common, other.cached))) > shared:
                    shared, source, finished = ready, allocation, None
                reusable = self._reusable(request, common, len(other.tokens))
                if other in planned and reusable > max(coming, other.cached):
                    coming, leader = reusable, other
            if leader and coming >= shared + BLOCK_TOKENS:
                if self._snapshots:
                    self._wishes[leader].marks.add(coming)
                return False
        request.cached = shared
        self.running[request] = own = self.cache.fork(source, shared) if source else self.cache.allocate()
        if self._snapshots:
            self._wishes[request] = self._snapshots.wishes(request.tokens, own, shared, most_common)
        if finished and blocks_for(shared) == blocks_for(len(finished.tokens)):  # That spares copying its last block.
            self.prefixes.remove(finished)
        return True

    def _reusable(self, request: Request, common: int, cached: int) -> int:
        """How many tokens a request can take from a sequence that has `cached` ones, and `common` ones like its own."""
        shared = min(common, cached, len(request.tokens) - 1)  # The last token is always computed, for its logits.
        return shared - shared % BLOCK_TOKENS if self._writes_previous_block and shared < cached else shared

    def _make_room(self, request: _Request, planned: dict[_Request, int], *, is_new: bool) -> bool:
        """Gives a request blocks of its own for all its known tokens, unless it has to wait."""
        allocation, end = self.running[request], len(request.tokens)
        start = max(request.cached - BLOCK_TOKENS * self._writes_previous_block, 0)
        while True:
            self.evict(allocation, start, end)
            has_slot = not self._snapshots or self._snapshots.free_slots > len(planned)
            if has_slot and self.cache.has_room(allocation, start, end):
                self.cache.make_writable(allocation, start, end)
                return True
            if victim := self._victim(request, planned, spares_running=is_new and bool(planned)):
                self.preempt(victim)
            elif planned:
                if is_new:
                    self._release(request)
                return False
            elif request.cached:  # Its prefix is in blocks that another process owns.
                start = request.cached = 0
                self.cache.truncate(allocation, 0)
            else:
                raise NoRoomError(request)

    def _victim(self, request: _Request, planned: dict[_Request, int], *, spares_running: bool) -> _Request | None:
        """The latest paused request that holds blocks, or else the latest of any."""
        others = [
            each for each in self.requests if each in self.running and each is not request and each not in planned
        ]
        paused = [each for each in others if each.is_paused]
        candidates = paused if paused or spares_running else others
        return candidates[-1] if candidates else None

    def _tidy(self, request: _Request) -> None:
        if self._snapshots:
            self._snapshots.tidy(self.running[request], request.cached, self._wishes[request])

    def _release(self, request: _Request) -> None:
        self._tidy(request)
        self._wishes.pop(request, None)
        self.prefixes.add(request.tokens[: request.cached], self.running.pop(request))
        request.cached = 0
