"""Reads the experts of one layer from a bundle, or from a checkpoint of any family."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ktiree.bundles.packed_model import PackedModel
from ktiree.bundles.reader import find_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.source import find_checkpoint
from ktiree.errors import CheckpointError
from ktiree.modeling.parameters import expert_names
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.activations import Activation, name_in_config, named_activation
from ktiree.tables.layouts import MAX_EXPERTS, check_format, formats_of
from ktiree.utils import arguments
from ktiree.weights.experts import FoundExperts, find_experts, is_in_layer, plan_gated, require_all_read
from ktiree.weights.pack import Plan, warn_of_widening
from ktiree.weights.slicing import select_matrices
from ktiree.weights.weight import Weight, pack


class LayerExperts(NamedTuple):
    weights: list[Weight]  # Gate, up and down.
    activation: Activation
    biases: Sequence[Array] = ()  # For the same three, each [experts, outputs]; or none.

    @property
    def options(self) -> dict[str, Any]:
        """Returns the activation and the biases as keyword arguments of `MoE`."""
        return self.activation.options | dict(zip(("gate_bias", "up_bias", "down_bias"), self.biases, strict=False))


def bundled_experts(bundle: PackedModel, layer: int, chosen: Sequence[int] | None = None) -> LayerExperts:
    """Returns all of a layer's experts that the bundle has, or the `chosen` ones."""
    spec, weights = bundle.contents.model.moe_layers[layer].expert, bundle.experts(layer)
    names = [f"{name}_bias" for name in expert_names(layer) if spec.bias]
    biases = [bundle.vector(name).reshape(weights[0].shape[0], -1) for name in names]
    if chosen is not None:
        weights, biases = [select_matrices(each, chosen) for each in weights], [each[list(chosen)] for each in biases]
    return LayerExperts(weights, spec.activation, biases)


def read_experts(
    source: object,
    layer: int,
    format: str | None,
    execution: ExecutionContext,
    choose: Callable[[int], Sequence[int]] | None = None,
    revision: str | None = None,
    *,
    any_activation: bool = False,
) -> LayerExperts:
    """Reads a layer's experts. With `any_activation`, the caller has its own, and the checkpoint's is not read.

    `choose` takes the number of experts, and returns those to read.
    """
    choose = choose or range
    layer = arguments.integer("layer", layer, 0)
    check_format(format)
    if bundle := find_bundle(source, revision):
        if format and formats_of(format)[0] != formats_of(bundle.manifest.requested_weights)[0]:
            bundle.manifest.require_options(bundle.folder, format)
        routed = bundle.contents.model.moe_layers
        if layer not in routed:
            others = f"; layers {min(routed)} to {max(routed)} have some" if routed else ""
            raise CheckpointError(f"{bundle.folder}: layer {layer} has no routed experts{others}")
        routed[layer].require_separable()
        experts = bundled_experts(bundle, layer, choose(routed[layer].router.num_experts))
        return experts._replace(activation=Activation()) if any_activation else experts

    def planned(checkpoint: Checkpoint) -> tuple[list[Plan], Activation, list[Array]]:
        found, activation = _found_in(checkpoint, layer, any_activation)
        stacks, biases = found.only(choose(len(found.matrices[0])))
        with checkpoint.blamed():
            warn_of_widening(plans := plan_gated(stacks, (len(stacks[0]),), formats_of(format)[0]))
        return plans, activation, biases if any(bias.any() for bias in biases) else []  # GPTQ's tools save zeros.

    checkpoint = find_checkpoint(
        source,
        progress=True,
        revision=revision,
        wanted=lambda name: is_in_layer(name, layer),
        check=planned,
    )
    plans, activation, biases = planned(checkpoint)
    with checkpoint.blamed():
        return LayerExperts([pack(plan, execution) for plan in plans], activation, biases)


def _found_in(checkpoint: Checkpoint, layer: int, any_activation: bool) -> tuple[FoundExperts, Activation]:
    with checkpoint.blamed():
        count, activation = checkpoint.expert_count(), Activation()
        if not any_activation:
            name, limit, alpha = checkpoint.expert_activation(layer)
            name = name_in_config("the experts' activation (hidden_act)", name)
            limit, alpha = (None if each == 0 else each for each in (limit, alpha))
            # Configs that give an alpha still call their activation SiLU.
            activation = named_activation("swiglu_oai" if alpha and name == "silu" else name, limit, alpha)
        if count is not None:
            count = arguments.integer("the number of experts", count, 0, MAX_EXPERTS) or None
        tensors = checkpoint.tensors()
        found = find_experts(tensors, layer, count, with_biases=True)
        require_all_read(tensors, layer)
    return found, activation
