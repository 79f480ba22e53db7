"""Linear and MLP, and what every operator on packed weights has in common."""

import abc
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError
from ktiree.ops.elementwise import shifted
from ktiree.ops.gated import GatedMLP, reordered
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, empty, is_aligned
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.weights.quantize import pack_array
from ktiree.weights.slicing import stacked
from ktiree.weights.weight import Weight, column_order, operands

# Bounds the scratch memory. A multiple of 32, so that each chunk of an aligned array is aligned.
CHUNK_TOKENS = 1024


class Submittable(abc.ABC):
    """An operator whose calls can also be queued on its runtime."""

    _execution: ExecutionContext

    @abc.abstractmethod
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    def submit(self, *arguments: Any, **options: Any) -> Future[Any]:
        """Queues a call behind the runtime's earlier ones. Its arguments are read when it runs, not now."""
        return self._execution.queue.submit(functools.partial(self, *arguments, **options))


class _Dense(Submittable):
    _name: str
    _sizes: tuple[int, int]  # Outputs and inputs.
    _operands: tuple[Argument, ...]
    _orders: list[Buffer]
    _bias: Array | None = None

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """Maps each row of x [T, inputs]."""
        rows = arrays.activations("x", x, "T", self._sizes[1])

        def run(chunk: slice, target: Buffer) -> None:
            source = reordered(self._execution, Buffer(rows[chunk]), None, self._orders)
            self._execution.call("matmul", f"{self._name}_{FLOAT_NAMES[rows.dtype]}", source, *self._operands, target)
            if self._bias is not None:
                target.array[...] = shifted(self._execution, target.array, self._bias, np.ones_like(self._bias))

        return in_chunks(run, x, rows, self._sizes[0], out)


class Linear(_Dense):
    """`x @ weight.T + bias`, for a weight [N, K] and a bias [N]. A float array is packed as bf16."""

    def __init__(self, weight: Any, *, bias: Any = None, runtime: Runtime | None = None) -> None:
        self._execution, self._name = execution_of(runtime), "linear"
        packed = as_weight("weight", weight, ("N", "K"), self._execution)
        self._sizes, self._operands = (packed.shape[0], packed.shape[1]), (*operands(packed), packed.shape[0])
        self._orders = [order] if (order := column_order(packed)) else []
        self._bias = None if bias is None else arrays.per_item("bias", bias, packed.shape[0]).copy()


class MLP(_Dense):
    """`(silu(x @ gate.T) * (x @ up.T)) @ down.T`, for gate and up [I, H] and down [H, I].

    A float array is packed as bf16. A positive `swiglu_limit` caps the gate, and clamps up on both sides.
    """

    def __init__(
        self, gate: Any, up: Any, down: Any, *, swiglu_limit: float | None = None, runtime: Runtime | None = None
    ) -> None:
        self._execution, self._name = execution_of(runtime), "mlp"
        weights = gated_weights(gate, up, down, (), self._execution)
        gated = GatedMLP(weights, checked_limit(swiglu_limit), self._execution, sharded=False)
        hidden = weights[0].shape[1]
        self._sizes, self._operands, self._orders = (hidden, hidden), gated.slices[0].operands, gated.orders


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
    """Has `run` fill the first `count` rows of the result, chunk by chunk. `rows` is the checked `x`."""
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


def checked_limit(limit: float | None) -> float | None:
    return None if limit is None else arguments.real("swiglu_limit", limit, 0)


def gated_weights(gate: Any, up: Any, down: Any, stack: tuple[str, ...], execution: ExecutionContext) -> list[Weight]:
    gate = as_weight("gate", gate, (*stack, "I", "H"), execution)
    *experts, intermediate, hidden = gate.shape
    return [
        gate,
        as_weight("up", up, gate.shape, execution),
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
