"""The memory of a paged KV cache, and how modules are told where tokens are."""

from collections.abc import Sequence

import numpy as np

from ktiree.runtime.block_tables import BLOCK_TOKENS, BlockPool, blocks_for
from ktiree.runtime.buffers import Array, Buffer, empty, reserve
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

    def make_writable(self, table: list[int], start: int, end: int) -> None:
        for old, new in self.pool.make_writable(table, start, end):
            for buffer in (self.keys, self.values):
                buffer.array[:, new] = buffer.array[:, old]


def batch_operands(sequences: Array | int, positions: Array, tables: Sequence[list[int]]) -> tuple[Buffer, ...]:
    """Each token's sequence and position, and the part of the sequences' tables that they reach."""
    width = blocks_for(int(positions.max()) + 1)
    operands = empty(positions.shape, np.int64), empty(positions.shape, np.int64), empty((len(tables), width), np.int64)
    operands[0][:], operands[1][:], operands[2][:] = sequences, positions, 0
    for row, table in zip(operands[2], tables, strict=True):
        row[: len(table)] = table[:width]
    return tuple(map(Buffer, operands))
