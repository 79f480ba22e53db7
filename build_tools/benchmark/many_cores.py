"""What two cores can tell about many: the model of a step on a large machine, and the host's time for a step."""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.decode_steps import DEPTH, thin_model
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.many_cores import Machine, PhaseWork, share_in_long_runs, share_of_bandwidth, share_of_cores
from ktiree.measuring.profiles import CORES, modelled_phases
from ktiree.measuring.slices import slice_file
from ktiree.runtime.profiler import phases_of

_SLICES = ("qwen3-30b", "qwen3.6-35b", "deepseek-v3")
_HOST_LAYERS = 48


def modelled(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Models each slice's steps on 16 to 128 cores, from their profile on this machine."""
    results: Results = defaultdict(dict)
    for name in _SLICES:
        prefill = _profiled(slice_file(name, options.keep), runtime, workloads.PREFILL_TOKENS, 0)
        for cores in CORES:
            with ktiree.Runtime(threads=cores, shards=1) as crowded:  # Attention's grid depends on the workers.
                decode = _profiled(slice_file(name, options.keep), crowded, 1, DEPTH)
            results[f"{name} prefill, share_of_cores"][f"{cores} cores"] = share_of_cores(prefill, cores)
            for figure, shards in itertools.product((share_of_bandwidth, share_in_long_runs), (1, 2)):
                row = results[f"{name} decode on {shards} shards, {figure.__name__}"]
                row[f"{cores} cores"] = figure(decode, Machine(cores, shards))
    return results


def _profiled(file: Path, runtime: ktiree.Runtime, tokens: int, start: int) -> list[PhaseWork]:
    with ktiree.load(file, runtime=runtime) as model:
        return modelled_phases(parts_of(model).runner, phases_of(record_step(model, tokens, start)), tokens, start)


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
