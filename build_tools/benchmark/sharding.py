"""Measures the overhead of sharding on one NUMA node."""

import functools
from collections.abc import Callable
from typing import Any

import ktiree
from build_tools.benchmark import formats
from build_tools.benchmark.interleaving import Results, interleaved, turn
from build_tools.benchmark.models import GRANITE
from ktiree.measuring import workloads


def sharding(runtime: ktiree.Runtime, options: Any) -> Results:
    """Compares the same number of threads as one shard and as two."""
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
    for workload, rate in rates.items():
        figures = interleaved({name: functools.partial(turn, rate, name) for name in runtimes}, 2 * options.rounds)
        results[f"sharding {workload}, per second"] = figures | {"ratio": figures["2 shard"] / figures["1 shard"]}
    return results
