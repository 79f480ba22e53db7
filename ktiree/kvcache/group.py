"""The memory of a cache group, and how modules are told where tokens are in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ktiree.ipc.shared_memory import SharedArray
from ktiree.kvcache.block_tables import Table, blocks_for, new_table
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import Array, Buffer, Staging, advise, reserve
from ktiree.runtime.numa import reserve_by_touch, running_on
from ktiree.runtime.topology import Placement
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.tables.targets import Target

EVERY_LAYER = slice(None)
_MAX_TEMPORARIES = 2**26  # Floats in one call of attention.
_SMALL_PAGES = 2**23  # The bytes of a layer that short sequences use. Huge pages would cost each of them 2 MiB.


class AnchorKind(NamedTuple):
    """How a block's keys are summarized for sparse selection."""

    keys: int | None  # How many it is the mean of. Otherwise it holds extremes.
    by_importance: bool
    rows: int


class Anchors(NamedTuple):
    values: Buffer  # [layers, blocks, heads, rows, channels]
    fresh: Array  # [layers, blocks]


class CacheGroup:
    """The pages of layers that cache the same shape, and what sparse attention keeps beside them."""

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        query_heads: int,
        format: PageFormat,
        max_tokens: int,
        shared: str | None = None,
        shards: Sequence[Placement] = (),
        window: int = 0,
    ) -> None:
        """`shared` names the memory of its pages, which the first to name it creates. `shards` share its heads."""
        self.layers, self.kv_heads, self.query_heads = layers, kv_heads, query_heads
        self.format, self.capacity, self.window = format, blocks_for(max_tokens), window
        shape = layers, self.capacity, kv_heads, format.size
        self._shared = None if shared is None else SharedArray(shared, shape, np.uint16, create=None)
        self._shards = () if self._shared else shards  # Placing a block zeroes it, and another process may use it.
        self._placed = set[int]()
        if self._shared:
            self.pages = Buffer(self._shared.array)
        elif shards:
            self.pages = Buffer(reserve_by_touch(shape, np.uint16))
        else:
            self.pages = self._by_block(shape[2:], np.uint16)
        self._importance: Buffer | None = None
        self.tracks_importance = False  # Whether any token has had an importance.
        self._anchors: dict[AnchorKind, Anchors] = {}
        self._sequences, self._positions, self._tables = (Staging(np.int64) for _ in range(3))

    @property
    def operands(self) -> tuple[Buffer, int]:
        return self.pages, self.format.type_code

    @property
    def importance(self) -> Buffer:
        """The attention that each token has received: [layers, blocks, query heads, tokens]."""
        if self._importance is None:
            self._importance = self._by_block((self.query_heads, BLOCK_TOKENS), np.float32)
        return self._importance

    def anchors(self, kind: AnchorKind) -> Anchors:
        if kind not in self._anchors:
            heads, channels = self.query_heads if kind.by_importance else self.kv_heads, self.format.key_dim
            self._anchors[kind] = Anchors(
                self._by_block((heads, kind.rows, channels + -channels % 16), np.float16),
                reserve((self.layers, self.capacity), bool, huge_pages=False),
            )
        return self._anchors[kind]

    def place_block(self, block: int) -> None:
        """Before its first use, puts each page on the node that attends to its head. Nodes that share one alternate."""
        if not self._shards or block in self._placed:
            return
        self._placed.add(block)
        count = len(self._shards)
        homes = (count * np.arange(self.kv_heads) + block % count) // self.kv_heads
        for home in set(homes.tolist()):
            with running_on(self._shards[home]):
                self.pages.array[:, block, homes == home] = 0

    def copy_block(self, old: int, new: int) -> None:
        self.pages.array[:, new] = self.pages.array[:, old]
        if self.tracks_importance:
            self.importance.array[:, new] = self.importance.array[:, old]
        self.outdate(EVERY_LAYER, new_table([new]))

    def claim_half(self) -> range:
        """Takes one half of a shared cache's blocks. Returns the other, which is left to a second process."""
        assert self._shared
        half = self.capacity // 2
        other = 1 - self._shared.claim_side()
        return range(other * half, (other + 1) * half)

    def close(self) -> None:
        if self._shared:
            self._shared.close()

    def forget(self, layers: int | slice, table: Table, start: int, end: int) -> None:
        """Forgets what was known of these positions, which are getting new tokens."""
        if self._anchors:
            self.outdate(layers, table[start // BLOCK_TOKENS : blocks_for(end)])
        for page in range(start // BLOCK_TOKENS, blocks_for(end)) if self.tracks_importance else ():
            first = page * BLOCK_TOKENS
            self.importance.array[layers, table[page], :, max(start - first, 0) : end - first] = 0

    def outdate(self, layers: int | slice, blocks: Table, *, keys_changed: bool = True) -> None:
        """Marks the anchors of these blocks as stale."""
        for kind, anchors in self._anchors.items():
            if keys_changed or kind.by_importance:
                anchors.fresh[layers, blocks] = False

    def batch(self, sequences: Array, positions: Array, tables: Array) -> tuple[Buffer, ...]:
        """Each token's sequence and position, and the part of the tables that they reach, until the next call."""
        reached = tables[:, : max(1, blocks_for(int(positions.max()) + 1))]
        return self._sequences.holding(sequences), self._positions.holding(positions), self._tables.holding(reached)

    def chunk(self, target: Target, length: int, most: int) -> int:
        """How many tokens to attend in one call, so that its temporaries stay small.

        Those are two sums for each query or, on the generic target, all scores.
        """
        per_query = 2 * self.format.value_width if target.tuned else 4 * length
        return max(1, min(most, _MAX_TEMPORARIES // (self.query_heads * max(1, per_query))))

    def _by_block(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        array = reserve((self.layers, self.capacity, *shape), dtype, huge_pages=False)
        if (layer_bytes := array[0].nbytes) > _SMALL_PAGES:
            for start in range(0, array.nbytes, layer_bytes):
                advise(array.base, huge_pages=True, part=range(start + _SMALL_PAGES, start + layer_bytes))
        return Buffer(array)
