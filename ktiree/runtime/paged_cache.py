"""The memory of a paged KV cache, and how modules are told where tokens are."""

from collections.abc import Sequence

import numpy as np

from ktiree.layouts import SEGMENT_BLOCKS
from ktiree.runtime.block_tables import BlockPool, blocks_for
from ktiree.runtime.buffers import Array, Buffer, Staging, advise, reserve
from ktiree.runtime.pages import PageFormat
from ktiree.targets import Target

_MOST_TEMPORARIES = 2**25  # Floats in one call of attention.
_SMALL_PAGES = 2**23  # The bytes of a layer that short sequences use. Huge pages would cost each of them 2 MiB.


class PagedCache:
    def __init__(self, layers: int, kv_heads: int, format: PageFormat, max_tokens: int) -> None:
        self.format, self.pool = format, BlockPool(blocks_for(max_tokens))
        self.pages = Buffer(reserve((layers, self.pool.capacity, kv_heads, format.size), np.uint16, huge_pages=False))
        if (layer_bytes := self.pages.array[0].nbytes) > _SMALL_PAGES:
            for start in range(0, self.pages.array.nbytes, layer_bytes):
                advise(self.pages.array.base, huge_pages=True, part=range(start + _SMALL_PAGES, start + layer_bytes))
        self._sequences, self._positions, self._tables = (Staging(np.int64) for _ in range(3))

    @property
    def operands(self) -> tuple[Buffer, int]:
        return self.pages, self.format.bits

    def make_writable(self, table: list[int], start: int, end: int) -> None:
        for old, new in self.pool.make_writable(table, start, end):
            self.pages.array[:, new] = self.pages.array[:, old]

    def batch(self, sequences: Array, positions: Array, tables: Sequence[list[int]]) -> tuple[Buffer, ...]:
        """Each token's sequence and position, and the part of the tables that they reach, until the next call."""
        width = max(1, blocks_for(int(positions.max()) + 1))
        padded = np.array([table[:width] + [0] * (width - len(table)) for table in tables])
        return self._sequences.holding(sequences), self._positions.holding(positions), self._tables.holding(padded)

    def chunk(self, target: Target, query_heads: int, length: int, most: int) -> int:
        """How many tokens to attend in one call. It holds each segment's sums or, on the generic target, all scores."""
        segments = -(-blocks_for(length) // SEGMENT_BLOCKS)
        per_query = segments * self.format.value_width if target.tuned else 2 * length
        return max(1, min(most, _MOST_TEMPORARIES // (query_heads * max(1, per_query))))
