"""The memory of a paged KV cache, and how modules are told where tokens are."""

from collections.abc import Sequence

import numpy as np

from ktiree.runtime.block_tables import BLOCK_TOKENS, BlockPool, blocks_for
from ktiree.runtime.buffers import Array, Buffer, Staging, reserve
from ktiree.targets import Target

_VALUE_PADDING = 16  # The widest vector that a microkernel loads.
_MOST_SCORES = 2**24


def padded_value_dim(value_dim: int) -> int:
    return -(-value_dim // _VALUE_PADDING) * _VALUE_PADDING


def attention_chunk(target: Target, query_heads: int, length: int, most: int) -> int:
    """How many tokens to attend in one call. The generic target holds all of their scores at once."""
    return most if target.tuned else max(1, min(most, _MOST_SCORES // (query_heads * length)))


class PagedCache:
    """Keys and values in f16. Keys are stored with a block's tokens innermost, ready to be multiplied."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, value_dim: int, max_tokens: int) -> None:
        self.pool = BlockPool(blocks_for(max_tokens))
        outer = layers, self.pool.capacity, kv_heads
        # Huge pages would make a short sequence cost 4 MiB in every layer.
        self.keys = Buffer(reserve((*outer, head_dim, BLOCK_TOKENS), np.float16, huge_pages=False))
        self.values = Buffer(reserve((*outer, BLOCK_TOKENS, padded_value_dim(value_dim)), np.float16, huge_pages=False))
        self._sequences, self._positions, self._tables = (Staging(np.int64) for _ in range(3))

    def make_writable(self, table: list[int], start: int, end: int) -> None:
        for old, new in self.pool.make_writable(table, start, end):
            for buffer in (self.keys, self.values):
                buffer.array[:, new] = buffer.array[:, old]

    def batch(self, sequences: Array, positions: Array, tables: Sequence[list[int]]) -> tuple[Buffer, ...]:
        """Each token's sequence and position, and the part of the tables that they reach, until the next call."""
        width = blocks_for(int(positions.max()) + 1)
        padded = np.array([table[:width] + [0] * (width - len(table)) for table in tables])
        return self._sequences.holding(sequences), self._positions.holding(positions), self._tables.holding(padded)
