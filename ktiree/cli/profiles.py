"""What `ktiree bench --profile` reports: the milliseconds of each kernel, by workload."""

import numpy as np

import ktiree
from ktiree.cli.workloads import PREFILL_TOKENS, ExpertLayer
from ktiree.engine.model import parts_of
from ktiree.kvcache.block_tables import blocks_for
from ktiree.modeling.step import group_argument
from ktiree.ops.moe import gated_of
from ktiree.runtime.buffers import Buffer, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.profiler import kernel_seconds

Profiles = dict[str, dict[str, float]]


def model_profiles(model: "ktiree.Model") -> Profiles:
    parts, profiles = parts_of(model), {}
    runner, vocabulary = parts.runner, parts.runner.model.vocabulary
    for name, count, repeats in [("prefill", runner.most_tokens(PREFILL_TOKENS), 2), ("decode", 1, 50)]:
        tokens, blocks = np.random.default_rng(0).integers(vocabulary, size=count), blocks_for(count)
        arrays = {
            "tokens": tokens,
            "sequences": 0 * tokens,
            "positions": np.arange(count),
            "picks": np.array([count - 1]),
        }
        named: dict[str, Argument] = {name: Buffer(array) for name, array in arrays.items()}
        named["logits"] = Buffer(empty((1, vocabulary), np.float32))
        for index, group in enumerate(runner.cache.groups):
            named[group_argument("tables", index)] = Buffer(np.arange(blocks)[None])
            named[group_argument("pages", index)] = Buffer(np.zeros_like(group.pages.array[:, :blocks]))
            named["bits"] = group.format.bits
        module, arguments = runner.compiled.module, runner.compiled.in_order("step", named)
        seconds = kernel_seconds(runner.execution, module, "step", arguments, repeats, parts.weights_file)
        profiles[f"{name}_ms_by_kernel"] = _milliseconds(seconds)
    return profiles


def layer_profiles(layer: ExpertLayer) -> Profiles:
    gated, profiles = gated_of(layer.layers[0]), {}
    for tokens, repeats in [(1, 50), (PREFILL_TOKENS, 3)]:
        x, *routes = layer.shape.inputs(tokens)
        arguments = *map(Buffer, (x, *routes)), *gated.slices[0].operands, Buffer(x)
        seconds = kernel_seconds(gated.execution, gated.execution.module("matmul"), "moe_bf16", arguments, repeats)
        profiles[f"ms_by_kernel_at_{tokens}_tokens"] = _milliseconds(seconds)
    return profiles


def _milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {kernel: round(1000 * each, 3) for kernel, each in seconds.items()}
