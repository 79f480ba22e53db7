"""Profiles for `ktiree bench --profile`: each kernel's time and rates, and how many cores a step could use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ktiree
from ktiree.engine.model import parts_of
from ktiree.engine.runner import ModelRunner
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.many_cores import PhaseWork, Work, share_of_cores
from ktiree.measuring.step_costs import Cost, step_costs
from ktiree.measuring.workloads import PREFILL_TOKENS, ExpertLayer
from ktiree.modeling.parameters import WHOLE_ENTRY
from ktiree.ops.moe import gated_of
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.profiler import Dispatch, Phase, Span, phases_of, record, write_trace
from ktiree.tables.layouts import PADDING
from ktiree.weights.packing import Packing, padded
from ktiree.weights.weight import arrays_of

CORES = (16, 32, 64, 128)
_MATMULS = ("multiply", "multiply_and_encode", "dense_gate_up", "gate_up", "project")

Facts = dict[str, Any]
Weights = Mapping[int, tuple[Packing, bool]]  # By the address of its codes, each weight and whether it is routed.


def model_profiles(model: "ktiree.Model", prompt_tokens: int, depth: int, trace: Path | None) -> Facts:
    """Profiles the last prefill step and one decode step. `trace` receives the timeline of the decode steps."""
    runner, facts = parts_of(model).runner, Facts()
    chunk = min(prompt_tokens, runner.max_step_tokens(prompt_tokens))
    for name, tokens, start, file in [("prefill", chunk, prompt_tokens - chunk, None), ("decode", 1, depth - 1, trace)]:
        runs, costs = record_step(model, tokens, start), step_costs(runner, tokens, start)
        facts |= _facts(f"{name}_{{}}", runs, costs, _weights_of(runner), len(runner.execution.whole.masks), file)
    return facts


def layer_profiles(layer: ExpertLayer, trace: Path | None) -> Facts:
    """Profiles an expert layer with one token and with a prefill. `trace` receives the timeline of the former."""
    gated, facts = gated_of(layer.layers[0]), Facts()
    addresses = (arrays_of(weight)["codes"].ctypes.data for weight in gated.weights)
    weights = {address: (packing, True) for address, packing in zip(addresses, gated.packings, strict=True)}
    for tokens, repeats, file in [(1, 50, trace), (PREFILL_TOKENS, 3, None)]:
        x, ids, shares = map(Buffer, layer.shape.inputs(tokens))

        def choose_experts(own: Buffer = ids) -> None:
            own.array[...] = layer.shape.inputs(len(own.array))[1]

        with gated.execution.lock:
            runs = record(gated.call(x, ids, shares, Buffer(x.array.copy())), repeats, choose_experts)
        costs = defaultdict[str, Cost](Cost)
        for kernel, packing in zip(("gate_up", "gate_up", "project"), gated.packings, strict=True):
            costs[kernel].add_matmul(packing, tokens, layer.shape.routes / layer.shape.experts)
        facts |= _facts(f"{{}}_at_{tokens}_tokens", runs, costs, weights, len(gated.execution.whole.masks), file)
    return facts


def modelled_phases(runner: ModelRunner, phases: Sequence[Phase], tokens: int, start: int) -> list[PhaseWork]:
    """Describes the phases of a model's step for `many_cores.py`."""
    return _modelled(phases, step_costs(runner, tokens, start), _weights_of(runner))


def _weights_of(runner: ModelRunner) -> Weights:
    contents, base = runner.contents, runner.compiled.module.parameters[WHOLE_ENTRY].ctypes.data
    spans, routed = contents.entry_spans, runner.model.expert_weights
    return {base + spans[f"{name}.codes"].start: (each, name in routed) for name, each in contents.packings.items()}


def _modelled(phases: Sequence[Phase], costs: Mapping[str, Cost], weights: Weights) -> list[PhaseWork]:
    kernels = [dispatch.kernel for phase in phases for dispatch in phase.dispatches]

    def work_of(before: Dispatch | None, dispatch: Dispatch) -> Work:
        work = Work(dispatch.width, dispatch.workgroups, dispatch.core_seconds / dispatch.workgroups)
        if dispatch.kernel not in _MATMULS:
            return work._replace(memory_bytes=costs.get(dispatch.kernel, Cost()).bytes / kernels.count(dispatch.kernel))
        streams, memory_bytes = list[float](), 0.0
        for packing, is_routed in (weights[each] for each in dict.fromkeys(dispatch.bindings) if each in weights):
            matrices, pairs = packing.codes_shape[0], padded(packing.shape[-2]) // PADDING
            row_bytes = sum(packing.sizes.values()) / (matrices if is_routed else 1)
            if not (is_routed or streams):
                work = work._replace(dense_bytes=packing.sizes["codes"] / dispatch.width)
            pieces = 2 if dispatch.width > matrices * pairs else 1  # A slice of the inputs is apart in each panel.
            streams += [row_bytes / dispatch.width / pieces] * pieces
            memory_bytes += row_bytes * (min(dispatch.workgroups // dispatch.width, matrices) if is_routed else 1)
        joins = before is not None and (before.kernel, before.bindings[0]) == (dispatch.kernel, dispatch.bindings[0])
        return work._replace(memory_bytes=memory_bytes, streams=tuple(streams), joins_previous=joins)

    return [
        PhaseWork(list(map(work_of, [None, *phase.dispatches], phase.dispatches)), phase.is_serial) for phase in phases
    ]


def _facts(
    naming: str,
    runs: Sequence[Sequence[Span]],
    costs: Mapping[str, Cost],
    weights: Weights,
    threads: int,
    trace: Path | None,
) -> Facts:
    if trace:
        write_trace(runs, trace)
    phases, by_kernel = phases_of(runs), defaultdict[str, list[Dispatch]](list)
    for dispatch in (each for phase in phases for each in phase.dispatches):
        by_kernel[dispatch.kernel.removesuffix("_and_encode")].append(dispatch)
    rows = {kernel: _row(calls, costs.get(kernel), threads) for kernel, calls in by_kernel.items()}
    rows, modelled = dict(sorted(rows.items(), key=lambda row: -row[1]["ms"])), _modelled(phases, costs, weights)
    facts = {
        "kernels": rows,
        "ms_by_kernel": {kernel: row["ms"] for kernel, row in rows.items()},
        "barriers": sum(not phase.is_serial for phase in phases),
        "share_of_cores": {str(cores): round(share_of_cores(modelled, cores), 3) for cores in CORES},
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
