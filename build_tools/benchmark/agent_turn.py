"""The headline: an agent's turn, which is a long prefill and decoding at that depth, against any `llama-bench`."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ktiree
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.llama_bench import BATCH_TOKENS, TURN_DECODE_TOKENS, LlamaBench, Turn
from build_tools.benchmark.whole_layers import our_prefill_seconds, skipped_seconds, warm_model
from ktiree.measuring import workloads
from ktiree.measuring.slices import slice_file


class Work(NamedTuple):
    title: str
    layers: int | None  # None for the slice's own.
    tokens: int


WORK = {
    "qwen3.6-35b": Work("Qwen3.6-35B", None, 32768),
    "qwen3-30b": Work("Qwen3-30B", 2, 32768),
    "deepseek-v3": Work("DeepSeek-V3", None, 8192),
}


class _Engine(NamedTuple):
    turn: Callable[[], Turn]
    batch_seconds: Callable[[Path], float]  # Times a prefill of BATCH_TOKENS on any file.


def agent_turns(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    results: Results = {}
    for name in (each for each in WORK if each in options.slices):
        _, layers, tokens = WORK[name]
        file = slice_file(name, options.keep, layers=layers)
        ours = functools.partial(_our_turn, file, runtime, tokens)
        engines = {"ktiree": _Engine(ours, functools.partial(our_prefill_seconds, runtime, BATCH_TOKENS))}
        for label, program in options.llama_bench[:1]:
            engines[label] = _peer(label, LlamaBench(program, file, runtime.threads), tokens)
        rounds: dict[str, list[tuple[float, ...]]] = {label: [] for label in engines}
        for _ in range(options.long_rounds):
            for label, engine in engines.items():
                skipped = skipped_seconds(engine.batch_seconds, name, options.keep) * tokens / BATCH_TOKENS
                prefill, decode = engine.turn()
                rounds[label].append((tokens / (prefill + skipped), 1 / decode, tokens / prefill))
                print(f"{name}, {label}: {prefill:.1f} s + {skipped:.1f} s, {1e3 * decode:.2f} ms", file=sys.stderr)
        for index, row in enumerate([*row_names(name), f"{row_names(name)[0]}, with shortcuts"]):
            rates = {label: statistics.median(each[index] for each in own) for label, own in rounds.items()}
            figures = results[row] = {f"{label} tokens/s": rate for label, rate in rates.items()}
            if options.llama_bench:
                figures["speedup"] = rates.pop("ktiree") / max(rates.values())
    return results


def row_names(name: str) -> list[str]:
    return [f"{name} prefill of {WORK[name].tokens}", f"{name} decode at {WORK[name].tokens}"]


def _our_turn(file: Path, runtime: ktiree.Runtime, tokens: int) -> Turn:
    with warm_model(file, runtime, tokens) as model:
        rates = workloads.turn_statistics(model, tokens, TURN_DECODE_TOKENS)
    return Turn(tokens / rates.prefill_tokens_per_s, 1 / rates.decode_tokens_per_s)


def _peer(label: str, peer: LlamaBench, tokens: int) -> _Engine:
    flags = peer.turn_flags(tokens)
    print(f"{label} runs with {flags}", file=sys.stderr)
    for_prefill = [*flags.prefill_weights, *flags.batch, *flags.prefill_cache]

    def turn() -> Turn:
        first = peer.turn(for_prefill, tokens)
        if flags.decode_cache != flags.prefill_cache:
            second = peer.turn([*flags.decode_weights, *flags.batch, *flags.decode_cache], tokens)
            return Turn(*map(min, first, second))
        if flags.decode_weights == flags.prefill_weights:
            return first
        # What the weights' options save for a token does not depend on the depth, so it needs no second prefill.
        slower, faster = (1 / peer.decode_rate(each, 3) for each in (flags.prefill_weights, flags.decode_weights))
        return first._replace(decode_seconds=first.decode_seconds - max(slower - faster, 0))

    return _Engine(turn, lambda file: peer.prefill_seconds(for_prefill, BATCH_TOKENS, file=file))
