"""The mixture-of-experts layer."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ktiree.bundles.experts import read_experts
from ktiree.errors import ArgumentError
from ktiree.ops.batches import with_batches
from ktiree.ops.expert import checked_expert
from ktiree.ops.export import export_experts
from ktiree.ops.gated import GatedMLP, reordered
from ktiree.ops.matmul import Submittable, gated_weights, in_chunks
from ktiree.ops.operator import Operator
from ktiree.ops.prepared_experts import MAX_TOKENS, PreparedExperts, mask_gpu_routes
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer, ReusableBuffer
from ktiree.runtime.handles import handle_of, is_tracing
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments
from ktiree.weights.slicing import select_matrices

MAX_ROUTES = 4096
_MAX_PREPARED = 4 * MAX_TOKENS  # The input shapes and dtypes for which a layer keeps prepared calls.


class MoE(Submittable):
    """A layer of E expert MLPs, with gate and up [E, I, H] and down [E, H, I]. Each token gets a weighted sum.

    Each projection is a `Weight`, a float array (which is packed as bf16), or a list with one of them per expert.

    Args:
        gate: None for experts that apply their activation to up alone.
        activation: "silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "swiglu_oai", "swiglu_step", or an elementwise
            `Operator` of gate and up, which is then fused into the matmuls.
        swiglu_limit: If positive, the gate is clamped from above, and up on both sides.
        swiglu_alpha: The slope of the sigmoid in "swiglu_oai".
        gate_bias: [E, I], like `up_bias`. `down_bias` [E, H] is added before the routing weight is applied.
        expert_map: The logical expert of each physical one, which may repeat. Ids and the mask are physical.
        gpu_experts_mask: A boolean per expert, read at every call. Experts that are set are skipped.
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
        expert_map: Any = None,
        gpu_experts_mask: Any = None,
    ) -> None:
        self._execution = execution_of(runtime)
        expert = checked_expert(activation, swiglu_limit, swiglu_alpha, gated=gate is not None)
        weights = gated_weights(gate, up, down, ("E",), self._execution)
        expert = expert.with_biases((gate_bias, up_bias, down_bias), [weight.shape for weight in weights])
        if expert_map is not None:
            logical = arrays.indices("expert_map", expert_map, weights[0].shape[0])
            chosen = {weight: select_matrices(weight, logical) for weight in dict.fromkeys(weights)}
            weights, expert = [chosen[weight] for weight in weights], expert.only(logical)
        self._experts, _, self._hidden = weights[0].shape
        self._mask = None if gpu_experts_mask is None else arrays.as_array("gpu_experts_mask", gpu_experts_mask)
        if self._mask is not None:
            arrays.with_shape("gpu_experts_mask", self._mask, (self._experts,))
            if self._mask.dtype.kind not in "biu":
                raise ArgumentError(f"gpu_experts_mask must hold booleans, not {self._mask.dtype}")
        self._gated = GatedMLP(weights, expert, self._execution, is_routed=True)
        self._ids, self._weights = ReusableBuffer(np.int64), ReusableBuffer(np.float32)
        self._prepared: dict[tuple[object, ...], PreparedExperts] = {}

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int,
        *,
        weights: str | None = None,
        activation: str | Operator | None = None,
        swiglu_limit: float | None = None,
        swiglu_alpha: float | None = None,
        runtime: Runtime | None = None,
        expert_map: Any = None,
        gpu_experts_mask: Any = None,
        revision: str | None = None,
    ) -> "MoE":
        """Loads one layer's routed experts from a bundle, or from a safetensors or GGUF checkpoint of any family.

        Args:
            path: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
            weights: A format to convert to, as in `ktiree.load`. By default each projection keeps its own.
            activation: By default, the activation and `swiglu_limit` come from the checkpoint's config.
            expert_map: As in `MoE`. Only the experts that it lists are read.
            revision: For a hub id, a branch, a tag or a commit.
        """
        choose = None if expert_map is None else lambda count: arrays.indices("expert_map", expert_map, count)
        execution, is_given = execution_of(runtime), activation is not None
        own = read_experts(path, layer, weights, execution, choose, revision, any_activation=is_given)
        given = {"activation": activation, "swiglu_limit": swiglu_limit, "swiglu_alpha": swiglu_alpha}
        options: dict[str, Any] = own.options | {name: value for name, value in given.items() if value is not None}
        return cls(*own.weights, **options, runtime=runtime, gpu_experts_mask=gpu_experts_mask)

    @with_batches("x", "expert_ids", "expert_weights", "out")
    def __call__(
        self,
        x: Any,
        expert_ids: Any,
        expert_weights: Any,
        *,
        out: Any = None,
        incremental: bool = False,
        batch_size: Any = None,
    ) -> Any:
        """Applies the experts to x [..., T, H], with top-k ids and weights [..., T, k]. An invalid id is skipped.

        Args:
            incremental: Adds the result to the contents of `out`, with a single rounding.
            batch_size: The number of rows to compute, as an integer or a one-element array. Other rows of `out` stay.
        """
        if is_tracing() and out is None and batch_size is None:
            from ktiree.ops import torch_ops

            return torch_ops.moe(*map(torch_ops.detached, (x, expert_ids, expert_weights)), handle_of(self))
        rows = arrays.activations("x", x, "T", self._hidden)
        ids, weights = checked_routes(expert_ids, expert_weights, len(rows))
        if incremental and out is None:
            raise ArgumentError("incremental=True adds to out, which is missing")
        if batch_size is not None:
            given = arrays.as_array("batch_size", batch_size)
            batch_size = arguments.integer("batch_size", given.item() if given.size == 1 else given, 0, len(rows))
        if out is None and batch_size is None:
            return arrays.like(computed(self, rows, ids, weights), x)
        return self._in_chunks(x, rows, ids, weights, out, batch_size, bool(incremental))

    def _in_chunks(
        self, x: Any, rows: Array, ids: Array, weights: Array, out: Any, count: int | None, incremental: bool
    ) -> Any:
        execution, gated = self._execution, self._gated

        def run(chunk: slice, target: Buffer) -> None:
            # An unsigned id that overflows int64 becomes negative, so it is still skipped.
            source, routes = Buffer(rows[chunk]), (self._ids.holding(ids[chunk]), self._weights.holding(weights[chunk]))
            mask_gpu_routes(routes[0].array, self._mask)
            source = reordered(execution, source, routes[0], gated.orders)
            earlier = Buffer(target.array.copy()) if incremental else None
            execution.workers.run(gated.call(source, *routes, target, earlier=earlier))

        with execution.lock:
            return in_chunks(run, x, rows, self._hidden, out, count=count, reads_out=incremental)

    def warm_up(self) -> None:
        """Starts the threads, and reads every expert's weights once."""
        ids = np.arange(self._experts)[:, None]
        self(np.zeros((self._experts, self._hidden), np.float32), ids, np.zeros(ids.shape, np.float32))

    def export(self, experts: int | Sequence[int], ranks: int = 1) -> list[dict[str, Array]]:
        """Returns `w13`, `w2` and their `_scale`s for each tensor-parallel rank, in the checkpoint's format.

        If `experts` is a list, each array gets a leading axis for it. docs/sglang.md has the shapes.
        """
        is_one = not np.ndim(experts)
        ids = arrays.indices("experts", [experts] if is_one else experts, self._experts)
        exported = export_experts(self._gated, ids, arguments.integer("ranks", ranks, 1))
        return [{name: array[0] if is_one else array for name, array in each.items()} for each in exported]


