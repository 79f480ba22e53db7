"""Times slices of large models: against any `llama-bench`, on two shards, and by the cores that they could use."""

import argparse
import functools
import sys

import ktiree
from build_tools.benchmark.interleaving import Contenders, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.llama_bench import LlamaBench, Task
from build_tools.benchmark.models import bandwidth_figures
from build_tools.benchmark.slices import slice_file
from ktiree.measuring import workloads
from ktiree.measuring.profiles import CORES, profile_step
from ktiree.measuring.workloads import PREFILL_TOKENS
from ktiree.runtime.profiler import core_utilization
from ktiree.tables.targets import runnable_targets

Files = list[tuple[str, str | None]]  # Each slice's name, and a GGUF type for its experts if not the default.

LONG = {"qwen3-30b": 8192, "deepseek-v3": 2048}
HEADLINE: Files = [(name, None) for name in LONG]
HYBRIDS: Files = [("qwen3.6-35b", None), ("gpt-oss-20b", None)]
LOW_BIT: Files = [("qwen3-30b", each) for each in ("IQ2_XS", "IQ3_XXS", "Q2_K")]
_INDEXED_DEPTHS = (2048, 32768, 131072)
_SHORT = [Task(False, PREFILL_TOKENS), Task(True, 1)]
_PROFILED_DEPTH = 2000


def tasks_of(name: str) -> list[Task]:
    return [*_SHORT, Task(False, LONG[name]), Task(True, LONG[name])]


def against_llama_bench(
    files: Files, runtime: ktiree.Runtime, limits: Limits, options: argparse.Namespace, *, long: bool = False
) -> Results:
    results = {}
    for slice_name, experts in files:
        name = f"{slice_name} {experts}" if experts else slice_name
        model = ktiree.load(file := slice_file(slice_name, options.keep, experts), runtime=runtime)
        peers = {label: LlamaBench(path, file, runtime.threads) for label, path in options.llama_bench}
        tasks = tasks_of(name)[2:] if long else _SHORT
        flags = {label: peer.best_flags([*_SHORT, *tasks]) for label, peer in peers.items()}
        for task in tasks:
            theirs: Contenders = {}
            for label, peer in peers.items():
                print(f"{name} {task}: {label} has {' '.join(flags[label][task])}", file=sys.stderr)
                theirs[f"{label} tokens/s"] = functools.partial(peer.rate, task, flags[label][task], 1 if long else 2)
            _rate(model, task)
            ours = {"ktiree tokens/s": functools.partial(turn, _rate, model, task)}
            figures = interleaved(ours | limits.contenders(None if task.decodes else "bytes") | theirs, options.rounds)
            if theirs:
                figures["speedup"] = figures["ktiree tokens/s"] / max(figures[label] for label in theirs)
            results[f"{name} {task}"] = figures | (
                bandwidth_figures(model, task.tokens, figures) if task.decodes else {}
            )
        model.close()
    return results


def without_amx(threads: int, limits: Limits, options: argparse.Namespace) -> Results:
    """Times the headline's short tasks on the target `avx512-bf16`, which has everything but AMX."""
    if "amx" not in [target.name for target in runnable_targets()]:
        return {}
    results = against_llama_bench(HEADLINE, ktiree.Runtime(threads=threads, target="avx512-bf16"), limits, options)
    return {f"{row}, without tiles": figures for row, figures in results.items()}


def many_cores(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Returns upper bounds on the use of many cores. They come from a profile, so they need no large machine."""
    results = {}
    for name in LONG:
        with ktiree.load(slice_file(name, options.keep), runtime=runtime) as model:
            for task, tokens, start in [
                (_SHORT[0], PREFILL_TOKENS, 0),
                (Task(True, _PROFILED_DEPTH), 1, _PROFILED_DEPTH),
            ]:
                phases = profile_step(model, tokens, start)
                shares = {f"share of {cores} cores": core_utilization(phases, cores) for cores in CORES}
                results[f"{name} {task}, bounds"] = shares | {"barriers": len(phases)}
    return results


def indexer(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Times one layer's decode step by its profile on a KV cache of zeros, since a real prefill would take hours."""

    def milliseconds(model: ktiree.Model, depth: int) -> float:
        phases = profile_step(model, 1, depth)
        return 1e3 * sum(each.core_seconds for phase in phases for each in phase) / runtime.threads

    files = {"dense ms": "deepseek-v3-layer", "indexed ms": "deepseek-v3.2-layer"}
    models = {label: ktiree.load(slice_file(name, options.keep), runtime=runtime) for label, name in files.items()}
    results = {}
    for depth in _INDEXED_DEPTHS:
        contenders = {label: functools.partial(milliseconds, model, depth) for label, model in models.items()}
        figures = interleaved(contenders, options.rounds)
        results[f"indexer at {depth}"] = figures | {"speedup": figures["dense ms"] / figures["indexed ms"]}
    return results


def two_shards(threads: int, options: argparse.Namespace) -> Results:
    file = slice_file("qwen3-30b", options.keep)
    models = {shards: ktiree.load(file, runtime=ktiree.Runtime(threads=threads, shards=shards)) for shards in (1, 2)}
    results = {}
    for task in _SHORT:
        contenders = {
            f"{shards} tokens/s": functools.partial(turn, _rate, each, task) for shards, each in models.items()
        }
        one, two = interleaved(contenders, 3 * options.rounds).values()
        results[f"qwen3-30b {task}, sharded"] = {
            "one shard tokens/s": one,
            "two shards tokens/s": two,
            "ratio": two / one,
        }
    return results


def _rate(model: ktiree.Model, task: Task) -> float:
    return (workloads.decode_rate if task.decodes else workloads.prefill_rate)(model, task.tokens)
