"""What two cores can tell about many: the model of a step on a large machine, and the host's time for a step."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from build_tools.benchmark.thread_scaling import SLICES
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.decode_steps import DEPTH, thin_model
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.many_cores import Machine, share_in_long_runs, share_of_bandwidth, share_of_cores
from ktiree.measuring.profiles import CORES, modelled_phases
from ktiree.measuring.slices import slice_file
from ktiree.runtime.profiler import phases_of

_HOST_LAYERS = 48


def modelled(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Models each slice's steps on 16 to 128 cores, from their profile on this machine."""
    results = {}
    for name in SLICES:
        with ktiree.load(slice_file(name, options.keep), runtime=runtime) as model:
            decode, prefill = (
                modelled_phases(parts_of(model).runner, phases_of(record_step(model, *step)), *step)
                for step in [(1, DEPTH), (workloads.PREFILL_TOKENS, 0)]
            )
        machines = {f"{cores} cores": Machine(cores) for cores in CORES} | {"64 cores, 2 shards": Machine(64, 2)}
        for figure in (share_of_bandwidth, share_in_long_runs):
            results[f"{name} decode, {figure.__name__}"] = {key: figure(decode, each) for key, each in machines.items()}
        results[f"{name} prefill, share_of_cores"] = {
            f"{cores} cores": share_of_cores(prefill, cores) for cores in CORES
        }
    return results


def host_time(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Measures the CPU time of the engine's thread for a step of 48 layers, from packing it to having its logits."""
    settings: dict[str, tuple[dict[str, Any], int]] = {
        "default": ({}, 1),
        "context 8192": ({"context": 8192}, 1),
        "q8_0": ({"cache_dtype": "q8_0"}, 1),
        "4 tokens": ({}, 4),
    }
    with tempfile.TemporaryDirectory() as folder:
        source = thin_model(Path(folder), runtime, _HOST_LAYERS)
        contenders = {
            f"{name} ms": functools.partial(_host_ms, ktiree.load(source, runtime=runtime, **keywords), requests)
            for name, (keywords, requests) in settings.items()
        }
        return {f"host's time for a step of {_HOST_LAYERS} layers": interleaved(contenders, options.rounds)}


def _host_ms(model: ktiree.Model, requests: int) -> float:
    runner, times = parts_of(model).runner, []
    run = runner.run

    def timed(segments: Sequence[Any]) -> object:
        start = time.thread_time()
        logits = run(segments)
        times.append(time.thread_time() - start)
        return logits

    with mock.patch.object(runner, "run", timed):
        workloads.batch_decode_rate(model, requests)
    return 1e3 * statistics.median(times)
