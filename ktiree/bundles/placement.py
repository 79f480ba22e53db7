"""Copies a model's weights to the nodes whose workers will read them."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ktiree.bundles.reader import Bundle
from ktiree.errors import warn
from ktiree.modeling.parameters import WHOLE_ENTRY, expert_names
from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.numa import copy_on, keep_in_place
from ktiree.runtime.topology import Placement, available_memory, available_on_node, ranges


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
                "memory-mapped instead of being copied to their nodes, which is slower"
            )
            return False
    return True


def placed_parameters(
    bundle: Bundle, shards: Sequence[Placement], report: Callable[[float, float], None]
) -> dict[str, Array]:
    """Copies an equal share of each weight's outputs to each shard, as `ukernels/shared/shards.h` splits the work.

    That is some outputs of every routed expert, and some whole heads of attention's matrices.
    """
    contents, spans = bundle.contents, bundle.contents.entry_spans.values()
    size = max(span.stop for span in spans)
    whole = reserve((size,), np.uint8, huge_pages=False)
    routed = {name for layer in contents.model.moe_layers for name in expert_names(layer)}
    for (name, entry), span in zip(contents.entries(whole).items(), spans, strict=True):
        if name in contents.on_disk.values():  # Its part is never touched, and so takes no memory.
            continue
        weight, _, array = name.rpartition(".")
        source, packing = bundle.entries[name], contents.packings.get(weight)
        if packing and (array == "codes" or (array == "scales" and packing.group_size)):
            (matrices, panels, *_), _ = packing.arrays[array]
            shape = (matrices, panels // 2, -1) if weight in routed else (1, matrices * panels // 2, -1)
            _spread(entry.reshape(shape), source.reshape(shape), shards)
        else:
            entry[...] = source
        bundle.release()
        report(span.stop, size)
    keep_in_place(whole)
    return {WHOLE_ENTRY: whole}


def _spread(copy: Array, source: Array, shards: Sequence[Placement]) -> None:
    """Splits the middle axis, which counts the workgroups' pairs of panels, among the shards."""
    pairs = source.shape[1]
    for index, shard in enumerate(shards):
        own = slice(pairs * index // len(shards), pairs * (index + 1) // len(shards))
        parts = [array[:, own] if len(array) > 1 else array[0, own] for array in (copy, source)]
        copy_on(shard, parts[:1], parts[1:])
