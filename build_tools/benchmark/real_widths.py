"""Times short prompts on slices of large models, against any `llama-bench`."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import ktiree
from build_tools.benchmark.interleaving import Contenders, Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.llama_bench import peers_for
from build_tools.benchmark.models import bandwidth_figures
from build_tools.benchmark.whole_layers import our_prefill_seconds, skipped_seconds, warm_model
from ktiree.measuring import workloads
from ktiree.measuring.slices import slice_file
from ktiree.measuring.workloads import PREFILL_TOKENS

Files = list[tuple[str, str | None]]  # Each slice's name, and a GGUF type for its experts if not the default.

SHORT: Files = [("qwen3-30b", None), ("nemotron-3-30b", None)]
IK_TYPES: Files = [("qwen3-30b", each) for each in ("IQ4_KS", "IQ3_KS", "IQ2_KL", "IQ2_KT")]
_TASKS = (f"prefill of {PREFILL_TOKENS}", "decode")


def against_llama_bench(files: Files, runtime: ktiree.Runtime, limits: Limits, options: argparse.Namespace) -> Results:
    """Times a short prefill through whole layers, and decoding at the start of a sequence."""
    results = {}
    for slice_name, experts in (each for each in files if each[0] in options.slices):
        name, file = f"{slice_name} {experts}" if experts else slice_name, slice_file(slice_name, options.keep, experts)

        def whole_rate(seconds: Callable[[Path], float], own: str = slice_name, kind: str | None = experts) -> float:
            skipped = skipped_seconds(seconds, own, options.keep, kind)
            return PREFILL_TOKENS / (seconds(slice_file(own, options.keep, kind)) + skipped)

        ours = functools.partial(our_prefill_seconds, runtime, PREFILL_TOKENS)
        prefills: Contenders = {"ktiree tokens/s": functools.partial(whole_rate, ours)}
        decodes: Contenders = {"ktiree tokens/s": functools.partial(_our_decode_rate, file, runtime)}
        for label, peer in peers_for(file, runtime.threads, options.llama_bench).items():
            flags = [peer.short_flags(decodes=each) for each in (False, True)]
            print(f"{name}: {label} has {' and '.join(map(' '.join, flags))}", file=sys.stderr)
            theirs = functools.partial(peer.prefill_seconds, flags[0], PREFILL_TOKENS, 2)
            prefills[f"{label} tokens/s"] = functools.partial(whole_rate, theirs)
            decodes[f"{label} tokens/s"] = functools.partial(peer.decode_rate, flags[1], 2)
        for task, contenders, peak in zip(_TASKS, (prefills, decodes), ("bytes", None), strict=True):
            figures = results[f"{name} {task}"] = interleaved(contenders | limits.contenders(peak), options.rounds)
            if len(contenders) > 1:
                our_rate, *their_rates = (figures[label] for label in contenders)
                figures["speedup"] = our_rate / max(their_rates)
        with ktiree.load(file, runtime=runtime) as model:
            figures |= bandwidth_figures(model, figures)
    return results


def _our_decode_rate(file: Path, runtime: ktiree.Runtime) -> float:
    with warm_model(file, runtime, PREFILL_TOKENS) as model:
        return turn(workloads.decode_rate, model)
