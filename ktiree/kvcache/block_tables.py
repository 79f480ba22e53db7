"""Which blocks of a paged cache belong to which sequence. It holds no keys or values."""

import array
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ktiree.errors import ArgumentError, CacheFullError
from ktiree.layouts import BLOCK_TOKENS

Table: TypeAlias = "array.array[int]"  # Unlike a list, NumPy reads it at once, which a long sequence's step shows.


def new_table(blocks: Iterable[int] = ()) -> Table:
    return array.array("q", blocks)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def stacked(tables: Sequence[Table]) -> NDArray[np.int64]:
    """Tables as modules take them."""
    rows = np.zeros((len(tables), max([1, *map(len, tables)])), np.int64)
    for row, table in zip(rows, tables, strict=True):
        row[: len(table)] = table
    return rows


class BlockPool:
    """Hands out blocks and counts their owners, so that sequences can share a prefix."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._owners: Counter[int] = Counter()
        self._returned: list[int] = []  # A heap: reusing the lowest blocks touches the least memory.
        self._is_returned: set[int] = set()
        self._untouched = 0  # No block from here on has been handed out.
        self._lent: Counter[int] = Counter()  # The owners that are callers' own tables.

    @property
    def free(self) -> int:
        return self.capacity - len(self._owners)

    def share(self, table: Table) -> Table:
        self._owners.update(table)
        return table[:]

    def lend(self, table: list[int]) -> Table:
        """Keeps the blocks of a caller's own table from being handed out. Such tables may overlap."""
        if len(set(table)) < len(table):
            raise ArgumentError("a block table must not name a block twice")
        for block in table:
            if not 0 <= block < self.capacity:
                raise ArgumentError(f"the block table names {block}, and the cache has blocks 0 to {self.capacity - 1}")
            if self._owners[block] > self._lent[block]:
                raise ArgumentError(f"block {block} belongs to a sequence whose table the cache keeps")
        self._owners.update(table)
        self._lent.update(table)
        return new_table(table)

    def take_back(self, table: Table) -> None:
        self._lent.subtract(table)
        self.truncate(table, 0)

    def is_shared(self, block: int) -> bool:
        return self._owners[block] > 1

    def truncate(self, table: Table, tokens: int) -> None:
        while len(table) > blocks_for(tokens):
            self._release(table.pop())

    def lacking(self, table: Table, start: int, end: int) -> list[int]:
        """The pages of these positions that have no block of their own."""
        pages = range(start // BLOCK_TOKENS, blocks_for(end))
        return [page for page in pages if page >= len(table) or self._owners[table[page]] > 1]

    def make_writable(self, table: Table, start: int, end: int) -> list[tuple[int, int]]:
        """Gives `table` blocks of its own for the positions from `start` up to `end`, or changes nothing.

        Returns the shared blocks that were replaced as (old, new) pairs, for the caller to copy.
        """
        lacking = self.lacking(table, start, end)
        if len(lacking) > self.free:
            raise CacheFullError(
                f"the KV cache is full: {end - start} more tokens need {len(lacking)} blocks of {BLOCK_TOKENS}, "
                f"and {self.free} of {self.capacity} are free; close or truncate a sequence, or raise max_tokens"
            )
        copies = []
        for page in lacking:
            block = self._free_block()
            self._owners[block] = 1
            if page == len(table):
                table.append(block)
            else:
                copies.append((table[page], block))
                self._release(table[page])
                table[page] = block
        return copies

    def _free_block(self) -> int:
        while True:
            if self._returned:
                block = heapq.heappop(self._returned)
            else:
                block, self._untouched = self._untouched, self._untouched + 1
            self._is_returned.discard(block)
            if block not in self._owners:  # It may have been lent meanwhile.
                return block

    def _release(self, block: int) -> None:
        self._owners[block] -= 1
        if not self._owners[block]:
            del self._owners[block]
            if block < self._untouched and block not in self._is_returned:
                self._is_returned.add(block)
                heapq.heappush(self._returned, block)
