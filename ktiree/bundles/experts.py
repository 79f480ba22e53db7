"""Reads the experts of one layer from a bundle, or from a checkpoint of any family."""

from collections.abc import Callable, Sequence

from ktiree import arguments
from ktiree.activations import Activation, name_in_config, named_activation
from ktiree.bundles.reader import find_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.experts import find_experts, is_of_layer, plan_gated, require_all_read
from ktiree.checkpoints.source import find_checkpoint
from ktiree.errors import CheckpointError
from ktiree.layouts import check_format, formats_of
from ktiree.modeling.config import MOST_EXPERTS
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, warn_of_widening
from ktiree.weights.slicing import chosen_matrices
from ktiree.weights.weight import Weight, pack


def read_experts(
    source: object,
    layer: int,
    format: str | None,
    execution: ExecutionContext,
    choose: Callable[[int], Sequence[int]] | None = None,
    revision: str | None = None,
    *,
    any_activation: bool = False,
) -> tuple[list[Weight], Activation]:
    """Gate, up and down, and their activation, which is not read if the caller has `any_activation` of its own.

    `choose` is told how many experts there are.
    """
    choose = choose or range
    layer = arguments.integer("layer", layer, 0)
    check_format(format)
    if bundle := find_bundle(source, revision):
        if format and formats_of(format)[0] != formats_of(bundle.manifest.requested_weights)[0]:
            bundle.require_weights(format)
        routed = bundle.contents.model.routed_layers
        if layer not in routed:
            others = f"; layers {min(routed)} to {max(routed)} have some" if routed else ""
            raise CheckpointError(f"{bundle.folder}: layer {layer} has no routed experts{others}")
        chosen = choose(routed[layer].experts)
        activation = Activation() if any_activation else routed[layer].expert.activation
        return [chosen_matrices(weight, chosen) for weight in bundle.experts(layer)], activation

    def planned(checkpoint: Checkpoint) -> tuple[list[Plan], Activation]:
        matrices, activation = _found_in(checkpoint, layer, any_activation)
        chosen = choose(len(matrices[0]))
        with checkpoint.blamed():
            stacks = [[stack[index] for index in chosen] for stack in matrices]
            warn_of_widening(plans := plan_gated(stacks, (len(chosen),), formats_of(format)[0]))
        return plans, activation

    checkpoint = find_checkpoint(
        source,
        progress=True,
        revision=revision,
        wanted=lambda name: is_of_layer(name, layer),
        check=planned,
    )
    plans, activation = planned(checkpoint)
    with checkpoint.blamed():
        return [pack(plan, execution) for plan in plans], activation


def _found_in(checkpoint: Checkpoint, layer: int, any_activation: bool) -> tuple[list[list[Matrix]], Activation]:
    with checkpoint.blamed():
        count, name, limit, alpha = checkpoint.expert_settings(layer)
        activation = Activation()
        if not any_activation:
            name = name_in_config("the experts' activation (hidden_act)", name or "silu")
            # Configs that give an alpha still call their activation SiLU.
            activation = named_activation(
                "swiglu_oai" if alpha and name == "silu" else name, limit or None, alpha or None
            )
        count = arguments.integer("the number of experts", count, 1, MOST_EXPERTS) if count else None
        tensors = checkpoint.tensors()
        matrices = find_experts(tensors, layer, count)
        require_all_read(tensors, layer)
    return matrices, activation
