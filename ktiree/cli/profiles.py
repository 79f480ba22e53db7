"""What `ktiree bench --profile` reports: the milliseconds of each kernel, by workload."""

import numpy as np

import ktiree
from ktiree.cli.workloads import PREFILL_TOKENS, ExpertLayer
from ktiree.kvcache.block_tables import blocks_for
from ktiree.runtime.buffers import Buffer, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.profiler import kernel_seconds

Profiles = dict[str, dict[str, float]]


def model_profiles(model: "ktiree.Model") -> Profiles:
    decoder, profiles = model._decoder, {}
    cache, vocabulary = decoder.cache, decoder.architecture.vocabulary
    for name, count, repeats in [("prefill", decoder.most_tokens(PREFILL_TOKENS), 2), ("decode", 1, 50)]:
        tokens, table = np.random.default_rng(0).integers(vocabulary, size=count), np.arange(blocks_for(count))
        pages = np.zeros((cache.layers, len(table), *cache.pages.array.shape[2:]), np.uint16)
        inputs = tokens, 0 * tokens, np.arange(count), table[None], np.array([count - 1]), pages
        logits = Buffer(empty((1, vocabulary), np.float32))
        arguments: list[Argument] = [*map(Buffer, inputs), cache.format.bits, logits]
        seconds = kernel_seconds(decoder.execution, decoder.module, "step", arguments, repeats, model._weights_file)
        profiles[f"{name}_ms_by_kernel"] = _milliseconds(seconds)
    return profiles


def layer_profiles(layer: ExpertLayer) -> Profiles:
    moe, profiles = layer.layers[0], {}
    for tokens, repeats in [(1, 50), (PREFILL_TOKENS, 3)]:
        x, *routes = layer.shape.inputs(tokens)
        arguments = *map(Buffer, (x, *routes)), *moe._gated.slices[0].operands, Buffer(x)
        seconds = kernel_seconds(moe._execution, moe._execution.module("matmul"), "moe_bf16", arguments, repeats)
        profiles[f"ms_by_kernel_at_{tokens}_tokens"] = _milliseconds(seconds)
    return profiles


def _milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {kernel: round(1000 * each, 3) for kernel, each in seconds.items()}
