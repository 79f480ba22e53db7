"""Decides which tokens the next step computes, and in which blocks. It holds no tensors.

Requests are served in the order of their arrival. The first can take the blocks of all others, so it always
advances, and each in turn becomes the first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ktiree.errors import CacheFullError
from ktiree.kvcache.block_tables import BlockPool, Table, blocks_for, new_table
from ktiree.layouts import BLOCK_TOKENS

_REMEMBERED_SEQUENCES, _REMEMBERED_BLOCKS = 64, 128  # Besides the last. Free blocks that hold them still take memory.


@dataclass(eq=False)
class History:
    """A sequence, of which the first `cached` tokens are in the blocks of `table`."""

    tokens: list[int]
    cached: int = 0
    table: Table = field(default_factory=new_table)


@dataclass(eq=False)
class Request(History):
    wanted: bool = True  # Otherwise it is paused, and the first to be preempted.
    draft: list[int] = field(default_factory=list)  # Guesses at the next tokens, to be computed if there is room.
    scores_all: bool = False  # Every token's logits are needed, so no prefix can be reused.
    one_token_steps_from: int | None = None  # From this position on, a step takes one token.


_Request = TypeVar("_Request", bound=Request)


class Work(NamedTuple, Generic[_Request]):
    """Tokens that go on from a request's cached ones, of which the last `rows` need logits."""

    request: _Request
    tokens: list[int]
    rows: int