def gated_of(moe: MoE) -> GatedMLP:
    return moe._gated


def computed(moe: MoE, rows: Array, ids: Array, weights: Array, earlier: Array | None = None) -> Array:
    """Runs the layer on checked arrays. The result is added to `earlier`, which may be overwritten."""
    incremental = earlier is not None
    with moe._execution.lock:
        if prepared := _prepared(moe, rows, ids, incremental=incremental, waits=True):
            prepared.start(rows, ids, weights, moe._mask, earlier)
            return prepared.result().copy()
    result: Array = moe._in_chunks(rows, rows, ids, weights, earlier, None, incremental)
    return result


def started(moe: MoE, rows: Array, ids: Array, weights: Array) -> Callable[[], Array] | None:
    """Starts the layer on copies of checked arrays, if they have few rows. Returns a function that gives the result.

    Starting this layer again overwrites that result.
    """
    with moe._execution.lock:
        if prepared := _prepared(moe, rows, ids, incremental=False, waits=False):
            prepared.start(rows, ids, weights, moe._mask, None)
    return prepared.result if prepared else None


def _prepared(moe: MoE, rows: Array, ids: Array, *, incremental: bool, waits: bool) -> PreparedExperts | None:
    if not 0 < len(rows) <= MAX_TOKENS or moe._gated.orders:
        return None
    key = ids.shape, rows.dtype, incremental, waits
    if key not in moe._prepared:
        if len(moe._prepared) == _MAX_PREPARED:
            moe._prepared.clear()
        moe._prepared[key] = PreparedExperts(moe._gated, rows, ids, incremental=incremental, waits=waits)
    return moe._prepared[key]


def checked_routes(expert_ids: Any, expert_weights: Any, tokens: int) -> tuple[Array, Array]:
    ids = arrays.integers("expert_ids", expert_ids, tokens, "k")
    weights = arrays.with_shape("expert_weights", arrays.floats("expert_weights", expert_weights), ids.shape)
    if not 1 <= ids.shape[1] <= MAX_ROUTES:
        raise ArgumentError(f"the number of routes per token must be from 1 to {MAX_ROUTES}, not {ids.shape[1]}")
    return ids, weights
