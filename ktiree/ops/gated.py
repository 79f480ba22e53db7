"""The weights of a gated MLP or of a layer's experts, cut along the intermediate dimension for each shard."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.runtime.buffers import FLOAT_NAMES, Buffer, empty
from ktiree.runtime.chain import Call, Chain
from ktiree.runtime.device import Argument, Device
from ktiree.runtime.numa import copy_to
from ktiree.runtime.runtime import Kernels
from ktiree.weights.slicing import intermediate_ranges, some_inputs, some_outputs
from ktiree.weights.weight import Weight, arrays_of, column_order, operands


@dataclass(frozen=True)
class Slice:
    device: Device
    intermediate: range
    weights: Sequence[Weight]  # Gate, up and down.
    operands: tuple[Argument, ...]


class Parts:
    """Room for each slice's float32 result."""

    def __init__(self, count: int, tokens: int, hidden: int) -> None:
        self.sizes = count, tokens, hidden
        self.all = Buffer(empty((count, tokens + -tokens % 16, hidden), np.float32))  # So that each is aligned.
        self.each = [Buffer(part[:tokens]) for part in self.all.array]


_last_parts: "weakref.WeakKeyDictionary[Kernels, Parts]" = weakref.WeakKeyDictionary()


def shared_parts(kernels: Kernels, *sizes: int) -> Parts:
    """For use under the runtime's lock. Its layers share them, which spares each call the page faults."""
    if (parts := _last_parts.get(kernels)) is None or parts.sizes != sizes:
        parts = _last_parts[kernels] = Parts(*sizes)
    return parts


class Gated:
    """With several shards it holds copies of the slices, and nothing of the weights that it was given."""

    def __init__(self, weights: Sequence[Weight], limit: float | None, kernels: Kernels, *, sharded: bool) -> None:
        gate, up, down = weights
        self.kernels, self.packings = kernels, [weight._packing for weight in weights]
        self.slices: list[Slice] = []
        devices = kernels.shards if sharded else [kernels.workers]
        threads = [len(each.masks) for each in kernels.placements] if sharded else [1]
        for device, cut in zip(devices, intermediate_ranges(down._packing, threads), strict=True):
            own = weights
            if not cut:
                continue
            if len(devices) > 1:
                own = [
                    _copied(device, view)
                    for view in (some_outputs(gate, cut), some_outputs(up, cut), some_inputs(down, cut))
                ]
            bound = (
                *(each for weight in own for each in operands(weight)),
                limit or math.inf,
                int(gate._packing.reordered),
            )
            self.slices.append(Slice(device, cut, own, bound))
        self.orders = [order for order in map(column_order, self.slices[0].weights[:2]) if order]

    @property
    def part_count(self) -> int:
        return len(self.slices)

    def start(self, chain: Chain, x: Buffer, ids: Buffer, weights: Buffer, parts: Parts) -> None:
        """Queues the experts on all their shards at once."""
        if self.orders:
            chain.wait()
            x = reordered(self.kernels, x, ids, self.orders)
        module, name = self.kernels.module("matmul"), f"part_{FLOAT_NAMES[x.array.dtype]}"
        chain.then(
            Call(own.device, module, name, (x, ids, weights, *own.operands, part))
            for own, part in zip(self.slices, parts.each, strict=True)
        )


def reordered(kernels: Kernels, x: Buffer, ids: Buffer | None, orders: Sequence[Buffer]) -> Buffer:
    """For act-order weights: a row for each of them and each slot, with the inputs in that slot's order."""
    if not orders:
        return x
    ids = ids or Buffer(np.zeros((len(x.array), 1), np.int64))
    slots = Buffer(empty((len(orders) * ids.array.size, x.array.shape[1]), x.array.dtype))
    kernels.call("matmul", f"reorder_{FLOAT_NAMES[x.array.dtype]}", x, ids, orders[0], orders[-1], len(orders), slots)
    return slots


def _copied(device: Device, view: Weight) -> Weight:
    assert device.placement
    arrays = arrays_of(view)
    return Weight(view._packing, **dict(zip(arrays, copy_to(device.placement, list(arrays.values())), strict=True)))
