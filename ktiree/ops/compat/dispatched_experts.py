"""Experts with biases, smoothing and a Hadamard transform, for rows that have been dispatched to them."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.dispatching import experts_of_rows
from ktiree.ops.elementwise import checked_block, hadamard_blocks, shifted
from ktiree.ops.expert import checked_expert
from ktiree.ops.gated import reordered
from ktiree.ops.matmul import CHUNK_TOKENS, as_weight
from ktiree.ops.operator import Operator
from ktiree.ops.packed_batch import PackedBatch
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.weights.weight import Weight, column_order, operands


class DispatchedExperts:
    """Experts made of `first` [E, 2I, H] (gate, then up), an activation as in `MoE`, and `second` [E, H, I].

    The activation's output h becomes `(h + shift) * smooth`, where each is a scalar, [I] or [E, I]. A Hadamard
    transform in blocks of `hadamard` channels follows. The biases are [E, 2I] and [E, H]. If `gated` is false, `first`
    has only I outputs. Without shift, smoothing or transform, `expert_ffn` is faster.
    """

    def __init__(
        self,
        first: Any,
        second: Any,
        *,
        first_bias: Any = 0,
        second_bias: Any = 0,
        shift: Any = 0,
        smooth: Any = 1,
        hadamard: int | None = None,
        activation: str | Operator = "silu",
        swiglu_limit: float | None = None,
        swiglu_alpha: float | None = None,
        gated: bool = True,
        runtime: Runtime | None = None,
    ) -> None:
        self._execution = execution_of(runtime)
        self._second = as_weight("second", second, ("E", "H", "I"), self._execution)
        experts, hidden, intermediate = self._second.shape
        outputs = (2 if gated else 1) * intermediate
        self._first = as_weight("first", first, (experts, outputs, hidden), self._execution)
        expert = checked_expert(activation, swiglu_limit, swiglu_alpha, gated=bool(gated))
        self._module = expert.module({self._first.format, self._second.format}, self._execution)
        self._activation = expert.activation_operands(intermediate)
        self._biases = [
            arrays.broadcast_f32("first_bias", first_bias, experts, outputs).copy(),
            arrays.broadcast_f32("second_bias", second_bias, experts, hidden).copy(),
        ]
        self._smoothing = []
        for name, value in [("shift", shift), ("smooth", smooth)]:
            shape = (intermediate,) if np.ndim(value) == 1 else (experts, intermediate)
            values = arrays.broadcast_f32(name, value, *shape)
            self._smoothing.append(np.broadcast_to(values, (experts, intermediate)).copy())
        self._block = None if hadamard is None else checked_block(hadamard, intermediate)

    def __call__(self, rows: Any, offsets: Any = None, *, counts: Any = None) -> Any:
        """Runs rows [S, H] with `offsets` from `dispatch`, or the first `counts[e]` rows of [E, capacity, H]."""
        experts, hidden, _ = self._second.shape
        if (offsets is None) == (counts is None):
            raise ArgumentError("give either offsets or counts")
        if counts is None:
            given = arrays.activations("rows", rows, "S", hidden)
            owners = experts_of_rows(offsets, experts, len(given))
            return arrays.like(aligned(self._run(given, owners), given.dtype), rows)
        given = arrays.activations("rows", rows, experts, "capacity", hidden)
        if (arrays.integers("counts", counts, experts) > given.shape[1]).any():
            raise ArgumentError(f"counts must be at most the capacity of {given.shape[1]}")
        batch, result = PackedBatch(counts), np.zeros_like(given)
        result[batch.owners, batch.positions] = self._run(given[batch.owners, batch.positions], batch.owners)
        return arrays.like(result, rows)

    def _run(self, rows: Array, owners: Array) -> Array:
        execution, result = self._execution, empty(rows.shape, np.float32)
        for start in range(0, len(rows), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            both = self._project(rows[chunk], owners[chunk], self._first, self._biases[0])
            hidden = empty((len(both), self._second.shape[2]), np.float32)
            execution.workers.call(self._module, "activate", Buffer(both), *self._activation, Buffer(hidden))
            hidden = shifted(execution, hidden, self._smoothing[0], self._smoothing[1], owners[chunk])
            if self._block:
                hidden = hadamard_blocks(execution, hidden, self._block)
            result[chunk] = self._project(hidden, owners[chunk], self._second, self._biases[1])
        return result

    def _project(self, rows: Array, owners: Array, weight: Weight, bias: Array) -> Array:
        ids, outputs, order = Buffer(owners[:, None]), weight.shape[1], column_order(weight)
        source = reordered(self._execution, Buffer(aligned(rows, np.float32)), ids, [order] if order else [])
        product = Buffer(empty((len(rows), outputs), np.float32))
        self._execution.workers.call(self._module, "by_expert_f32", source, ids, *operands(weight), outputs, product)
        return shifted(self._execution, product.array, bias, np.ones_like(bias), owners)
