"""Measures how the slices' speed grows with the number of threads."""

import argparse
import contextlib
import functools

import ktiree
from build_tools.benchmark.interleaving import Contenders, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.models import bandwidth_figures
from ktiree.measuring import workloads
from ktiree.measuring.slices import slice_file

SLICES = ("qwen3-30b", "qwen3.6-35b", "deepseek-v3")


def thread_scaling(max_threads: int, options: argparse.Namespace) -> Results:
    """Times prefill, decoding and the memory's bandwidth with each power of two up to `max_threads`."""
    counts = sorted({max_threads, *(2**power for power in range(max_threads.bit_length()))})
    limits = {threads: Limits(threads) for threads in counts}
    results: Results = {}
    for name in SLICES:
        with contextlib.ExitStack() as stack:
            contenders: dict[int, Contenders] = {}
            models = {}
            for threads in counts:
                runtime = stack.enter_context(ktiree.Runtime(threads=threads))
                models[threads] = model = stack.enter_context(
                    ktiree.load(slice_file(name, options.keep), runtime=runtime)
                )
                workloads.decode_rate(model)
                contenders[threads] = limits[threads].contenders() | {
                    "prefill tokens/s": functools.partial(turn, workloads.prefill_rate, model),
                    "ktiree tokens/s": functools.partial(turn, workloads.decode_rate, model),
                }
            in_one_run = {
                f"{label} {threads}": timer for threads in counts for label, timer in contenders[threads].items()
            }
            measured = interleaved(in_one_run, options.rounds)
            for threads in counts:
                figures = {label: measured[f"{label} {threads}"] for label in contenders[threads]}
                results[f"{name}, {threads} threads"] = figures | bandwidth_figures(models[threads], 1, figures)
    return results
