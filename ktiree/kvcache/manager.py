"""Gives sequences their blocks in every cache group, for `KVCache` and for models alike."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ktiree.errors import ArgumentError, CacheFullError
from ktiree.kvcache.block_tables import BlockPool, Table, blocks_for, new_table
from ktiree.layouts import BLOCK_TOKENS


class Group(Protocol):
    """What the manager needs of a cache group."""

    capacity: int  # In blocks.

    def place_block(self, block: int) -> None: ...
    def copy_block(self, old: int, new: int) -> None: ...


_Group = TypeVar("_Group", bound=Group, covariant=True)


@dataclass(frozen=True, eq=False)
class Allocation:
    """One sequence's block table in each cache group. Dropping it frees the blocks."""

    tables: list[Table]
    is_external: bool  # The tables are the caller's own, and never change.


class CacheManager(Generic[_Group]):
    """Speaks in sequences and positions, so that its users need not know how a group stores them. Not thread-safe.

    Ctrl-C can stop a change anywhere. The tables are valid after each statement, and the pools only follow from
    them, so the next call after such a stop counts the pools anew.
    """

    def __init__(self, groups: Sequence[_Group]) -> None:
        self.groups = groups
        self._pools = [BlockPool(group.capacity) for group in groups]
        self._allocations: dict[weakref.ref[Allocation], tuple[list[Table], bool]] = {}
        self._dropped: list[weakref.ref[Allocation]] = []
        self._is_changing = False

    @property
    def free_tokens(self) -> int:
        """How many tokens a new sequence has room for."""
        self._settle()
        return BLOCK_TOKENS * min(pool.capacity - pool.used for pool in self._pools)

    def allocate(self) -> Allocation:
        """That of an empty sequence."""
        return self.share([new_table() for _ in self.groups])

    def fork(self, allocation: Allocation, tokens: int) -> Allocation:
        """Shares the blocks of the first tokens, until either sequence writes to them."""
        return self.share([table[: blocks_for(tokens)] for table in allocation.tables])

    def share(self, tables: list[Table], *, is_external: bool = False) -> Allocation:
        """Becomes another owner of these blocks."""
        allocation = Allocation(tables, is_external)
        with self._changing():
            # The collector may run in the middle of another call, so its callback only takes a note.
            self._allocations[weakref.ref(allocation, self._dropped.append)] = tables, is_external
            for pool, table in zip(self._pools, tables, strict=True):
                pool.hold(table, is_external=is_external)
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
        for pool, table in zip(self._pools, allocation.tables, strict=True):
            capacity = pool.capacity if most_tokens is None else min(pool.capacity, blocks_for(most_tokens))
            if len(pool.lacking(table, start, end)) > max(0, capacity - pool.used):
                return False
        return True

    def make_writable(self, allocation: Allocation, start: int, end: int) -> None:
        """Gives a sequence blocks of its own for the positions from `start` up to `end`, or changes nothing."""
        if allocation.is_external:
            if end > BLOCK_TOKENS * (count := len(allocation.tables[0])):
                raise CacheFullError(f"the sequence's own {count} blocks cannot hold {end} tokens")
            return
        self._settle()
        lacking = [pool.lacking(table, start, end) for pool, table in zip(self._pools, allocation.tables, strict=True)]
        if not any(lacking):
            return
        for pool, pages in zip(self._pools, lacking, strict=True):
            if len(pages) > (free := pool.capacity - pool.used):
                raise CacheFullError(
                    f"the KV cache is full: {end - start} more tokens need {len(pages)} blocks of {BLOCK_TOKENS}, "
                    f"and {free} of {pool.capacity} are free; close or truncate a sequence, or raise max_tokens"
                )
        with self._changing():
            for group, pool, table, pages in zip(self.groups, self._pools, allocation.tables, lacking, strict=True):
                for page in pages:
                    block = pool.allocate()
                    group.place_block(block)
                    if page == len(table):
                        table.append(block)
                    else:
                        group.copy_block(table[page], block)
                        pool.release(table[page])
                        table[page] = block

    def unshared(self, allocation: Allocation) -> list[Table]:
        """In each group, the blocks that only this sequence has."""
        self._settle()
        pairs = zip(self._pools, allocation.tables, strict=True)
        return [new_table(block for block in table if not pool.is_shared(block)) for pool, table in pairs]

    def truncate(self, allocation: Allocation, tokens: int) -> None:
        """Gives up the blocks that the first tokens do not need, unless they are external."""
        if not allocation.is_external:
            with self._changing():
                self._release(allocation.tables, blocks_for(tokens), is_external=False)

    def free(self, allocation: Allocation) -> None:
        with self._changing():
            self._release(allocation.tables, 0, is_external=allocation.is_external)

    def _release(self, tables: list[Table], kept: int, *, is_external: bool) -> None:
        for pool, table in zip(self._pools, tables, strict=True):
            while len(table) > kept:
                pool.release(table.pop(), is_external=is_external)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._settle()
        self._is_changing = True
        yield
        self._is_changing = False

    def _settle(self) -> None:
        """Repairs the pools after an interrupted change, and frees the allocations that were dropped."""
        if self._is_changing:
            self._pools = [BlockPool(group.capacity) for group in self.groups]
            for tables, is_external in self._allocations.values():
                for pool, table in zip(self._pools, tables, strict=True):
                    pool.hold(table, is_external=is_external)
        while self._dropped:
            self._is_changing = True
            if held := self._allocations.pop(self._dropped[0], None):
                self._release(held[0], 0, is_external=held[1])
            del self._dropped[0]
        self._is_changing = False
