"""Block tables, and the block allocator. Neither holds keys or values."""

import array
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ktiree.tables.layouts import BLOCK_TOKENS

Table: TypeAlias = "array.array[int]"  # NumPy reads this much faster than a list, which matters for long sequences.
EXPIRED = -1  # A block table's marker for a page that has left its sliding window.


def new_table(blocks: Iterable[int] = ()) -> Table:
    return array.array("q", blocks)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def window_pages(window: int, position: int) -> range:
    """Returns the pages of the earlier tokens in the sliding window of the token at `position`."""
    return range(max(position - window + 1, 0) // BLOCK_TOKENS, blocks_for(position))


def stacked(tables: Sequence[Table]) -> NDArray[np.int64]:
    """Returns the block tables as the rows of one zero-padded array, which is how modules take them."""
    rows = np.zeros((len(tables), max([1, *map(len, tables)])), np.int64)
    for row, table in zip(rows, tables, strict=True):
        row[: len(table)] = table
    return rows


class BlockAllocator:
    """Allocates blocks and counts references to them, so that sequences can share a prefix.

    An external owner is a block table that the caller manages. It only keeps its blocks from being allocated.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._owners: Counter[int] = Counter()
        self._external_owners: Counter[int] = Counter()
        self._returned: list[int] = []  # A heap: reusing the lowest blocks touches the least memory.
        self._is_returned: set[int] = set()
        self._untouched = 0  # No block from this one on has ever been allocated.

    @property
    def used(self) -> int:
        return len(self._owners)

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def is_shared(self, block: int) -> bool:
        return self._owners[block] > 1

    def is_managed(self, block: int) -> bool:
        """Tells whether a block has an owner that is not external."""
        return self._owners[block] > self._external_owners[block]

    def unwritable_pages(self, table: Table, start: int, end: int) -> list[int]:
        """Returns the pages of these positions whose block is missing, expired or shared."""
        pages = range(start // BLOCK_TOKENS, blocks_for(end))
        return [page for page in pages if page >= len(table) or table[page] == EXPIRED or self.is_shared(table[page])]

    def allocate(self) -> int:
        """Allocates the lowest free block. The caller must have checked that there is one."""
        while True:
            if self._returned:
                block = heapq.heappop(self._returned)
                self._is_returned.discard(block)
            else:
                block = self._untouched
                self._untouched += 1
            if block not in self._owners:  # An external table may have named it meanwhile.
                self._owners[block] = 1
                return block

    def hold(self, blocks: Iterable[int], *, is_external: bool = False) -> None:
        self._owners.update(blocks)
        del self._owners[EXPIRED]
        if is_external:
            self._external_owners.update(blocks)

    def release(self, block: int, *, is_external: bool = False) -> None:
        if block == EXPIRED:
            return
        self._owners[block] -= 1
        if is_external:
            self._external_owners[block] -= 1
        if not self._owners[block]:
            del self._owners[block]
            if block < self._untouched and block not in self._is_returned:
                self._is_returned.add(block)
                heapq.heappush(self._returned, block)
