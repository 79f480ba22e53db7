"""Reads the experts of one layer from a bundle, or from a checkpoint of any family."""

from ktiree import arguments
from ktiree.checkpoints.architecture import MOST_EXPERTS
from ktiree.checkpoints.bundle import find_bundle
from ktiree.checkpoints.experts import find_experts, is_of_layer, plan_gated
from ktiree.checkpoints.source import find_checkpoint
from ktiree.errors import CheckpointError
from ktiree.layouts import FORMATS
from ktiree.runtime.runtime import Kernels
from ktiree.weights.pack import pack, warn_of_widening
from ktiree.weights.weight import Weight

_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")


def read_experts(source: object, layer: int, format: str | None, kernels: Kernels) -> tuple[list[Weight], float | None]:
    """Gate, up and down, and the config's limit on their activation."""
    layer = arguments.integer("layer", layer, 0)
    if format is not None:
        arguments.choice("weights", format, FORMATS)
    if bundle := find_bundle(source):
        bundle.require_weights(format)
        model = bundle.contents.architecture
        if layer in model.dense_layers or layer >= model.layers:
            routed = [index for index in range(model.layers) if index not in model.dense_layers]
            others = f"; layers {routed[0]} to {routed[-1]} have some" if routed else ""
            raise CheckpointError(f"{bundle.folder}: layer {layer} has no routed experts{others}")
        return [bundle.weight(f"layers.{layer}.{role}") for role in ("gate", "up", "down")], None
    checkpoint = find_checkpoint(source, progress=True, wanted=lambda name: is_of_layer(name, layer))
    config = checkpoint.config()
    with checkpoint.blamed():
        arguments.choice("hidden_act", config.get("hidden_act") or "silu", ["silu", "swish"])
        limit = arguments.real("swiglu_limit", config["swiglu_limit"], 0) if config.get("swiglu_limit") else None
        counts = (arguments.integer(key, config[key], 1, MOST_EXPERTS) for key in _COUNT_KEYS if config.get(key))
        matrices = find_experts(checkpoint.tensors(), layer, next(counts, None))
        plans = plan_gated(matrices, (len(matrices[0]),), format)
        warn_of_widening(plans)
        return [pack(plan, kernels) for plan in plans], limit
