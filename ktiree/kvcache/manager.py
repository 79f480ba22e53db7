"""Gives sequences their blocks in every cache group, for `KVCache` and for models alike."""

import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from ktiree.errors import ArgumentError, CacheFullError
from ktiree.kvcache.block_tables import EXPIRED, BlockPool, Table, blocks_for, new_table, window_pages
from ktiree.kvcache.states import START_SLOT, States
from ktiree.tables.layouts import BLOCK_TOKENS

STEP_TOKENS = 512  # The most in a model's step. That bounds its scratch memory, and how long a new request waits.


class Group(Protocol):
    """What the manager needs of a cache group."""

    capacity: int  # In blocks.
    window: int  # Or 0.

    def place_block(self, block: int) -> None: ...
    def copy_block(self, old: int, new: int) -> None: ...


_Group = TypeVar("_Group", bound=Group, covariant=True)


@dataclass(frozen=True, eq=False)
class Allocation:
    """One sequence's block table in each cache group. Dropping it frees the blocks."""

    tables: list[Table]
    is_external: bool  # The tables are the caller's own, and never change.
    snapshots: dict[int, int] = field(default_factory=dict)  # A slot for each position from which it can go on.


class CacheManager(Generic[_Group]):
    """Speaks in sequences and positions, so that its users need not know how a group stores them. Not thread-safe.

    A recurrent state cannot be cut back, and a window gives up the pages that it has passed. So with `states`, a
    sequence can go on only from a snapshot: the state after so many tokens, and the pages of its windows there.

    Ctrl-C can stop a change anywhere. The tables are valid after each statement, and the pools only follow from
    them, so the next call after such a stop counts the pools anew.
    """

    def __init__(self, groups: Sequence[_Group], states: States | None = None) -> None:
        self.groups, self.states = groups, states
        self._pools, self._slots = self._empty_pools()
        self._allocations: dict[weakref.ref[Allocation], Allocation] = {}  # Each with a twin that outlives it.
        self._dropped: list[weakref.ref[Allocation]] = []
        self._is_changing = False

    @property
    def free_tokens(self) -> int:
        """How many tokens a new sequence has room for."""
        self._settle()
        return BLOCK_TOKENS * min(pool.capacity - pool.used for pool in self._pools)

    @property
    def capacity_tokens(self) -> int:
        return BLOCK_TOKENS * self.groups[0].capacity

    @property
    def used_slots(self) -> int:
        self._settle()
        return self._slots.used

    def allocate(self) -> Allocation:
        """That of an empty sequence."""
        return self.share([new_table() for _ in self.groups])

    def fork(self, allocation: Allocation, tokens: int) -> Allocation:
        """Shares the blocks of the first tokens, until either sequence writes to them."""
        snapshots = {position: slot for position, slot in allocation.snapshots.items() if position <= tokens}
        return self.share([table[: blocks_for(tokens)] for table in allocation.tables], snapshots)

    def fork_without_snapshots(self, allocation: Allocation) -> Allocation:
        """Shares the blocks of the groups that have no window."""
        pairs = zip(self.groups, allocation.tables, strict=True)
        return self.share([new_table() if group.window else table[:] for group, table in pairs])

    def share(
        self, tables: list[Table], snapshots: dict[int, int] | None = None, *, is_external: bool = False
    ) -> Allocation:
        """Becomes another owner of these blocks and slots."""
        allocation = Allocation(tables, is_external, snapshots or {})
        with self._changing():
            # The collector may run in the middle of another call, so its callback only takes a note.
            self._allocations[weakref.ref(allocation, self._dropped.append)] = dataclasses.replace(allocation)
            self._hold(allocation)
        return allocation

    def reserve(self, blocks: Sequence[int]) -> Allocation:
        """Checks a caller's own block table, and keeps its blocks from being handed out. Such tables may overlap."""
        self._settle()
        (pool,) = self._pools
        if len(set(blocks)) < len(blocks):
            raise ArgumentError("a block table must not name a block twice")
        for block in blocks:
            if not 0 <= block < pool.capacity:
                raise ArgumentError(f"the block table names {block}, and the cache has blocks 0 to {pool.capacity - 1}")
            if pool.is_managed(block):
                raise ArgumentError(f"block {block} belongs to a sequence whose table the cache keeps")
        return self.share([new_table(blocks)], is_external=True)

    def has_room(self, allocation: Allocation, start: int, end: int, *, most_tokens: int | None = None) -> bool:
        """Whether these positions can be made writable, perhaps with at most so many tokens' blocks in use."""
        self._settle()
        for pool, pages in zip(self._pools, self._lacking(allocation, start, end), strict=True):
            capacity = pool.capacity if most_tokens is None else min(pool.capacity, blocks_for(most_tokens))
            if len(pages) > max(0, capacity - pool.used):
                return False
        return True

    def has_room_beside(self, allocation: Allocation, start: int, end: int, others: Sequence[Allocation]) -> bool:
        """Whether these positions could be made writable if all sequences but this one and `others` were freed."""
        self._settle()
        for index, (pool, pages) in enumerate(zip(self._pools, self._lacking(allocation, start, end), strict=True)):
            held = {block for each in (allocation, *others) for block in each.tables[index]} - {EXPIRED}
            if len(held) + len(pages) > pool.capacity:
                return False
        return True

    def make_writable(self, allocation: Allocation, start: int, end: int) -> None:
        """Gives a sequence blocks of its own for the positions from `start` up to `end`, or changes nothing.

        A window gets them only for one step.
        """
        if allocation.is_external:
            if end > BLOCK_TOKENS * (count := len(allocation.tables[0])):
                raise CacheFullError(f"the sequence's own {count} blocks cannot hold {end} tokens")
            return
        self._settle()
        if any(lacking := self._lacking(allocation, start, end)):
            self._give_blocks(allocation, lacking, end - start)

    def has_blocks_for_whole(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> bool:
        """Whether there are enough free blocks for `make_whole`."""
        self._settle()
        pairs = zip(self._pools, self._missing(allocation, tokens, snapshots), strict=True)
        return all(len(pages) <= pool.capacity - pool.used for pool, pages in pairs)

    def make_whole(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> None:
        """Gives a sequence without snapshots all that it lacks to hold so many tokens, with these snapshots."""
        self._settle()
        if self._slots.used + len(snapshots) > self._slots.capacity:
            raise CacheFullError("the cache has no room for more snapshots; wait for some requests to end")
        self._give_blocks(allocation, self._missing(allocation, tokens, snapshots), tokens)
        for position in snapshots:
            self.add_snapshot(allocation, position)

    def resumable(self, allocation: Allocation, tokens: int) -> int:
        """The most of its first tokens, all of them computed, after which a sequence can go on."""
        if self.states is None or (self.states.values is None and self._has_windows(allocation, tokens)):
            return tokens
        return max((position for position in allocation.snapshots if position <= tokens), default=0)

    def add_snapshot(self, allocation: Allocation, position: int, *, instead_of: int | None = None) -> None:
        """Gives a position a slot: that of another snapshot if it is not shared, or a free one, which must exist."""
        snapshots = allocation.snapshots
        with self._changing():
            if instead_of in snapshots and not self._slots.is_shared(snapshots[instead_of]):
                snapshots[position] = snapshots.pop(instead_of)
            else:
                snapshots[position] = self._slots.allocate()

    def keep_only(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> None:
        """Gives up the other snapshots, and the pages that neither these nor a window after `tokens` needs."""
        with self._changing():
            for position in allocation.snapshots.keys() - snapshots:
                self._slots.release(allocation.snapshots.pop(position))
            for group, pool, table in zip(self.groups, self._pools, allocation.tables, strict=True):
                if group.window:
                    passed = np.array(table[: window_pages(group.window, tokens).start])
                    for position in snapshots:
                        needed = window_pages(group.window, position)
                        passed[needed.start : needed.stop] = EXPIRED
                    for page in np.flatnonzero(passed != EXPIRED):
                        block, table[page] = table[page], EXPIRED
                        pool.release(block)

    def unshared(self, allocation: Allocation) -> list[Table]:
        """In each group, the blocks that only this sequence has."""
        self._settle()
        pairs = zip(self._pools, allocation.tables, strict=True)
        return [new_table(block for block in table if not pool.is_shared(block)) for pool, table in pairs]

    def truncate(self, allocation: Allocation, tokens: int) -> None:
        """Gives up the blocks and snapshots that the first tokens do not need, unless they are external."""
        if not allocation.is_external:
            with self._changing():
                self._release(allocation, tokens)

    def free(self, allocation: Allocation) -> None:
        with self._changing():
            self._release(allocation, 0)

    def _has_windows(self, allocation: Allocation, position: int) -> bool:
        pairs = zip(self.groups, allocation.tables, strict=True)
        return all(
            table[page] != EXPIRED
            for group, table in pairs
            if group.window
            for page in window_pages(group.window, position)
        )

    def _lacking(self, allocation: Allocation, start: int, end: int) -> list[list[int]]:
        return [
            pool.lacking(table, start, min(end, start + STEP_TOKENS) if group.window else end)
            for group, pool, table in zip(self.groups, self._pools, allocation.tables, strict=True)
        ]

    def _missing(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> list[list[int]]:
        return [
            [page for page in held_pages(group, tokens, snapshots) if page >= len(table)]
            for group, table in zip(self.groups, allocation.tables, strict=True)
        ]

    def _give_blocks(self, allocation: Allocation, lacking: list[list[int]], tokens: int) -> None:
        for pool, pages in zip(self._pools, lacking, strict=True):
            if len(pages) > (free := pool.capacity - pool.used):
                raise CacheFullError(
                    f"the KV cache is full: {tokens} more tokens need {len(pages)} blocks of {BLOCK_TOKENS}, "
                    f"and {free} of {pool.capacity} are free; close or truncate a sequence, or raise max_tokens"
                )
        with self._changing():
            for group, pool, table, pages in zip(self.groups, self._pools, allocation.tables, lacking, strict=True):
                for page in pages:
                    block = pool.allocate()
                    group.place_block(block)
                    if page >= len(table):
                        table.extend([*[EXPIRED] * (page - len(table)), block])
                        continue
                    if table[page] != EXPIRED:
                        group.copy_block(table[page], block)
                    pool.release(table[page])
                    table[page] = block

    def _hold(self, allocation: Allocation) -> None:
        self._slots.hold(allocation.snapshots.values())
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            pool.hold(table, is_external=allocation.is_external)

    def _release(self, allocation: Allocation, kept_tokens: int) -> None:
        for position in [position for position in allocation.snapshots if position > kept_tokens]:
            self._slots.release(allocation.snapshots.pop(position))
        kept = blocks_for(kept_tokens)
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            while len(table) > kept:
                pool.release(table.pop(), is_external=allocation.is_external)

    def _empty_pools(self) -> tuple[list[BlockPool], BlockPool]:
        slots = BlockPool(self.states.capacity if self.states else 1)
        slots.hold([START_SLOT])
        return [BlockPool(group.capacity) for group in self.groups], slots

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._settle()
        self._is_changing = True
        yield
        self._is_changing = False

    def _settle(self) -> None:
        """Repairs the pools after an interrupted change, and frees the allocations that were dropped."""
        if self._is_changing:
            self._pools, self._slots = self._empty_pools()
            for allocation in self._allocations.values():
                self._hold(allocation)
        while self._dropped:
            self._is_changing = True
            if twin := self._allocations.pop(self._dropped[0], None):
                self._release(twin, 0)
            del self._dropped[0]
        self._is_changing = False


def held_pages(group: Group, tokens: int, snapshots: Collection[int]) -> list[int]:
    """Those that a sequence of so many tokens needs in a group, in order."""
    if not group.window:
        return list(range(blocks_for(tokens)))
    return sorted({page for position in [tokens, *snapshots] for page in window_pages(group.window, position)})
