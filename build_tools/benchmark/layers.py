"""Times one expert layer against kt-kernel."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ktiree
from build_tools.benchmark import formats, kt_layer
from build_tools.benchmark.interleaving import Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.native import build_library
from build_tools.benchmark.peers import Peer
from ktiree.measuring import workloads
from ktiree.tables.targets import runnable_targets

_FLOAT_FORMATS = ("bf16", "fp8", "fp8-row")
SHAPES = {"qwen": workloads.QWEN, "kimi": workloads.KIMI}


def expert_layers(
    name: str, default_formats: Sequence[str], runtime: ktiree.Runtime, limits: Limits, options: Any
) -> Results:
    results: Results = {}
    for format in options.formats or default_formats:
        results |= _expert_layer(name, format, runtime, limits, options)
    return results


def limited_to_avx2(threads: int, limits: Limits, options: Any) -> Results:
    if "avx2" not in [target.name for target in runnable_targets()]:
        return {}
    return _expert_layer("qwen", "int4", ktiree.Runtime(threads=threads, target="avx2"), limits, options, ", avx2")


def by_target(threads: int, options: Any) -> Results:
    """Times the `qwen` layer on every target that this CPU can run."""
    runtimes = [ktiree.Runtime(threads=threads, target=target.name) for target in runnable_targets()]
    results = {}
    for format in ("int4", "w4a8"):
        layers = {f"{each.target} ms": workloads.ExpertLayer(workloads.QWEN, format, each) for each in runtimes}
        for tokens in (1, workloads.PREFILL_TOKENS):
            contenders = {label: functools.partial(turn, layer.seconds, tokens) for label, layer in layers.items()}
            seconds = interleaved(contenders, options.rounds)
            results[f"qwen {format} layer, {tokens} tokens, by target"] = {
                label: 1000 * each for label, each in seconds.items()
            }
    return results


def _expert_layer(
    name: str, format: str, runtime: ktiree.Runtime, limits: Limits, options: Any, suffix: str = ""
) -> Results:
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
        figures = interleaved(
            {**contenders, **limits.contenders("floats" if format in _FLOAT_FORMATS else "bytes")}, options.rounds
        )
        if theirs:
            figures["speedup"] = min(figures[label] for label in theirs) / figures["ktiree ms"]
        touched = shape.experts * (1 - (1 - shape.routes / shape.experts) ** tokens)
        operations = 6 * tokens * shape.routes * shape.hidden * shape.intermediate
        figures["share of bandwidth"] = touched * layer.expert_bytes / figures["ktiree ms"] / figures["read GB/s"] / 1e6
        figures["GOP/s"] = operations / figures["ktiree ms"] / 1e6
        if figures["peak GOP/s"]:
            figures["share of peak"] = figures["GOP/s"] / figures["peak GOP/s"]
        results[f"{name} {format} layer, {tokens} tokens{suffix}"] = figures
    for peer in peers.values():
        peer.close()
    return results
