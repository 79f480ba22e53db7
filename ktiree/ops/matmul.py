"""`Linear`, `MLP`, and the code that all operators on packed weights share."""

import abc
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.batches import with_batches
from ktiree.ops.elementwise import shifted
from ktiree.ops.expert import checked_expert
from ktiree.ops.gated import GatedMLP, reordered
from ktiree.ops.operator import Operator
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, empty, is_aligned
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.handles import HasHandle, handle_of, is_tracing
from ktiree.runtime.modules import Module
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.weights.quantize import pack_array
from ktiree.weights.slicing import stacked
from ktiree.weights.weight import Weight, column_order, operands

# Bounds the scratch memory. A multiple of 32, so that each chunk of an aligned array is aligned.
CHUNK_TOKENS = 1024


class Submittable(abc.ABC, HasHandle):
    """An operator whose calls can also be queued on its runtime."""

    _execution: ExecutionContext

    @abc.abstractmethod
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    def submit(self, *arguments: Any, **options: Any) -> Future[Any]:
        """Queues a call after the runtime's earlier ones. Its arguments are read when it runs, not now."""
        return self._execution.queue.submit(functools.partial(self, *arguments, **options))


class _Dense(Submittable):
    _name: str
    _sizes: tuple[int, int]  # Outputs and inputs.
    _module: Module
    _operands: tuple[Argument, ...]
    _orders: list[Buffer]
    _bias: Array | None = None

    @with_batches("x", "out")
    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """Applies the layer to each row of x [..., T, inputs]."""
        if is_tracing() and out is None:
            from ktiree.ops import torch_ops

            return torch_ops.DENSE[self._name](torch_ops.detached(x), self._sizes[0], handle_of(self))
        rows = arrays.activations("x", x, "T", self._sizes[1])

        def run(chunk: slice, target: Buffer) -> None:
            source = reordered(self._execution, Buffer(rows[chunk]), None, self._orders)
            function = f"{self._name}_{FLOAT_NAMES[rows.dtype]}"
            self._execution.workers.call(self._module, function, source, *self._operands, target)
            if self._bias is not None:
                target.array[...] = shifted(self._execution, target.array, self._bias, np.ones_like(self._bias))

        return in_chunks(run, x, rows, self._sizes[0], out)


class Linear(_Dense):
    """Computes `x @ weight.T + bias`, for a weight [N, K] and a bias [N]. A float array is packed as bf16."""

    def __init__(self, weight: Any, *, bias: Any = None, runtime: Runtime | None = None) -> None:
        self._execution, self._name = execution_of(runtime), "linear"
        packed = as_weight("weight", weight, ("N", "K"), self._execution)
        self._module = self._execution.module("matmul")
        self._sizes, self._operands = (packed.shape[0], packed.shape[1]), (*operands(packed), packed.shape[0])
        self._orders = [order] if (order := column_order(packed)) else []
        self._bias = None if bias is None else arrays.broadcast_f32("bias", bias, packed.shape[0]).copy()


class MLP(_Dense):
    """Computes `activation(x @ gate.T, x @ up.T) @ down.T`, for gate and up [I, H] and down [H, I].

    An MLP is a single expert of an `MoE`, and takes the same options.
    """

    def __init__(
        self,
        gate: Any,
        up: Any,
        down: Any,
        *,
        activation: str | Operator = "silu",
        swiglu_limit: float | None = None,
        swiglu_alpha: float | None = None,
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        runtime: Runtime | None = None,
    ) -> None:
        self._execution, self._name = execution_of(runtime), "mlp"
        expert = checked_expert(activation, swiglu_limit, swiglu_alpha, gated=gate is not None)
        weights = gated_weights(gate, up, down, (), self._execution)
        expert = expert.with_biases((gate_bias, up_bias, down_bias), [weight.shape for weight in weights])
        gated = GatedMLP(weights, expert, self._execution, is_routed=False)
        hidden, self._module = weights[0].shape[1], gated.module
        self._sizes, self._operands, self._orders = (hidden, hidden), gated.operands, gated.orders
        self._bias = None if down_bias is None else expert.biases[2][0]


def in_chunks(
    run: Callable[[slice, Buffer], None],
    x: Any,
    rows: Array,
    outputs: int,
    out: Any,
    *,
    count: int | None = None,
    reads_out: bool = False,
) -> Any:
    """Calls `run` on each chunk of the first `count` rows, and returns the result. `rows` is `x` as an array."""
    shape, count = (len(rows), outputs), len(rows) if count is None else count
    wanted = None if out is None else arrays.writable("out", out, shape, rows.dtype)
    if wanted is not None and is_aligned(wanted) and not np.may_share_memory(wanted, rows):
        result = wanted
    else:
        result = empty(shape, rows.dtype)
        if reads_out and wanted is not None:
            result[...] = wanted
        result[count:] = 0
    for start in range(0, count, CHUNK_TOKENS):
        chunk = slice(start, min(start + CHUNK_TOKENS, count))
        run(chunk, Buffer(result[chunk]))
    if wanted is None:
        return arrays.like(result, x)
    if result is not wanted:
        wanted[:count] = result[:count]
    return out


def gated_weights(gate: Any, up: Any, down: Any, stack: tuple[str, ...], execution: ExecutionContext) -> list[Weight]:
    """Returns gate, up and down as checked `Weight`s. Without a gate, up is returned twice."""
    first = as_weight("up" if gate is None else "gate", up if gate is None else gate, (*stack, "I", "H"), execution)
    *experts, intermediate, hidden = first.shape
    return [
        first,
        first if gate is None else as_weight("up", up, first.shape, execution),
        as_weight("down", down, (*experts, hidden, intermediate), execution),
    ]


def as_weight(name: str, value: Any, shape: tuple[int | str, ...], execution: ExecutionContext) -> Weight:
    if len(shape) == 3 and isinstance(value, list | tuple):
        if not value:
            raise ArgumentError(f"{name} lists no experts")
        value = stacked(name, [as_weight(f"each of {name}", each, shape[1:], execution) for each in value])
    if isinstance(value, Weight):
        return arrays.with_shape(name, value, shape)
    return pack_array(name, arrays.with_shape(name, arrays.floats(name, value), shape), "bf16", None, execution)
