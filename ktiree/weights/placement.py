"""Copies packed weights to the NUMA nodes whose workers will read them.

Each shard gets an equal share of a weight's pairs of panels, as `ukernels/executor/ranges.h` shares out the workgroups.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from ktiree.errors import warn
from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.numa import copy_on, keep_in_place, prefer_huge_pages
from ktiree.runtime.topology import Placement, available_memory, available_on_node, ranges
from ktiree.weights.packing import Packing
from ktiree.weights.weight import Weight, arrays_of, packing_of


def weights_fit(weights_bytes: int, shards: Sequence[Placement]) -> bool:
    """Tells whether each shard's nodes can hold its share of the weights, and warns if they cannot."""
    rooms = {"the memory": (weights_bytes, available_memory())}
    for nodes, count in Counter(shard.nodes for shard in shards).items():
        if None not in (free := [available_on_node(node) for node in nodes]):
            rooms[f"NUMA node {ranges(nodes)}"] = weights_bytes * count // len(shards), sum(filter(None, free))
    for place, (needed, available) in rooms.items():
        if needed > available:
            warn(
                f"{place} has room for {available / 1e9:,.1f} GB of weights, not {needed / 1e9:,.1f}, so they stay "
                "where they are instead of being copied to their nodes, which is slower"
            )
            return False
    return True


def placed_experts(stack: Weight, shards: Sequence[Placement]) -> Weight:
    """Returns a copy of a stack of routed experts, which only a kernel that is given the number of shards can read."""
    packing, arrays = packing_of(stack), arrays_of(stack)
    for name in sharded_arrays(packing):
        copy = reserve(*packing.arrays[name], huge_pages=False)
        copy_by_shard(copy, arrays[name], packing, shards, is_routed=True)
        keep_in_place(copy)
        arrays[name] = copy
    return Weight(packing, **arrays)


def sharded_arrays(packing: Packing) -> list[str]:
    return ["codes", "scales"] if packing.group_size else ["codes"]


def copy_by_shard(
    copy: Array, source: Array, packing: Packing, shards: Sequence[Placement], *, is_routed: bool
) -> None:
    """Copies one of a weight's `sharded_arrays` into untouched memory, where each shard's share is contiguous.

    That is some outputs of every routed expert, or some whole matrices of any other stack.
    """
    matrices, panels, *_ = packing.codes_shape
    source = source.reshape(matrices if is_routed else 1, (1 if is_routed else matrices) * panels // 2, -1)
    experts, pairs, size = source.shape
    for shard, (first, end) in zip(shards, shares_of(pairs, len(shards)), strict=True):
        share = copy.reshape(-1)[first * experts * size : end * experts * size].reshape(experts, end - first, size)
        prefer_huge_pages(share)
        parts = [array if experts > 1 else array[0] for array in (share, source[:, first:end])]
        copy_on(shard, parts[:1], parts[1:])


def shares_of(count: int, shards: int) -> list[tuple[int, int]]:
    """Returns where each shard's share of `count` items begins and ends."""
    return list(itertools.pairwise(count * index // shards for index in range(shards + 1)))