class Scheduler(Generic[_Request]):
    """With `writes_previous_block`, computing a token also changes the block before its own."""

    def __init__(self, pool: BlockPool, *, writes_previous_block: bool = False) -> None:
        self.pool, self._capacity, self._writes_previous_block = pool, pool.free, writes_previous_block
        self.requests: dict[_Request, None] = {}
        self.remembered: list[History] = []  # Finished and preempted sequences. The first loses its blocks first.
        self.copies: list[tuple[int, int]] = []  # Of blocks, from and to. They must be made before the next step.
        self.preemptions = 0
        self._holders: dict[_Request, None] = {}

    def add(self, request: _Request) -> None:
        if blocks_for(len(request.tokens)) > self._capacity:
            raise CacheFullError(
                f"{len(request.tokens)} tokens can never fit in a cache of {self._capacity * BLOCK_TOKENS}"
            )
        self.requests[request] = None

    def remove(self, request: _Request) -> None:
        """Ends or cancels a request. Its tokens stay in the cache until their blocks are needed."""
        self.requests.pop(request, None)
        if request in self._holders:
            self.remember(self._release(request))

    def remember(self, history: History) -> None:
        """Takes over the blocks of a sequence, for requests that begin like it."""
        if not history.cached:
            return
        self.remembered.append(history)
        while len(self.remembered) > 1 + _REMEMBERED_SEQUENCES or (
            len({block for each in self.remembered[:-1] for block in each.table}.difference(history.table))
            > _REMEMBERED_BLOCKS
        ):
            self.forget(self.remembered[0])

    def forget(self, history: History) -> None:
        self.remembered.remove(history)
        self.pool.truncate(history.table, 0)

    def preempt(self, request: _Request) -> None:
        """It recovers whatever is left of its tokens when its turn comes again."""
        if request in self._holders:
            self.preemptions += 1
            if (history := self._release(request)).cached:
                self.remembered.insert(0, history)

    def plan(self, tokens_at: Callable[[int], int], most_rows: int) -> list[Work[_Request]]:
        """The next step's work, with its blocks ready. The caller then raises each request's `cached`.

        `tokens_at` tells how many tokens a step may have, given the length of its longest sequence.
        """
        planned: list[Work[_Request]] = []
        longest, taken = 0, 0
        for request in self.requests:
            if not request.wanted:
                continue
            longest = max(longest, len(request.tokens) + len(request.draft))
            most_tokens = tokens_at(longest) - taken
            if min(most_tokens, most_rows) <= 0 or not self._make_room(request, planned):
                break
            start, known = request.cached, len(request.tokens)
            end = (
                known
                if request.one_token_steps_from is None
                else min(known, max(request.one_token_steps_from, start + 1))
            )
            end = min(end, start + (min(most_tokens, most_rows) if request.scores_all else most_tokens))
            tokens, rows = request.tokens[start:end], end - start if request.scores_all else int(end == known)
            if rows and request.draft:
                spare = (len(request.table) + self.pool.free) * BLOCK_TOKENS - end
                draft = request.draft[: min(spare, most_tokens - len(tokens), most_rows - 1)]
                self.copies += self.pool.make_writable(request.table, start, end + len(draft))
                tokens, rows = tokens + draft, 1 + len(draft)
            planned.append(Work(request, tokens, rows))
            taken, most_rows = taken + len(tokens), most_rows - rows
        return planned

    def _make_room(self, request: _Request, planned: list[Work[_Request]]) -> bool:
        """Gives a request blocks of its own for all its known tokens, unless it has to wait."""
        is_new = request not in self._holders
        if is_new and not self._admit(request, planned):
            return False
        start = max(request.cached - BLOCK_TOKENS * self._writes_previous_block, 0)
        while len(self.pool.lacking(request.table, start, len(request.tokens))) > self.pool.free:
            if self.remembered:
                self._shorten(self.remembered[0])
            elif victim := self._victim(request, planned, spares_running=is_new and bool(planned)):
                self.preempt(victim)
            elif planned:
                if is_new:
                    self.remember(self._release(request))
                return False
            elif request.cached:  # Its prefix is in blocks that another process owns.
                self.pool.truncate(request.table, start := 0)
                request.cached = 0
            else:
                raise CacheFullError("the KV cache is full of prompts that are lent to another process")
        self.copies += self.pool.make_writable(request.table, start, len(request.tokens))
        return True

    def _victim(self, request: _Request, planned: list[Work[_Request]], *, spares_running: bool) -> _Request | None:
        safe = {request, *(work.request for work in planned)}
        others = [each for each in reversed(self.requests) if each in self._holders and each not in safe]
        paused = [each for each in others if not each.wanted]
        return next(iter(paused if paused or spares_running else others), None)

    def _admit(self, request: _Request, planned: list[Work[_Request]]) -> bool:
        """Starts it from the longest prefix in the cache, unless this step will make a longer one."""
        donors: list[History] = [] if request.scores_all else [*reversed(self.remembered), *self._holders]
        offers = [self._reusable(request, donor, donor.cached) for donor in donors]
        shared = max(offers, default=0)
        for other, tokens, _ in planned if donors else []:
            if self._reusable(request, other, other.cached + len(tokens)) >= shared + BLOCK_TOKENS:
                return False
        if shared:
            donor = donors[offers.index(shared)]
            request.cached, request.table = shared, self.pool.share(donor.table[: blocks_for(shared)])
            if donor in self.remembered and blocks_for(shared) == len(donor.table):  # That spares copying a block.
                self.forget(donor)
        self._holders[request] = None
        return True

    def _reusable(self, request: Request, donor: History, cached: int) -> int:
        """The last token is always computed, for its logits."""
        mine, theirs = request.tokens, donor.tokens
        shared, most = 0, min(cached, len(mine) - 1, len(theirs))
        for step in (16 * BLOCK_TOKENS, BLOCK_TOKENS, 1):
            while shared + step <= most and mine[shared : shared + step] == theirs[shared : shared + step]:
                shared += step
        return shared - shared % BLOCK_TOKENS if self._writes_previous_block and shared < cached else shared

    def _release(self, request: _Request) -> History:
        del self._holders[request]
        history = History(request.tokens[: request.cached], request.cached, request.table)
        self.pool.truncate(history.table, history.cached)
        request.cached, request.table = 0, new_table()
        return history

    def _shorten(self, history: History) -> None:
        history.cached = (len(history.table) - 1) * BLOCK_TOKENS
        del history.tokens[history.cached :]
        self.pool.truncate(history.table, history.cached)
        if not history.cached:
            self.remembered.remove(history)
