"""Copies a model's weights to the nodes whose workers will read them."""

from collections.abc import Callable, Sequence

import numpy as np

from ktiree.bundles.packed_model import PackedModel
from ktiree.modeling.parameters import WHOLE_ENTRY
from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.numa import keep_in_place
from ktiree.runtime.topology import Placement
from ktiree.weights.placement import copy_by_shard, sharded_arrays


def placed_parameters(
    bundle: PackedModel, shards: Sequence[Placement], report: Callable[[float, float], None]
) -> dict[str, Array]:
    """Returns a copy of the weights, for a module that is told by `set_weight_shards` how its experts are arranged."""
    contents = bundle.contents.without_tower()
    spans, size = contents.entry_spans.values(), contents.size
    whole = reserve((size,), np.uint8, huge_pages=False)
    routed = contents.model.expert_weights
    for (name, entry), span in zip(contents.entries(whole).items(), spans, strict=True):
        if name in contents.on_disk.values():  # Its part is never touched, and so takes no memory.
            continue
        weight, _, array = name.rpartition(".")
        source, packing = bundle.entries[name], contents.packings.get(weight)
        if packing and array in sharded_arrays(packing):
            copy_by_shard(entry, source, packing, shards, is_routed=weight in routed)
        else:
            entry[...] = source
        bundle.release()
        report(span.stop, size)
    keep_in_place(whole)
    return {WHOLE_ENTRY: whole}
