"""From a name to a model that is ready to run."""

import os

from ktiree import arguments
from ktiree.checkpoints.source import find_checkpoint
from ktiree.engine.cache import cached_bundle, cached_module
from ktiree.engine.decoder import Decoder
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
    """Loads a safetensors or GGUF checkpoint. The first load packs and compiles it into the on-disk cache.

    Args:
        source: A folder, a GGUF file, or a model's id on the Hugging Face hub.
        weights: "int4", "int8", "bf16", "f16" or "f32". By default the checkpoint's own formats. What is
            quantized already is only quantized again if that saves bits.
        context: The most tokens in the KV cache, by default the model's limit. Only those in use take memory.
        progress: Whether downloading, packing and compiling show a bar on standard error.
    """
    kernels = kernels_of(runtime)
    if weights is not None:
        arguments.choice("weights", weights, FORMATS)
    checkpoint = find_checkpoint(source, progress=progress)
    limit = checkpoint.describe()[0].max_positions
    context = limit if context is None else arguments.integer("context", context, 1, limit)
    text = Text(checkpoint.vocabulary())
    bundle = cached_bundle(checkpoint, weights, kernels, progress)
    module = Module(cached_module(bundle.contents, kernels.target, progress), bundle.entries)
    return Model(Decoder(bundle.contents, module, kernels, context), text)
