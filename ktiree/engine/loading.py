"""From a name to a model that is ready to run."""

import os

from ktiree import arguments
from ktiree.checkpoints.architecture import Architecture
from ktiree.checkpoints.bundle import find_bundle
from ktiree.checkpoints.source import find_checkpoint
from ktiree.engine.cache import cached_bundle
from ktiree.engine.decoder import Decoder
from ktiree.engine.forward_module import bundled_module, cached_module
from ktiree.engine.model import Model
from ktiree.engine.text import Text
from ktiree.layouts import FORMATS
from ktiree.runtime.modules import Module
from ktiree.runtime.runtime import Runtime, kernels_of


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    context: int | None = None,
    runtime: Runtime | None = None,
    progress: bool = True,
) -> Model:
    """Loads a bundle, or a safetensors or GGUF checkpoint, whose first load bundles it into the on-disk cache.

    Args:
        source: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
        weights: "int4", "int8", "bf16", "f16" or "f32". By default the checkpoint's own formats. What is
            quantized already is only quantized again if that saves bits.
        context: The most tokens in the KV cache, by default the model's limit. Only those in use take memory.
        progress: Whether downloading, packing and compiling show a bar on standard error.
    """
    kernels = kernels_of(runtime)
    if weights is not None:
        arguments.choice("weights", weights, FORMATS)
    if bundle := find_bundle(source):
        bundle.require_weights(weights)
        context = _checked_context(context, bundle.contents.architecture)
        module, target = bundled_module(bundle, kernels, progress)
        bundle.check_weights(progress=progress)
        text = Text(bundle.vocabulary())
    else:
        checkpoint = find_checkpoint(source, progress=progress)
        context = _checked_context(context, checkpoint.describe()[0])
        text = Text(checkpoint.vocabulary())  # Not the cached bundle's, which outlives a change to it.
        bundle, target = cached_bundle(checkpoint, weights, kernels, progress), kernels.target
        module = Module(cached_module(bundle.contents, target, progress), bundle.entries)
    return Model(Decoder(bundle.contents, module, target, kernels, context), text)


def _checked_context(context: int | None, model: Architecture) -> int:
    return model.max_positions if context is None else arguments.integer("context", context, 1, model.max_positions)
