"""The operators that multiply by packed weights: Linear, MLP and MoE."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.checkpoints.layer import read_experts
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, Staging, empty, is_aligned
from ktiree.runtime.device import Argument
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Kernels, Runtime, kernels_of
from ktiree.weights.quantize import pack_array
from ktiree.weights.weight import Weight, column_order, operands

# Bounds the scratch memory. A multiple of 32, so that each chunk of an aligned array is aligned.
CHUNK_TOKENS = 1024
_MOST_ROUTES = 4096


class Linear:
    """`x @ weight.T`, for a weight [N, K]. A float array is packed as bf16."""

    def __init__(self, weight: Any, *, runtime: Runtime | None = None) -> None:
        kernels = kernels_of(runtime)
        packed = _as_weight("weight", weight, ("N", "K"), kernels)
        outputs, inputs = packed.shape
        self._function = _RowFunction(kernels, "linear", (*operands(packed), outputs), inputs, outputs, [packed])

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """Maps x [T, K] to [T, N]."""
        return self._function(x, self._function.check(x), out)


class MLP:
    """`(silu(x @ gate.T) * (x @ up.T)) @ down.T`, for gate and up [I, H] and down [H, I].

    A float array is packed as bf16. A positive `swiglu_limit` caps the gate, and clamps up on both sides.
    """

    def __init__(
        self, gate: Any, up: Any, down: Any, *, swiglu_limit: float | None = None, runtime: Runtime | None = None
    ) -> None:
        self._function = _gated_function("mlp", (), gate, up, down, swiglu_limit, runtime)

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """Maps x [T, H] to [T, H]."""
        return self._function(x, self._function.check(x), out)


class MoE:
    """E MLPs, of which each token takes a weighted sum: gate and up [E, I, H], down [E, H, I].

    A float array is packed as bf16. A positive `swiglu_limit` caps the gate, and clamps up on both sides.
    """

    def __init__(
        self, gate: Any, up: Any, down: Any, *, swiglu_limit: float | None = None, runtime: Runtime | None = None
    ) -> None:
        self._function = _gated_function("moe", ("E",), gate, up, down, swiglu_limit, runtime)
        self._ids, self._weights = Staging(np.int64), Staging(np.float32)
        self._lock = Lock()

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int,
        *,
        weights: str | None = None,
        swiglu_limit: float | None = None,
        runtime: Runtime | None = None,
    ) -> "MoE":
        """The routed experts of one layer of a safetensors or GGUF checkpoint, of any family.

        Args:
            path: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
            weights: A format to convert to, as in `ktiree.load`. By default each projection keeps its own.
            swiglu_limit: By default that of the checkpoint's config, if any.
        """
        (gate, up, down), limit = read_experts(path, layer, weights, kernels_of(runtime))
        return cls(gate, up, down, swiglu_limit=limit if swiglu_limit is None else swiglu_limit, runtime=runtime)

    def __call__(self, x: Any, expert_ids: Any, expert_weights: Any, *, out: Any = None) -> Any:
        """Maps x [T, H] to [T, H], by routes [T, k]. An id that names no expert adds nothing."""
        rows = self._function.check(x)
        ids = arrays.integers("expert_ids", expert_ids, len(rows), "k")
        weights = arrays.with_shape("expert_weights", arrays.floats("expert_weights", expert_weights), ids.shape)
        arguments.integer("the number of routes per token", ids.shape[1], 1, _MOST_ROUTES)

        def routes(chunk: slice) -> tuple[Buffer, Buffer]:
            # An unsigned id too large for int64 turns negative, and is skipped all the same.
            return self._ids.holding(ids[chunk]), self._weights.holding(weights[chunk])

        with self._lock:
            return self._function(x, rows, out, routes)


class _RowFunction:
    """A function of the matmul module, bound to its weights, that maps rows to rows in chunks."""

    def __init__(
        self, kernels: Kernels, name: str, bound: tuple[Argument, ...], inputs: int, outputs: int, readers: list[Weight]
    ) -> None:
        """`readers` are the weights that the input meets."""
        self._orders = [order for order in map(column_order, readers) if order]
        self._kernels, self._name, self._bound = kernels, name, bound
        self._inputs, self._outputs = inputs, outputs

    def check(self, x: Any) -> Array:
        return arrays.activations("x", x, "T", self._inputs)

    def __call__(
        self, x: Any, rows: Array, out: Any, routes: Callable[[slice], tuple[Buffer, ...]] = lambda chunk: ()
    ) -> Any:
        shape = len(rows), self._outputs
        wanted = None if out is None else arrays.writable("out", out, shape, rows.dtype)
        if wanted is not None and is_aligned(wanted) and not np.may_share_memory(wanted, rows):
            result = wanted
        else:
            result = empty(shape, rows.dtype)
        function = f"{self._name}_{FLOAT_NAMES[rows.dtype]}"
        for start in range(0, len(rows), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            source, tables, target = Buffer(rows[chunk]), routes(chunk), Buffer(result[chunk])
            if self._orders:
                source = self._reordered(
                    source, tables[0] if tables else Buffer(np.zeros((len(target.array), 1), np.int64))
                )
            self._kernels.call("matmul", function, source, *tables, *self._bound, target)
        if wanted is None:
            return arrays.like(result, x)
        if result is not wanted:
            wanted[...] = result
        return out

    def _reordered(self, rows: Buffer, ids: Buffer) -> Buffer:
        """A row for each weight and slot, with the inputs in the order of that slot's matrix."""
        copies, function = len(self._orders), f"reorder_{FLOAT_NAMES[rows.array.dtype]}"
        slots = Buffer(empty((copies * ids.array.size, self._inputs), rows.array.dtype))
        self._kernels.call("matmul", function, rows, ids, self._orders[0], self._orders[-1], copies, slots)
        return slots


def _gated_function(
    name: str, stack: tuple[str, ...], gate: Any, up: Any, down: Any, limit: float | None, runtime: Runtime | None
) -> _RowFunction:
    kernels = kernels_of(runtime)
    cap = (0 if limit is None else arguments.real("swiglu_limit", limit, 0)) or math.inf
    gate = _as_weight("gate", gate, (*stack, "I", "H"), kernels)
    *experts, intermediate, hidden = gate.shape
    up = _as_weight("up", up, gate.shape, kernels)
    down = _as_weight("down", down, (*experts, hidden, intermediate), kernels)
    bound = *operands(gate), *operands(up), *operands(down), cap, int(column_order(gate) is not None)
    return _RowFunction(kernels, name, bound, hidden, hidden, [gate, up])


def _as_weight(name: str, value: Any, shape: tuple[int | str, ...], kernels: Kernels) -> Weight:
    if isinstance(value, Weight):
        return arrays.with_shape(name, value, shape)
    return pack_array(name, arrays.with_shape(name, arrays.floats(name, value), shape), "bf16", None, kernels)
