"""Reads the experts of one layer from a bundle, or from a checkpoint of any family."""

from collections.abc import Callable, Sequence

from ktiree import arguments
from ktiree.bundles.reader import find_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.experts import find_experts, is_of_layer, plan_gated, require_all_read
from ktiree.checkpoints.source import find_checkpoint
from ktiree.errors import CheckpointError
from ktiree.layouts import check_format
from ktiree.modeling.config import MOST_EXPERTS
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import warn_of_widening
from ktiree.weights.slicing import chosen_matrices
from ktiree.weights.weight import Weight, pack


def read_experts(
    source: object,
    layer: int,
    format: str | None,
    execution: ExecutionContext,
    choose: Callable[[int], Sequence[int]] | None = None,
    revision: str | None = None,
) -> tuple[list[Weight], float | None]:
    """Gate, up and down, and the config's limit on their activation. `choose` is told how many experts there are."""
    choose = choose or range
    layer = arguments.integer("layer", layer, 0)
    check_format(format)
    if bundle := find_bundle(source, revision):
        bundle.require_weights(format)
        routed = bundle.contents.model.routed_layers
        if layer not in routed:
            others = f"; layers {min(routed)} to {max(routed)} have some" if routed else ""
            raise CheckpointError(f"{bundle.folder}: layer {layer} has no routed experts{others}")
        chosen = choose(routed[layer].experts)
        return [chosen_matrices(weight, chosen) for weight in bundle.experts(layer)], None
    checkpoint = find_checkpoint(
        source,
        progress=True,
        revision=revision,
        wanted=lambda name: is_of_layer(name, layer),
        check=lambda headers: _found_in(headers, layer),
    )
    matrices, limit = _found_in(checkpoint, layer)
    chosen = choose(len(matrices[0]))
    with checkpoint.blamed():
        plans = plan_gated([[stack[index] for index in chosen] for stack in matrices], (len(chosen),), format)
        warn_of_widening(plans)
        return [pack(plan, execution) for plan in plans], limit


def _found_in(checkpoint: Checkpoint, layer: int) -> tuple[list[list[Matrix]], float | None]:
    with checkpoint.blamed():
        count, activation, limit = checkpoint.expert_settings(layer)
        arguments.choice("the experts' activation (hidden_act)", activation or "silu", ["silu", "swish"])
        limit = arguments.real("swiglu_limit", limit, 0) if limit else None
        count = arguments.integer("the number of experts", count, 1, MOST_EXPERTS) if count else None
        tensors = checkpoint.tensors()
        matrices = find_experts(tensors, layer, count)
        require_all_read(tensors, layer)
    return matrices, limit
