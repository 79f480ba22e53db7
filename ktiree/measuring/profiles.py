"""Profiles for `ktiree bench --profile`: each kernel's time and rates, and how many cores a step could use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ktiree
from ktiree.engine.model import parts_of
from ktiree.kvcache.block_tables import blocks_for
from ktiree.measuring.step_costs import Cost, step_costs
from ktiree.measuring.workloads import PREFILL_TOKENS, ExpertLayer
from ktiree.modeling.arguments import group_argument
from ktiree.ops.moe import gated_of
from ktiree.ops.packed_batch import PackedBatch
from ktiree.runtime.buffers import FLOAT_TYPES, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.profiler import Dispatch, Phase, core_utilization, profile_call
from ktiree.weights.weight import packing_of

CORES = (16, 32, 64, 128)

Facts = dict[str, Any]


def model_profiles(model: "ktiree.Model", prompt_tokens: int, depth: int, trace: Path | None) -> Facts:
    """Profiles the last prefill step and one decode step. `trace` receives the profile of the decode step."""
    runner, facts = parts_of(model).runner, Facts()
    chunk = min(prompt_tokens, runner.max_step_tokens(prompt_tokens))
    for name, tokens, start, file in [("prefill", chunk, prompt_tokens - chunk, None), ("decode", 1, depth - 1, trace)]:
        phases, costs = profile_step(model, tokens, start, file), step_costs(runner, tokens, start)
        facts |= _facts(f"{name}_{{}}", phases, costs, len(runner.execution.whole.masks))
    return facts


def profile_step(
    model: "ktiree.Model", tokens: int, start: int, trace: Path | None = None, logits_rows: int = 1
) -> list[Phase]:
    parts = parts_of(model)
    runner, blocks = parts.runner, blocks_for(start + tokens)
    sizes, dynamic = runner.model.step_sizes, {"tokens": tokens, "logits_rows": logits_rows, "state_slots": 1}
    arrays = {name: sizes.zeros(name, dynamic) for name in ("sequences", "logits", "states", "state_slots")}
    arrays |= {
        "tokens": np.random.default_rng(0).integers(sizes.vocab_size, size=tokens),
        "positions": start + np.arange(tokens),
        "logits_indices": np.arange(tokens - logits_rows, tokens),
        "sequence_starts": np.array([0, tokens]),
    }
    named: dict[str, Argument] = {name: Buffer(array) for name, array in arrays.items() if array.size}
    named |= runner.latent_forms.arguments(PackedBatch([tokens], [start]))
    for index, group in enumerate(runner.cache.groups):
        named[group_argument("block_tables", index)] = Buffer(np.arange(blocks)[None])
        pages = np.zeros_like(group.pages.array[:, :blocks])
        if group.format.pool:  # With equal keys, an indexer would rate too many again, and select neighbours.
            pages[...] = (
                np.random.default_rng(0)
                .standard_normal(pages.shape, np.float32)
                .astype(FLOAT_TYPES[group.format.dtype])
                .view(np.uint16)
            )
        named[group_argument("pages", index)] = Buffer(pages)
        named[group_argument("cache_type", index)] = group.format.type_code
    for name, table in runner.compiled.on_disk.items():  # The profiler gets a copy, so it gets only the first rows.
        named[name] = Buffer(table.array[:, :1].copy())
    module, arguments = runner.compiled.module, runner.compiled.in_order("step", named)
    repeats = 3 if tokens > logits_rows else 30
    return profile_call(
        runner.execution, module, "step", arguments, repeats, parameters=parts.weights_file, trace=trace
    )


def layer_profiles(layer: ExpertLayer, trace: Path | None) -> Facts:
    """Profiles an expert layer with one token and with a prefill. `trace` receives the profile of the former."""
    gated, facts = gated_of(layer.layers[0]), Facts()
    execution, whole = gated.execution, gated.slices[0]
    for tokens, repeats, file in [(1, 50, trace), (PREFILL_TOKENS, 3, None)]:
        x, *routes = layer.shape.inputs(tokens)
        arguments = *map(Buffer, (x, *routes)), *whole.operands, Buffer(x)
        phases = profile_call(execution, gated.module, "moe_bf16", arguments, repeats, trace=file)
        costs = defaultdict[str, Cost](Cost)
        for kernel, weight in zip(("gate_up", "gate_up", "project"), whole.weights, strict=True):
            costs[kernel].add_matmul(packing_of(weight), tokens, layer.shape.routes / layer.shape.experts)
        facts |= _facts(f"{{}}_at_{tokens}_tokens", phases, costs, len(execution.whole.masks))
    return facts


def _facts(naming: str, phases: Sequence[Phase], costs: Mapping[str, Cost], threads: int) -> Facts:
    by_kernel = defaultdict[str, list[Dispatch]](list)
    for dispatch in (each for phase in phases for each in phase):
        by_kernel[dispatch.kernel.removesuffix("_and_encode")].append(dispatch)
    rows = {kernel: _row(calls, costs.get(kernel), threads) for kernel, calls in by_kernel.items()}
    rows = dict(sorted(rows.items(), key=lambda row: -row[1]["ms"]))
    facts = {
        "kernels": rows,
        "ms_by_kernel": {kernel: row["ms"] for kernel, row in rows.items()},
        "barriers": len(phases),
        "share_of_cores": {str(cores): round(core_utilization(phases, cores), 3) for cores in CORES},
    }
    return {naming.format(name): value for name, value in facts.items()}


def _row(calls: Sequence[Dispatch], cost: Cost | None, threads: int) -> dict[str, float]:
    """Returns a kernel's row of the table. The time is a mean over threads, and the workgroups a mean over calls."""
    seconds = sum(call.core_seconds for call in calls) / threads
    workgroups = round(sum(call.workgroups for call in calls) / len(calls))
    row = {"ms": round(1000 * seconds, 3), "calls": len(calls), "workgroups": workgroups}
    if cost:
        row |= {"GB/s": round(cost.bytes / seconds / 1e9, 1), "GOP/s": round(cost.operations / seconds / 1e9, 1)}
    return row
