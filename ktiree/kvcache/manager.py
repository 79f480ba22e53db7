"""The block manager: allocates sequences' blocks in every cache group, for `KVCache` and for models alike."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from ktiree.errors import ArgumentError, CacheFullError
from ktiree.kvcache.block_tables import EXPIRED, BlockAllocator, Table, blocks_for, new_table, window_pages
from ktiree.kvcache.states import START_SLOT, States
from ktiree.tables.layouts import BLOCK_TOKENS

SMALL_STEP_TOKENS = 512  # A step's token budget while any request decodes, since each then waits for the whole step.


class Group(Protocol):
    """The part of a cache group that the manager uses."""

    capacity: int  # In blocks.
    window: int  # The sliding window's size, or 0 for full attention.

    def place_block(self, block: int) -> None: ...
    def copy_block(self, old: int, new: int) -> None: ...


_Group = TypeVar("_Group", bound=Group, covariant=True)


@dataclass(frozen=True, eq=False)
class Allocation:
    """One sequence's block table in each cache group. Dropping it frees the blocks."""

    tables: list[Table]
    is_external: bool  # The caller manages the block tables, and they never change.
    snapshots: dict[int, int] = field(default_factory=dict)  # The state slot of each position that can be resumed.


class CacheManager(Generic[_Group]):
    """Maps sequences' positions to blocks, and hides how each group stores them. Not thread-safe.

    A recurrent state cannot be rolled back, and a sliding window frees the pages behind it. So with `states`, a
    sequence can resume only from a snapshot: the recurrent state and the windows' pages at one position.

    Ctrl-C can interrupt a change anywhere. The block tables are valid after each statement, and the reference counts
    derive from them, so the next call after an interrupt rebuilds the counts.
    """

    def __init__(self, groups: Sequence[_Group], states: States | None = None) -> None:
        self.groups, self.states = groups, states
        self._allocators, self._slots = self._empty_allocators()
        self._allocations: dict[weakref.ref[Allocation], Allocation] = {}  # Each copy outlives its original.
        self._dropped: list[weakref.ref[Allocation]] = []
        self._is_changing = False

    @property
    def free_tokens(self) -> int:
        """Returns how many tokens a new sequence has room for."""
        self._settle()
        return BLOCK_TOKENS * min(allocator.free for allocator in self._allocators)

    @property
    def capacity_tokens(self) -> int:
        return BLOCK_TOKENS * self.groups[0].capacity

    @property
    def used_slots(self) -> int:
        self._settle()
        return self._slots.used

    def allocate(self) -> Allocation:
        """Returns the allocation of an empty sequence."""
        return self.share([new_table() for _ in self.groups])

    def fork(self, allocation: Allocation, tokens: int) -> Allocation:
        """Shares the blocks of the first `tokens` with a new allocation, copy-on-write."""
        snapshots = {position: slot for position, slot in allocation.snapshots.items() if position <= tokens}
        return self.share([table[: blocks_for(tokens)] for table in allocation.tables], snapshots)

    def fork_without_snapshots(self, allocation: Allocation) -> Allocation:
        """Shares only the blocks of the groups without a sliding window."""
        pairs = zip(self.groups, allocation.tables, strict=True)
        return self.share([new_table() if group.window else table[:] for group, table in pairs])

    def share(
        self, tables: list[Table], snapshots: dict[int, int] | None = None, *, is_external: bool = False
    ) -> Allocation:
        """Returns an allocation that holds a new reference to these blocks and state slots."""
        allocation = Allocation(tables, is_external, snapshots or {})
        with self._changing():
            # The garbage collector may run in the middle of another call, so its callback only queues the free.
            self._allocations[weakref.ref(allocation, self._dropped.append)] = dataclasses.replace(allocation)
            self._hold(allocation)
        return allocation

    def reserve(self, blocks: Sequence[int]) -> Allocation:
        """Validates a caller's own block table, and keeps its blocks from being allocated. Such tables may overlap."""
        self._settle()
        (allocator,) = self._allocators
        if len(set(blocks)) < len(blocks):
            raise ArgumentError("a block table must not name a block twice")
        last = allocator.capacity - 1
        for block in blocks:
            if not 0 <= block <= last:
                raise ArgumentError(f"the block table names {block}, and the cache has blocks 0 to {last}")
            if allocator.is_managed(block):
                raise ArgumentError(f"block {block} belongs to a sequence whose block table the cache manages")
        return self.share([new_table(blocks)], is_external=True)

    def has_room(self, allocation: Allocation, start: int, end: int, *, max_used_tokens: int | None = None) -> bool:
        """Tells whether these positions can be made writable, within `max_used_tokens` if that is given."""
        self._settle()
        limit = sys.maxsize if max_used_tokens is None else blocks_for(max_used_tokens)
        pairs = zip(self._allocators, self._unwritable(allocation, start, end), strict=True)
        return all(len(pages) <= max(0, min(allocator.free, limit - allocator.used)) for allocator, pages in pairs)

    def has_room_beside(self, allocation: Allocation, start: int, end: int, others: Sequence[Allocation]) -> bool:
        """Tells whether these positions would fit if all sequences but this one and `others` were freed."""
        self._settle()
        for index, pages in enumerate(self._unwritable(allocation, start, end)):
            held = {block for each in (allocation, *others) for block in each.tables[index]} - {EXPIRED}
            if len(held) + len(pages) > self.groups[index].capacity:
                return False
        return True

    def make_writable(self, allocation: Allocation, start: int, end: int) -> None:
        """Gives a sequence unshared blocks for the positions from `start` up to `end`, or raises and changes nothing.

        A group with a sliding window gets blocks for only one small step.
        """
        if allocation.is_external:
            if end > BLOCK_TOKENS * (count := len(allocation.tables[0])):
                raise CacheFullError(f"the sequence's own {count} blocks cannot hold {end} tokens")
            return
        self._settle()
        if any(needed := self._unwritable(allocation, start, end)):
            self._give_blocks(allocation, needed, end - start)

    def extend_windows(self, allocation: Allocation, start: int, end: int) -> int:
        """Follows `make_writable` for a larger step, as far as free blocks allow. Returns the end that it reached."""
        reached = min(end, start + SMALL_STEP_TOKENS)
        while reached < end and self.has_room(allocation, reached, further := min(end, reached + SMALL_STEP_TOKENS)):
            self.make_writable(allocation, reached, further)
            reached = further
        return reached

    def has_blocks_for_restore(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> bool:
        """Tells whether there are enough free blocks for `allocate_for_restore`."""
        self._settle()
        pairs = zip(self._allocators, self._missing(allocation, tokens, snapshots), strict=True)
        return all(len(pages) <= allocator.free for allocator, pages in pairs)

    def allocate_for_restore(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> None:
        """Allocates the blocks that `tokens` still need, and slots for `snapshots`. The sequence has no slots yet."""
        self._settle()
        if len(snapshots) > self._slots.free:
            raise CacheFullError("the cache has no room for more snapshots; wait for some requests to end")
        self._give_blocks(allocation, self._missing(allocation, tokens, snapshots), tokens)
        for position in snapshots:
            self.add_snapshot(allocation, position)

    def resumable(self, allocation: Allocation, tokens: int) -> int:
        """Returns the last position, up to `tokens` computed ones, from which a sequence can resume."""
        if self.states is None or (self.states.values is None and self._has_windows(allocation, tokens)):
            return tokens
        return max((position for position in allocation.snapshots if position <= tokens), default=0)

    def add_snapshot(self, allocation: Allocation, position: int, *, instead_of: int | None = None) -> None:
        """Assigns a state slot to a position: the slot of `instead_of` if unshared, or a free one, which must exist."""
        snapshots = allocation.snapshots
        with self._changing():
            if instead_of in snapshots and not self._slots.is_shared(snapshots[instead_of]):
                snapshots[position] = snapshots.pop(instead_of)
            else:
                snapshots[position] = self._slots.allocate()

    def keep_only(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> None:
        """Frees all snapshots but these, and the window pages that neither they nor position `tokens` need."""
        with self._changing():
            for position in allocation.snapshots.keys() - snapshots:
                self._slots.release(allocation.snapshots.pop(position))
            for group, allocator, table in zip(self.groups, self._allocators, allocation.tables, strict=True):
                if group.window:
                    passed = np.array(table[: window_pages(group.window, tokens).start])
                    for position in snapshots:
                        needed = window_pages(group.window, position)
                        passed[needed.start : needed.stop] = EXPIRED
                    for page in np.flatnonzero(passed != EXPIRED):
                        block, table[page] = table[page], EXPIRED
                        allocator.release(block)

    def unshared(self, allocation: Allocation) -> list[Table]:
        """Returns, for each group, the blocks that only this sequence references."""
        self._settle()
        pairs = zip(self._allocators, allocation.tables, strict=True)
        return [new_table(block for block in table if not allocator.is_shared(block)) for allocator, table in pairs]

    def truncate(self, allocation: Allocation, tokens: int) -> None:
        """Frees the blocks and snapshots beyond the first `tokens`, unless the block table is external."""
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

    def _unwritable(self, allocation: Allocation, start: int, end: int) -> list[list[int]]:
        return [
            allocator.unwritable_pages(table, start, min(end, start + SMALL_STEP_TOKENS) if group.window else end)
            for group, allocator, table in zip(self.groups, self._allocators, allocation.tables, strict=True)
        ]

    def _missing(self, allocation: Allocation, tokens: int, snapshots: Collection[int]) -> list[list[int]]:
        return [
            [page for page in held_pages(group, tokens, snapshots) if page >= len(table)]
            for group, table in zip(self.groups, allocation.tables, strict=True)
        ]

    def _give_blocks(self, allocation: Allocation, needed: list[list[int]], tokens: int) -> None:
        for allocator, pages in zip(self._allocators, needed, strict=True):
            if len(pages) > allocator.free:
                raise CacheFullError(
                    f"the KV cache is full: {tokens} more tokens need {len(pages)} blocks of {BLOCK_TOKENS}, "
                    f"and {allocator.free} of {allocator.capacity} are free; "
                    "close or truncate a sequence, or raise max_tokens"
                )
        with self._changing():
            for index, pages in enumerate(needed):
                group, allocator, table = self.groups[index], self._allocators[index], allocation.tables[index]
                for page in pages:
                    block = allocator.allocate()
                    group.place_block(block)
                    if page >= len(table):
                        table.extend([*[EXPIRED] * (page - len(table)), block])
                        continue
                    if table[page] != EXPIRED:
                        group.copy_block(table[page], block)
                    allocator.release(table[page])
                    table[page] = block

    def _hold(self, allocation: Allocation) -> None:
        self._slots.hold(allocation.snapshots.values())
        for allocator, table in zip(self._allocators, allocation.tables, strict=True):
            allocator.hold(table, is_external=allocation.is_external)

    def _release(self, allocation: Allocation, kept_tokens: int) -> None:
        for position in [position for position in allocation.snapshots if position > kept_tokens]:
            self._slots.release(allocation.snapshots.pop(position))
        kept = blocks_for(kept_tokens)
        for allocator, table in zip(self._allocators, allocation.tables, strict=True):
            while len(table) > kept:
                allocator.release(table.pop(), is_external=allocation.is_external)

    def _empty_allocators(self) -> tuple[list[BlockAllocator], BlockAllocator]:
        slots = BlockAllocator(self.states.capacity if self.states else 1)
        slots.hold([START_SLOT])
        return [BlockAllocator(group.capacity) for group in self.groups], slots

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._settle()
        self._is_changing = True
        yield
        self._is_changing = False

    def _settle(self) -> None:
        """Rebuilds the reference counts after an interrupted change, and frees garbage-collected allocations."""
        if self._is_changing:
            self._allocators, self._slots = self._empty_allocators()
            for allocation in self._allocations.values():
                self._hold(allocation)
        while self._dropped:
            self._is_changing = True
            if copy := self._allocations.pop(self._dropped[0], None):
                self._release(copy, 0)
            del self._dropped[0]
        self._is_changing = False


def held_pages(group: Group, tokens: int, snapshots: Collection[int]) -> list[int]:
    """Returns, in order, the pages of a group that a sequence with these tokens and snapshots must hold."""
    if not group.window:
        return list(range(blocks_for(tokens)))
    return sorted({page for position in [tokens, *snapshots] for page in window_pages(group.window, position)})
