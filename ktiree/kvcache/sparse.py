"""The settings of sparse attention, and the block selections that a sequence keeps for reuse."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils import arguments

ANCHORS = ("quest", "block_mean", "block_max", "fixed", "dynamic")
RETRIEVALS = ("layer", "kv_head", "query_head")
_MAX_BLOCKS = 2**25


@dataclass(frozen=True, kw_only=True)
class Sparse:
    """Attends only to the first `initial` blocks, the last `local` full ones, a partial one, and `pick` others.

    Args:
        anchor: How a block's keys are summarized: "quest", "block_mean", "block_max", "fixed" or "dynamic".
        anchor_keys: How many keys a "fixed" or "dynamic" anchor averages.
        retrieval: The unit that selects its own blocks: the "layer", each "kv_head" or each "query_head".
        layer_step: This many consecutive layers share a selection, which the first of them makes.
        layer_offset: The first layer that selects. Earlier layers share its selection.
        token_step: A layer makes a new selection once in this many calls.
    """

    pick: int
    initial: int = 1
    local: int = 1
    anchor: str = "quest"
    anchor_keys: int = 4
    retrieval: str = "kv_head"
    layer_step: int = 1
    layer_offset: int = 0
    token_step: int = 1

    def __post_init__(self) -> None:
        arguments.choice("anchor", self.anchor, ANCHORS)
        arguments.choice("retrieval", self.retrieval, RETRIEVALS)
        limits = dict.fromkeys(("pick", "initial", "local", "layer_offset"), (0, _MAX_BLOCKS))
        limits |= {"anchor_keys": (1, BLOCK_TOKENS), "layer_step": (1, 2**31 - 1), "token_step": (1, 2**31 - 1)}
        for name, bounds in limits.items():
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name), *bounds))
        if self.layer_offset >= self.layer_step:
            raise ArgumentError(f"layer_offset ({self.layer_offset}) must be below layer_step ({self.layer_step})")


def within_budget(tokens: object, anchor: str, retrieval: str) -> Sparse:
    """Returns the settings with which a query attends to at most `tokens` tokens."""
    blocks = arguments.integer("sparse_tokens", tokens, 4 * BLOCK_TOKENS) // BLOCK_TOKENS
    local = max(1, blocks // 16)
    return Sparse(pick=blocks - local - 2, local=local, anchor=anchor, retrieval=retrieval)


def tail_page(sparse: Sparse, length: int) -> int | None:
    """Returns the first local page of a sequence of this length, or None if it is too short to skip any block."""
    page = length // BLOCK_TOKENS - sparse.local
    return page if page > sparse.initial + sparse.pick else None


def dense_tokens(sparse: Sparse) -> int:
    """Returns how many of a sequence's first tokens attend to every block, since there are too few to select from."""
    return BLOCK_TOKENS * (sparse.initial + sparse.pick + sparse.local + 1)


def num_selections(sparse: Sparse, kv_heads: int, query_heads: int) -> int:
    return {"layer": 1, "kv_head": kv_heads, "query_head": query_heads}[sparse.retrieval]


@dataclass
class SelectionHistory:
    """A sequence's block selections, for the layers and calls that reuse them.

    A selection is [num_selections, initial + pick + 1] pages, of which the last starts the local tail. None is dense.
    """

    sparse: Sparse
    calls: list[int]  # By layer.
    by_group: dict[int, Array | None] = field(default_factory=dict)

    def is_due(self, layer: int) -> bool:
        sparse = self.sparse
        return self.calls[layer] % sparse.token_step == 0 and layer % sparse.layer_step == sparse.layer_offset

    def stored(self, layer: int) -> Array | None:
        return self.by_group.get(self._group(layer))

    def record(self, layer: int, chosen: Array | None) -> None:
        self.calls[layer] += 1
        self.by_group[self._group(layer)] = chosen

    def copy(self) -> "SelectionHistory":
        return SelectionHistory(self.sparse, list(self.calls), dict(self.by_group))

    def to_json(self) -> dict[str, Any]:
        groups = {group: chosen.tolist() for group, chosen in self.by_group.items() if chosen is not None}
        return {"sparse": dataclasses.asdict(self.sparse), "calls": self.calls, "groups": groups}

    @classmethod
    def from_json(cls, stored: Any, layers: int, kv_heads: int, query_heads: int) -> "SelectionHistory":
        """Parses the output of `to_json`. Malformed input raises a built-in error, such as `KeyError`."""
        sparse = Sparse(**stored["sparse"])
        shape = num_selections(sparse, kv_heads, query_heads), sparse.initial + sparse.pick + 1
        return cls(
            sparse,
            np.array(stored["calls"], np.int64).reshape(layers).tolist(),
            {int(group): np.array(pages, np.int64).reshape(shape) for group, pages in dict(stored["groups"]).items()},
        )

    def _group(self, layer: int) -> int:
        return max(0, layer - self.sparse.layer_offset) // self.sparse.layer_step
