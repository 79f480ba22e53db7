"""The expert layer."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ktiree.bundles.experts import read_experts
from ktiree.errors import ArgumentError
from ktiree.ops.batches import with_batches
from ktiree.ops.expert import checked_expert
from ktiree.ops.export import export_experts
from ktiree.ops.gated import GatedMLP, reordered, shared_partial_sums
from ktiree.ops.matmul import Submittable, gated_weights, in_chunks
from ktiree.ops.operator import Operator
from ktiree.ops.staged_experts import MAX_TOKENS, StagedExperts, skip_masked
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer, Staging
from ktiree.runtime.chain import Chain
from ktiree.runtime.handles import handle_of, is_traced
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments
from ktiree.weights.slicing import chosen_matrices

MAX_ROUTES = 4096
_MAX_STAGED = 4 * MAX_TOKENS  # Kinds of input for which a layer keeps its calls.


class MoE(Submittable):
    """E MLPs, of which each token takes a weighted sum: gate and up [E, I, H], down [E, H, I].

    Each is a `Weight`, a float array, which is packed as bf16, or a list with one of those for each expert.

    Args:
        gate: None for experts that apply their activation to up alone.
        activation: "silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai", "swiglu_step", or an elementwise `Operator` of
            gate and up, which is then fused into the matmuls.
        swiglu_limit: If positive, it caps the gate, and clamps up on both sides.
        swiglu_alpha: The slope of the sigmoid in "swiglu_oai".
        gate_bias: [E, I], as is `up_bias`. `down_bias` [E, H] is added before the route's weight.
        expert_map: The expert that each slot holds, with repeats if wanted. Ids and the mask then name slots.
        gpu_experts_mask: A boolean for each expert, which is read at every call. Those that are set add nothing.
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
            slots = arrays.indices("expert_map", expert_map, weights[0].shape[0])
            chosen = {weight: chosen_matrices(weight, slots) for weight in dict.fromkeys(weights)}
            weights, expert = [chosen[weight] for weight in weights], expert.only(slots)
        self._experts, _, self._hidden = weights[0].shape
        self._mask = None if gpu_experts_mask is None else arrays.as_array("gpu_experts_mask", gpu_experts_mask)
        if (
            self._mask is not None
            and arrays.with_shape("gpu_experts_mask", self._mask, (self._experts,)).dtype.kind not in "biu"
        ):
            raise ArgumentError(f"gpu_experts_mask must hold booleans, not {self._mask.dtype}")
        self._gated = GatedMLP(weights, expert, self._execution, sharded=True)
        self._ids, self._weights = Staging(np.int64), Staging(np.float32)
        self._staged: dict[tuple[object, ...], StagedExperts] = {}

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
        """The routed experts of one layer of a bundle, or of a safetensors or GGUF checkpoint of any family.

        Args:
            path: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
            weights: A format to convert to, as in `ktiree.load`. By default each projection keeps its own.
            activation: By default that of the checkpoint's config, as is `swiglu_limit` then.
            expert_map: Only the experts that it names are read.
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
        """Maps x [..., T, H] to the same shape, by routes [..., T, k]. An id that names no expert adds nothing.

        Args:
            incremental: Adds the result to what `out` holds, and rounds once.
            batch_size: An integer, or an array of one. Only so many rows are computed, and the rest of `out` stays.
        """
        if is_traced() and out is None and batch_size is None:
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
            # An unsigned id too large for int64 turns negative, and is skipped all the same.
            source, routes = Buffer(rows[chunk]), (self._ids.holding(ids[chunk]), self._weights.holding(weights[chunk]))
            skip_masked(routes[0].array, self._mask)
            if len(execution.shards) == 1 and not incremental:
                source = reordered(execution, source, routes[0], gated.orders)
                return execution.workers.run(gated.whole_call(source, *routes, target))
            parts = shared_partial_sums(execution, gated.part_count, *target.array.shape)
            # Waking all the other workers would take longer than adding a few rows.
            merger = execution.workers if target.array.size > 2**18 else execution.shards[0]

            def queue_calls(chain: Chain) -> None:
                gated.start(chain, source, *routes, parts)
                chain.then([gated.merge_call(parts, target, merger, incremental=incremental)])

            return execution.run_chain(queue_calls)

        with execution.lock:
            return in_chunks(run, x, rows, self._hidden, out, count=count, reads_out=incremental)

    def warm_up(self) -> None:
        """Starts the threads, and has every expert's weights read once."""
        ids = np.arange(self._experts)[:, None]
        self(np.zeros((self._experts, self._hidden), np.float32), ids, np.zeros(ids.shape, np.float32))

    def export(self, experts: int | Sequence[int], ranks: int = 1) -> list[dict[str, Array]]:
        """For each tensor-parallel GPU rank, its `w13`, `w2` and their `_scale`s, as a checkpoint holds them.

        A list of experts gives each array a first axis. docs/sglang.md has the shapes.
        """
        is_one = not np.ndim(experts)
        slots = arrays.indices("experts", [experts] if is_one else experts, self._experts)
        exported = export_experts(self._gated, slots, arguments.integer("ranks", ranks, 1))
        return [{name: array[0] if is_one else array for name, array in each.items()} for each in exported]


def gated_of(moe: MoE) -> GatedMLP:
    """The internal side of an expert layer."""
    return moe._gated


def computed(moe: MoE, rows: Array, ids: Array, weights: Array, earlier: Array | None = None) -> Array:
    """The result for arrays that have been checked. It is added to `earlier`, which may be overwritten."""
    incremental = earlier is not None
    if not 0 < len(rows) <= MAX_TOKENS or moe._gated.orders:
        result: Array = moe._in_chunks(rows, rows, ids, weights, earlier, None, incremental)
        return result
    key = ids.shape, rows.dtype, incremental
    with moe._execution.lock:
        if (staged := moe._staged.get(key)) is None:
            if len(moe._staged) == _MAX_STAGED:
                moe._staged.clear()
            staged = moe._staged[key] = StagedExperts(moe._gated, rows, ids, incremental=incremental)
        return staged(rows, ids, weights, moe._mask, earlier).copy()


def has_work(moe: MoE, ids: Array) -> bool:
    """Whether any route names an expert that is not masked."""
    own = ids.astype(np.int64)
    skip_masked(own, moe._mask)
    return bool((own.view(np.uint64) < moe._experts).any())


def checked_routes(expert_ids: Any, expert_weights: Any, tokens: int) -> tuple[Array, Array]:
    ids = arrays.integers("expert_ids", expert_ids, tokens, "k")
    weights = arrays.with_shape("expert_weights", arrays.floats("expert_weights", expert_weights), ids.shape)
    if not 1 <= ids.shape[1] <= MAX_ROUTES:
        raise ArgumentError(f"the number of routes per token must be from 1 to {MAX_ROUTES}, not {ids.shape[1]}")
    return ids, weights
