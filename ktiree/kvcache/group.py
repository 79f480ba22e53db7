"""The memory of a cache group: the layers whose keys and values have the same shape."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ktiree.ipc.shared_memory import SharedArray
from ktiree.kvcache.block_tables import Table, blocks_for, new_table
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import Array, Buffer, ReusableBuffer, advise, reserve
from ktiree.runtime.numa import reserve_first_touch, running_on
from ktiree.runtime.topology import Placement
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.tables.targets import Target

EVERY_LAYER = slice(None)
_MAX_TEMPORARIES = 2**26  # Floats in one call of attention.
_SMALL_PAGES = 2**23  # The first bytes of each layer avoid huge pages, which would cost a short sequence 2 MiB.


class AnchorKind(NamedTuple):
    """How a block's keys are summarized for sparse selection."""

    keys: int | None  # The number of keys that are averaged, or None for per-channel extremes.
    by_importance: bool
    rows: int


class Anchors(NamedTuple):
    values: Buffer  # [layers, blocks, heads, rows, channels]
    fresh: Array  # [layers, blocks]


class CacheGroup:
    """The pages of layers with the same cache shape, and their anchors and importance for sparse attention."""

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
        draft_layers: int = 0,
    ) -> None:
        """Keeps the pages in the `shared` memory, creating it if needed, or splits the heads over NUMA `shards`.

        The last `draft_layers` of the `layers` are those of a draft head.
        """
        self.model_layers = layers - draft_layers
        self.layers, self.kv_heads, self.query_heads = layers, kv_heads, query_heads
        self.format, self.capacity, self.window = format, blocks_for(max_tokens), window
        shape = layers, self.capacity, kv_heads, format.size
        self._shared = None if shared is None else SharedArray(shared, shape, np.uint16, create=None)
        self._shards = () if self._shared else shards  # Placing a block zeroes it, and another process may use it.
        self._placed = set[int]()
        if self._shared:
            self.pages = Buffer(self._shared.array)
        elif shards:
            self.pages = Buffer(reserve_first_touch(shape, np.uint16))
        else:
            self.pages = self._by_block(shape[2:], np.uint16)
        self.tracks_importance = False  # Whether any importance score has been written.
        self._anchors: dict[AnchorKind, Anchors] = {}
        self._sequences, self._positions, self._tables = (ReusableBuffer(np.int64) for _ in range(3))

    @property
    def operands(self) -> tuple[Buffer, int]:
        return self.pages, self.format.type_code

    @functools.cached_property
    def importance(self) -> Buffer:
        """Returns the attention that each token has received: [layers, blocks, query heads, tokens]."""
        return self._by_block((self.query_heads, BLOCK_TOKENS), np.float32)

    def anchors(self, kind: AnchorKind) -> Anchors:
        if kind not in self._anchors:
            heads, channels = self.query_heads if kind.by_importance else self.kv_heads, self.format.key_dim
            self._anchors[kind] = Anchors(
                self._by_block((heads, kind.rows, channels + -channels % 16), np.float16),
                reserve((self.layers, self.capacity), bool, huge_pages=False),
            )
        return self._anchors[kind]

    def place_block(self, block: int) -> None:
        """First-touches a block's pages on the NUMA nodes of their heads. Nodes that share a head alternate blocks."""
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
        self.invalidate_anchors(EVERY_LAYER, new_table([new]))

    def claim_half(self) -> range:
        """Claims one half of a shared cache's blocks, and returns the other half, which is the second process's."""
        assert self._shared
        half = self.capacity // 2
        other = 1 - self._shared.claim_side()
        return range(other * half, (other + 1) * half)

    def close(self) -> None:
        if self._shared:
            self._shared.close()

    def invalidate(self, layers: int | slice, table: Table, start: int, end: int) -> None:
        """Invalidates the anchors and resets the importance of positions that are about to be overwritten."""
        if self._anchors:
            self.invalidate_anchors(layers, table[start // BLOCK_TOKENS : blocks_for(end)])
        for page in range(start // BLOCK_TOKENS, blocks_for(end)) if self.tracks_importance else ():
            first = page * BLOCK_TOKENS
            self.importance.array[layers, table[page], :, max(start - first, 0) : end - first] = 0

    def invalidate_anchors(self, layers: int | slice, blocks: Table, *, keys_changed: bool = True) -> None:
        for kind, anchors in self._anchors.items():
            if keys_changed or kind.by_importance:
                anchors.fresh[layers, blocks] = False

    def batch(self, sequences: Array, positions: Array, tables: Array) -> tuple[Buffer, ...]:
        """Returns buffers of each token's sequence and position, and of the block tables, valid until the next call."""
        reached = tables[:, : max(1, blocks_for(int(positions.max()) + 1))]
        return self._sequences.holding(sequences), self._positions.holding(positions), self._tables.holding(reached)

    def chunk(self, target: Target, length: int, max_tokens: int) -> int:
        """Returns how many tokens to attend in one call, so that attention's temporaries stay small.

        The temporaries are each query and its sums or, on the generic target, all its scores.
        """
        per_query = 2 * self.format.value_width if target.tuned else 4 * length
        return max(1, min(max_tokens, _MAX_TEMPORARIES // (self.query_heads * max(1, per_query))))

    def _by_block(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        array = reserve((self.layers, self.capacity, *shape), dtype, huge_pages=False)
        if (layer_bytes := array[0].nbytes) > _SMALL_PAGES:
            for start in range(0, array.nbytes, layer_bytes):
                advise(array.base, huge_pages=True, part=range(start + _SMALL_PAGES, start + layer_bytes))
        return Buffer(array)
