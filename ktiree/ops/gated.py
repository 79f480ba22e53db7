"""The weights of a gated MLP or of a layer's experts, split along the intermediate dimension across NUMA shards."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.ops.expert import Expert
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer, empty
from ktiree.runtime.chain import Chain
from ktiree.runtime.device import Argument, Call, Device
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.numa import copy_on, reserve_on
from ktiree.weights.slicing import intermediate_ranges, slice_inputs, slice_outputs
from ktiree.weights.weight import Weight, arrays_of, column_order, operands, packing_of


@dataclass(frozen=True)
class Slice:
    device: Device
    intermediate: range
    weights: Sequence[Weight]  # Gate, up and down.
    operands: tuple[Argument, ...]


class PartialSums:
    """A buffer for each slice's f32 result."""

    def __init__(self, count: int, tokens: int, hidden: int) -> None:
        self.sizes = count, tokens, hidden
        self.all = Buffer(empty((count, tokens + -tokens % 16, hidden), np.float32))  # Padding aligns each one.
        self.each = [Buffer(part[:tokens]) for part in self.all.array]


_last_parts: "weakref.WeakKeyDictionary[ExecutionContext, PartialSums]" = weakref.WeakKeyDictionary()


def shared_partial_sums(execution: ExecutionContext, *sizes: int) -> PartialSums:
    """Returns buffers that a runtime's layers share under its lock, which saves page faults in every call."""
    if (parts := _last_parts.get(execution)) is None or parts.sizes != sizes:
        parts = _last_parts[execution] = PartialSums(*sizes)
    return parts


class GatedMLP:
    """With several shards, this holds copies of the slices, and no reference to the original weights."""

    def __init__(
        self, weights: Sequence[Weight], expert: Expert, execution: ExecutionContext, *, sharded: bool
    ) -> None:
        """`weights` are gate, up and down. For experts without a gate, pass up twice."""
        gate, up, down = weights
        self.expert, self.module = expert, expert.module({weight.format for weight in weights}, execution)
        self.execution, self.packings = execution, [packing_of(weight) for weight in weights]
        self.slices: list[Slice] = []
        devices = execution.shards if sharded else [execution.workers]
        threads = [len(each.masks) for each in execution.placements] if sharded else [1]
        for device, cut in zip(devices, intermediate_ranges(packing_of(down), threads), strict=True):
            own = weights
            if not cut:
                continue
            if len(devices) > 1 or (sharded and execution.copies_weights):
                own_up = _copied(device, slice_outputs(up, cut))
                own_gate = own_up if gate is up else _copied(device, slice_outputs(gate, cut))
                own = [own_gate, own_up, _copied(device, slice_inputs(down, cut))]
            bound = (
                *(each for weight in own for each in operands(weight)),
                *expert.activation_operands(len(cut)),
                int(packing_of(gate).reordered),
                *expert.bias_operands(cut),
            )
            self.slices.append(Slice(device, cut, own, bound))
        self.orders = [order for order in map(column_order, self.slices[0].weights[:2]) if order]

    @property
    def part_count(self) -> int:
        return len(self.slices)

    def start(self, chain: Chain, x: Buffer, ids: Buffer, weights: Buffer, parts: PartialSums) -> None:
        """Queues the experts on all their shards concurrently."""
        if self.orders:
            chain.wait()
            x = reordered(self.execution, x, ids, self.orders)
        chain.then(self.part_calls(x, ids, weights, parts))

    def part_calls(self, x: Buffer, ids: Buffer, weights: Buffer, parts: PartialSums) -> list[Call]:
        name = f"part_{FLOAT_NAMES[x.array.dtype]}"
        return [
            Call(own.device, self.module, name, (x, ids, weights, *own.operands, part))
            for own, part in zip(self.slices, parts.each, strict=True)
        ]

    def whole_call(self, x: Buffer, ids: Buffer, weights: Buffer, out: Buffer) -> Call:
        """Returns the single call that replaces `part_calls` and `merge_call` when there is one shard."""
        name = f"moe_{FLOAT_NAMES[out.array.dtype]}"
        return Call(self.execution.workers, self.module, name, (x, ids, weights, *self.slices[0].operands, out))

    def merge_call(self, parts: PartialSums, out: Buffer, device: Device, *, incremental: bool) -> Call:
        name = f"merge_{FLOAT_NAMES[out.array.dtype]}"
        return Call(device, self.module, name, (parts.all, out, int(incremental), out))


def reordered(execution: ExecutionContext, x: Buffer, ids: Buffer | None, orders: Sequence[Buffer]) -> Buffer:
    """Permutes x for act-order weights. Returns a row for each order and route, in the order of the route's expert."""
    if not orders:
        return x
    ids = ids or Buffer(np.zeros((len(x.array), 1), np.int64))
    rows = Buffer(empty((len(orders) * ids.array.size, x.array.shape[1]), x.array.dtype))
    execution.call("matmul", f"reorder_{FLOAT_NAMES[x.array.dtype]}", x, ids, orders[0], orders[-1], len(orders), rows)
    return rows


def _copied(device: Device, view: Weight) -> Weight:
    assert device.placement
    arrays = arrays_of(view)
    copies = {name: reserve_on(device.placement.nodes, each.shape, each.dtype) for name, each in arrays.items()}
    copy_on(device.placement, list(copies.values()), list(arrays.values()))
    return Weight(packing_of(view), **copies)
