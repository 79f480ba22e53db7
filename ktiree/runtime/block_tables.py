"""Which blocks of a paged cache belong to which sequence. It holds no keys or values."""

import heapq
from collections import Counter

from ktiree.errors import CacheFullError

BLOCK_TOKENS = 64


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """Hands out blocks and counts their owners, so that sequences can share a prefix."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._owners: Counter[int] = Counter()
        self._returned: list[int] = []  # A heap: reusing the lowest blocks touches the least memory.

    @property
    def free(self) -> int:
        return self.capacity - len(self._owners)

    def share(self, table: list[int]) -> list[int]:
        self._owners.update(table)
        return list(table)

    def truncate(self, table: list[int], tokens: int) -> None:
        while len(table) > blocks_for(tokens):
            self._release(table.pop())

    def make_writable(self, table: list[int], start: int, end: int) -> list[tuple[int, int]]:
        """Gives `table` blocks of its own for the positions from `start` up to `end`, or changes nothing.

        Returns the shared blocks that were replaced as (old, new) pairs, for the caller to copy.
        """
        pages = range(start // BLOCK_TOKENS, blocks_for(end))
        lacking = [page for page in pages if page >= len(table) or self._owners[table[page]] > 1]
        if len(lacking) > self.free:
            raise CacheFullError(
                f"the KV cache is full: {end - start} more tokens need {len(lacking)} blocks of {BLOCK_TOKENS}, "
                f"and {self.free} of {self.capacity} are free; close or truncate a sequence, or raise max_tokens"
            )
        copies = []
        for page in lacking:
            block = heapq.heappop(self._returned) if self._returned else len(self._owners)
            self._owners[block] = 1
            if page == len(table):
                table.append(block)
            else:
                copies.append((table[page], block))
                self._release(table[page])
                table[page] = block
        return copies

    def _release(self, block: int) -> None:
        self._owners[block] -= 1
        if not self._owners[block]:
            del self._owners[block]
            heapq.heappush(self._returned, block)
