"""The weights of a gated MLP or of a layer's experts, with the operands by which the matmul module takes them."""

from collections.abc import Sequence

import numpy as np

from ktiree.ops.expert import Expert
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer, empty
from ktiree.runtime.device import Argument, Call
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.placement import placed_experts, weights_fit
from ktiree.weights.weight import Weight, column_order, operands, packing_of


class GatedMLP:
    """Routed experts on several shards are copied to their nodes, and no reference to the originals is kept."""

    def __init__(
        self, weights: Sequence[Weight], expert: Expert, execution: ExecutionContext, *, is_routed: bool
    ) -> None:
        """`weights` are gate, up and down. For experts without a gate, pass up twice."""
        self.expert, self.module = expert, expert.module({weight.format for weight in weights}, execution)
        self.execution, self.packings = execution, [packing_of(weight) for weight in weights]
        self.weights, self.weight_shards = weights, 1
        shards, distinct = execution.weight_shards if is_routed else (), dict.fromkeys(weights)
        if shards and weights_fit(sum(weight.nbytes for weight in distinct), shards):
            copies = {weight: placed_experts(weight, shards) for weight in distinct}
            self.weights, self.weight_shards = [copies[weight] for weight in weights], len(shards)
        self.operands: tuple[Argument, ...] = (
            *(each for weight in self.weights for each in operands(weight)),
            *expert.activation_operands(self.packings[0].shape[-2]),
            int(self.packings[0].reordered),
            *expert.bias_operands(),
            self.weight_shards,
        )
        self.orders = [order for order in map(column_order, self.weights[:2]) if order]

    def call(
        self, x: Buffer, ids: Buffer, weights: Buffer, out: Buffer, *, earlier: Buffer | None = None, waits: bool = True
    ) -> Call:
        """Returns the call of the routed experts. It adds any `earlier` result. Unless it `waits`, submit it."""
        name = "add_moe" if earlier else "moe" if waits else "start_moe"
        arguments = x, ids, weights, *self.operands, *filter(None, [earlier]), out
        return Call(self.execution.workers, self.module, f"{name}_{FLOAT_NAMES[out.array.dtype]}", arguments)


def reordered(execution: ExecutionContext, x: Buffer, ids: Buffer | None, orders: Sequence[Buffer]) -> Buffer:
    """Permutes x for act-order weights. Returns a row for each order and route, in the order of the route's expert."""
    if not orders:
        return x
    ids = ids or Buffer(np.zeros((len(x.array), 1), np.int64))
    rows = Buffer(empty((len(orders) * ids.array.size, x.array.shape[1]), x.array.dtype))
    execution.call("matmul", f"reorder_{FLOAT_NAMES[x.array.dtype]}", x, ids, orders[0], orders[-1], len(orders), rows)
    return rows
