"""Run it as `python -m build_tools.benchmark`, on an idle machine. docs/performance.md gives the method."""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ktiree
from build_tools.benchmark import formats, kt_layer
from build_tools.benchmark.attention import Attention
from build_tools.benchmark.bundling import bundling_figures
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.native import build_library
from build_tools.benchmark.peers import Peer, turn
from build_tools.benchmark.repacking import Repacking
from ktiree.cli import workloads
from ktiree.targets import cpu_name

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHAPES = {"qwen": workloads.QWEN, "kimi": workloads.KIMI}
_SETTLE_SECONDS = 0.1  # kt-kernel's workers spin for 50 ms after a call.

Figures = dict[str, float]


def interleaved(contenders: dict[str, Callable[[], float]], rounds: int) -> Figures:
    """Each contender's median, over rounds in which they take turns."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, take_turn in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(take_turn())
    return {name: statistics.median(values) for name, values in samples.items()}


def limit_contenders(limits: Limits) -> dict[str, Callable[[], float]]:
    return {
        "read GB/s": lambda: turn(limits.read_bytes_per_s) / 1e9,
        "peak GOP/s": lambda: turn(limits.operations_per_s) / 1e9,
    }


def expert_layer(name: str, format: str, runtime: ktiree.Runtime, limits: Limits, options: Any) -> dict[str, Figures]:
    shape, results = SHAPES[name], {}
    layer = workloads.ExpertLayer(shape, format, runtime, formats.random_weight)
    peers = {}
    if build := kt_layer.installed_build(runtime.target):
        preload = {"LD_PRELOAD": str(build_library("nospin"))}
        for kernel in [format, "int4-blocked"] if format == "int4" else [format]:
            with contextlib.suppress(NotImplementedError):
                peers[kernel] = Peer("kt_layer.KtLayer", build, shape, kernel, runtime.threads, environment=preload)
    else:
        print("kt-kernel is left out; to add it: pip install --no-deps kt-kernel==0.7.2", file=sys.stderr)

    def milliseconds(seconds: Callable[[int], float], tokens: int) -> float:
        return 1000 * seconds(tokens)

    for tokens in options.tokens:
        theirs = {f"kt-kernel {kernel} ms": functools.partial(peer.turn, "seconds") for kernel, peer in peers.items()}
        timers = {"ktiree ms": functools.partial(turn, layer.seconds), **theirs}
        contenders = {label: functools.partial(milliseconds, timer, tokens) for label, timer in timers.items()}
        figures = interleaved({**contenders, **limit_contenders(limits)}, options.rounds)
        if theirs:
            figures["speedup"] = min(figures[label] for label in theirs) / figures["ktiree ms"]
        touched = shape.experts * (1 - (1 - shape.routes / shape.experts) ** tokens)
        operations = 6 * tokens * shape.routes * shape.hidden * shape.intermediate
        figures["share of bandwidth"] = touched * layer.expert_bytes / figures["ktiree ms"] / figures["read GB/s"] / 1e6
        figures["GOP/s"] = operations / figures["ktiree ms"] / 1e6
        results[f"{name} {format} layer, {tokens} tokens"] = figures
    for peer in peers.values():
        peer.close()
    return results


def sharding(runtime: ktiree.Runtime, options: Any) -> dict[str, Figures]:
    """The same threads as one shard and as two."""
    runtimes = {f"{count} shard": ktiree.Runtime(threads=runtime.threads, shards=count) for count in (1, 2)}
    layers = {
        name: workloads.ExpertLayer(workloads.KIMI, "int4", each, formats.random_weight)
        for name, each in runtimes.items()
    }
    models = {name: ktiree.load(GRANITE, weights="int4", runtime=each) for name, each in runtimes.items()}

    def calls_per_s(name: str, tokens: int) -> float:
        return 1 / layers[name].seconds(tokens)

    rates: dict[str, Callable[[str], float]] = {
        **{f"kimi layer, {tokens} tokens": functools.partial(calls_per_s, tokens=tokens) for tokens in options.tokens},
        "granite prefill": lambda name: workloads.prefill_rate(models[name]),
        "granite decode": lambda name: workloads.decode_rate(models[name]),
    }
    results = {}
    for work, rate in rates.items():
        figures = interleaved({name: functools.partial(turn, rate, name) for name in runtimes}, 2 * options.rounds)
        results[f"sharding {work}, per second"] = figures | {"ratio": figures["2 shard"] / figures["1 shard"]}
    return results


def attention(runtime: ktiree.Runtime, limits: Limits, rounds: int) -> dict[str, Figures]:
    caches = {dtype: Attention(dtype, runtime) for dtype in ("f16", "q8_0", "q4_0")}
    timers = {f"{dtype} ms": functools.partial(turn, cache.decode_ms) for dtype, cache in caches.items()}
    decode = interleaved({**timers, **limit_contenders(limits)}, rounds)
    decode["f16's share of bandwidth"] = caches["f16"].layer_bytes / decode["f16 ms"] / decode["read GB/s"] / 1e6
    peer = Peer("attention.TorchAttention", runtime.threads)
    timers = {f"{dtype} ms": functools.partial(turn, cache.prefill_ms) for dtype, cache in caches.items()}
    prefill = interleaved({**timers, "torch bf16 ms": functools.partial(peer.turn, "prefill_ms")}, rounds)
    peer.close()
    return {"attention decode at 32K": decode, "attention prefill of 4K": prefill}


def repacking(runtime: ktiree.Runtime, rounds: int) -> dict[str, Figures]:
    with tempfile.TemporaryDirectory() as folder:
        work = Repacking(Path(folder), runtime)
        # In a row, so that a virtual machine does not hand the freed memory back to its host in between.
        return {"repacking kimi int4": {"GB/s": statistics.median(work.bytes_per_s() for _ in range(2 * rounds)) / 1e9}}


def whole_model(runtime: ktiree.Runtime, limits: Limits, rounds: int) -> dict[str, Figures]:
    model = ktiree.load(GRANITE, weights="int4", runtime=runtime)
    # Without bf16 instructions, transformers is far faster in float32.
    peers = {
        dtype: Peer("transformers_model.TransformersModel", GRANITE, dtype, runtime.threads)
        for dtype in ("bfloat16", "float32")
    }
    plugged = {
        f"transformers with ktiree {weights} experts tokens/s": Peer(
            "transformers_model.TransformersModel", GRANITE, "bfloat16", runtime.threads, weights
        )
        for weights in ("bf16", "int4")
    }
    results = {}
    for phase, rate in [("prefill", workloads.prefill_rate), ("decode", workloads.decode_rate)]:
        theirs = {
            f"transformers {dtype} {experts} tokens/s": functools.partial(peer.turn, f"{phase}_rate", experts)
            for dtype, peer in peers.items()
            for experts in ("eager", "grouped_mm")
        }
        ours = {"ktiree tokens/s": functools.partial(turn, rate, model)}
        ours |= {label: functools.partial(peer.turn, f"{phase}_rate", "ktiree") for label, peer in plugged.items()}
        figures = interleaved({**ours, **limit_contenders(limits), **theirs}, rounds)
        for dtype in peers:
            best = max(figures[name] for name in theirs if dtype in name)
            figures[f"speedup over {dtype}"] = figures["ktiree tokens/s"] / best
        results[f"granite {phase}"] = figures
    decode = results["granite decode"]
    decode["MB per token"] = weight_bytes_per_token(model) / 1e6
    decode["share of bandwidth"] = decode["MB per token"] * decode["ktiree tokens/s"] / (1000 * decode["read GB/s"])
    for peer in [*peers.values(), *plugged.values()]:
        peer.close()
    return results


def weight_bytes_per_token(model: ktiree.Model) -> float:
    contents = model._decoder.contents
    sizes = contents.architecture
    total = 0.0
    for name, packing in contents.packings.items():
        if name != "embedding" or sizes.tied_embedding:
            share = sizes.experts_per_token / sizes.experts if len(packing.shape) == 3 else 1
            total += share * sum(packing.sizes.values())
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    works = [*SHAPES, "granite", "attention", "sharding", "repacking", "bundling"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--formats", nargs="+", choices=formats.FORMATS, help="by default all for qwen, int4 for kimi")
    parser.add_argument("--tokens", nargs="+", type=int, choices=range(1, 513), metavar="N", default=[1, 8, 64, 512])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    runtime = ktiree.Runtime(threads=options.threads)
    limits = Limits(runtime.threads)
    results: dict[str, Figures] = {}
    for work in options.only:
        print(f"Timing {work}", file=sys.stderr)
        if work in SHAPES:
            for format in options.formats or (formats.FORMATS if work == "qwen" else ["int4"]):
                results |= expert_layer(work, format, runtime, limits, options)
        elif work == "attention":
            results |= attention(runtime, limits, options.rounds)
        elif work == "sharding":
            results |= sharding(runtime, options)
        elif work == "repacking":
            results |= repacking(runtime, options.rounds)
        elif work == "bundling":
            for sizes in [(2, 8, 4096), (16, 8, 4096), (1, 64, 163840)]:
                results["bundling {} layers, {} experts, {} tokens".format(*sizes)] = bundling_figures(*sizes)
        else:
            results |= whole_model(runtime, limits, options.rounds)
    rounded = {
        row: {name: float(f"{value:.3g}") for name, value in figures.items()} for row, figures in results.items()
    }
    print(json.dumps({"cpu": cpu_name(), "target": runtime.target, "threads": runtime.threads, **rounded}, indent=2))


if __name__ == "__main__":
    main()
