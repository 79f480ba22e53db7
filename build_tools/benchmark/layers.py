"""Times one expert layer against kt-kernel."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import ktiree
from build_tools.benchmark import formats, kt_layer
from build_tools.benchmark.interleaving import Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.native import build_library
from build_tools.benchmark.peers import Peer
from ktiree.measuring import workloads

_FLOAT_FORMATS = ("bf16", "fp8", "fp8-row")
_TOKENS = (1, 8, 64, 512)
_SHAPES = {"qwen": workloads.QWEN, "kimi": workloads.KIMI}


def expert_layers(runtime: ktiree.Runtime, limits: Limits, options: Any) -> Results:
    results = _expert_layer("kimi", "int4", runtime, limits, options)
    for format in options.formats:
        results |= _expert_layer("qwen", format, runtime, limits, options)
    return results


def _expert_layer(name: str, format: str, runtime: ktiree.Runtime, limits: Limits, options: Any) -> Results:
    shape, results = _SHAPES[name], {}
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

    for tokens in _TOKENS:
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
        results[f"{name} {format} layer, {tokens} tokens"] = figures
    for peer in peers.values():
        peer.close()
    return results
