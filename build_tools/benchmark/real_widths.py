"""Times slices of large models: against any `llama-bench`, at great depths, and on two shards."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import ktiree
from build_tools.benchmark.interleaving import Contenders, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.llama_bench import LlamaBench
from build_tools.benchmark.models import bandwidth_figures
from build_tools.benchmark.whole_layers import our_prefill_seconds, skipped_seconds, warm_model
from ktiree.measuring import workloads
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.slices import slice_file
from ktiree.measuring.workloads import PREFILL_TOKENS
from ktiree.tables.targets import runnable_targets

Files = list[tuple[str, str | None]]  # Each slice's name, and a GGUF type for its experts if not the default.

SHORT: Files = [("qwen3-30b", None), ("deepseek-v3", None)]
HYBRIDS: Files = [("qwen3.6-35b", None), ("gpt-oss-20b", None)]
LOW_BIT: Files = [("qwen3-30b", each) for each in ("IQ2_XS", "IQ3_XXS", "Q2_K")]
IK_TYPES: Files = [("qwen3-30b", each) for each in ("IQ4_KS", "IQ3_KS", "IQ2_KL", "IQ2_KT")]
_INDEXED_DEPTHS = (2048, 65536, 131072)
_RATES: dict[str, Callable[..., float]] = {
    f"prefill of {PREFILL_TOKENS}": workloads.prefill_rate,
    "decode": workloads.decode_rate,
}


def against_llama_bench(files: Files, runtime: ktiree.Runtime, limits: Limits, options: argparse.Namespace) -> Results:
    """Times a short prefill through whole layers, and decoding at the start of a sequence."""
    results = {}
    for slice_name, experts in files:
        name, file = f"{slice_name} {experts}" if experts else slice_name, slice_file(slice_name, options.keep, experts)

        def whole_rate(seconds: Callable[[Path], float], own: str = slice_name, kind: str | None = experts) -> float:
            skipped = skipped_seconds(seconds, own, options.keep, kind)
            return PREFILL_TOKENS / (seconds(slice_file(own, options.keep, kind)) + skipped)

        ours = functools.partial(our_prefill_seconds, runtime, PREFILL_TOKENS)
        prefills: Contenders = {"ktiree tokens/s": functools.partial(whole_rate, ours)}
        decodes: Contenders = {"ktiree tokens/s": functools.partial(_our_decode_rate, file, runtime)}
        for label, program in options.llama_bench:
            peer = LlamaBench(program, file, runtime.threads)
            flags = [peer.short_flags(decodes=each) for each in (False, True)]
            print(f"{name}: {label} has {' and '.join(map(' '.join, flags))}", file=sys.stderr)
            theirs = functools.partial(peer.prefill_seconds, flags[0], PREFILL_TOKENS, 2)
            prefills[f"{label} tokens/s"] = functools.partial(whole_rate, theirs)
            decodes[f"{label} tokens/s"] = functools.partial(peer.decode_rate, flags[1], 2)
        for task, contenders, peak in zip(_RATES, (prefills, decodes), ("bytes", None), strict=True):
            figures = results[f"{name} {task}"] = interleaved(contenders | limits.contenders(peak), options.rounds)
            if options.llama_bench:
                our_rate, *their_rates = (figures[label] for label in contenders)
                figures["speedup"] = our_rate / max(their_rates)
        with ktiree.load(file, runtime=runtime) as model:
            figures |= bandwidth_figures(model, 1, figures)
    return results


def without_amx(threads: int, limits: Limits, options: argparse.Namespace) -> Results:
    """Times the short tasks on the target `avx512-bf16`, which has everything but AMX."""
    if "amx" not in [target.name for target in runnable_targets()]:
        return {}
    results = against_llama_bench(SHORT, ktiree.Runtime(threads=threads, target="avx512-bf16"), limits, options)
    return {f"{row}, without tiles": figures for row, figures in results.items()}


def indexer(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Times one layer's decode step by its profile on a made-up KV cache, since a real prefill would take hours."""
    files = {"dense ms": "deepseek-v3", "indexed ms": "deepseek-v3.2"}
    models = {
        label: ktiree.load(slice_file(name, options.keep, layers=1), runtime=runtime) for label, name in files.items()
    }
    results = {}
    for depth in _INDEXED_DEPTHS:
        contenders = {label: functools.partial(_step_ms, model, 1, depth) for label, model in models.items()}
        figures = interleaved(contenders, options.rounds)
        results[f"indexer at {depth}"] = figures | {"speedup": figures["dense ms"] / figures["indexed ms"]}
    return results


def few_tokens(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    """Times a step of one sequence's few tokens, as when drafts are verified, on one layer at a great depth."""
    with ktiree.load(slice_file("qwen3-30b", options.keep, layers=1), runtime=runtime) as model:
        steps = {
            f"{tokens} tokens ms": functools.partial(_step_ms, model, tokens, 65536, tokens) for tokens in (1, 2, 4, 8)
        }
        return {"qwen3-30b layer at 65536": interleaved(steps, options.rounds)}


def two_shards(threads: int, options: argparse.Namespace) -> Results:
    file = slice_file("qwen3-30b", options.keep)
    models = {shards: ktiree.load(file, runtime=ktiree.Runtime(threads=threads, shards=shards)) for shards in (1, 2)}
    results = {}
    for task, rate in _RATES.items():
        contenders = {f"{shards} tokens/s": functools.partial(turn, rate, each) for shards, each in models.items()}
        one, two = interleaved(contenders, 3 * options.rounds).values()
        results[f"qwen3-30b {task}, sharded"] = {
            "one shard tokens/s": one,
            "two shards tokens/s": two,
            "ratio": two / one,
        }
    return results


def _our_decode_rate(file: Path, runtime: ktiree.Runtime) -> float:
    with warm_model(file, runtime, PREFILL_TOKENS) as model:
        return turn(workloads.decode_rate, model)


def _step_ms(model: ktiree.Model, tokens: int, depth: int, logits_rows: int = 1) -> float:
    runs = record_step(model, tokens, depth, logits_rows)
    return 1e3 * statistics.median(max(span.end for span in run) - run[0].start for run in runs)
