"""Measures how time and memory grow when a job is ten times its usual size."""

import dataclasses
import functools
import re
import time
from pathlib import Path

import numpy as np

import ktiree
from build_tools.benchmark import formats
from build_tools.benchmark.interleaving import Results, interleaved
from build_tools.benchmark.models import GRANITE
from build_tools.benchmark.peers import Peer
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads

_TOKENS = workloads.PREFILL_TOKENS


def scaling(threads: int, rounds: int) -> Results:
    results = {}
    for job in ("Prompt", "Batch", "Experts"):
        peers = {factor: Peer(f"scaling.{job}", factor, threads) for factor in (1, 10)}
        timers = {f"seconds at {factor}": functools.partial(peer.turn, "seconds") for factor, peer in peers.items()}
        figures = interleaved(timers, rounds)
        for factor, peer in peers.items():
            figures |= {f"{name} at {factor}": peer.turn(name) for name in ("megabytes", "operations")}
            peer.close()
        growth = {
            f"growth of {name}": figures[f"{name} at 10"] / figures[f"{name} at 1"]
            for name in ("seconds", "megabytes", "operations")
        }
        results[f"ten times the {job.lower()}"] = figures | growth
    return results


class _Job:
    """A job that runs alone in its process, so that the process's peak memory is its own."""

    products: float

    def megabytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    def operations(self) -> float:
        return 2 * self.products


class Prompt(_Job):
    def __init__(self, factor: int, threads: int) -> None:
        self._tokens = tokens = factor * _TOKENS
        self._model = ktiree.load(GRANITE, weights="int4", runtime=ktiree.Runtime(threads=threads))
        model = parts_of(self._model).runner.model
        attention, ffn = next(iter(model.cache_groups)), model.moe_layers[0]
        attention_outputs = 2 * (attention.query_heads + attention.kv_heads) * attention.key_dim
        weights = model.hidden_size * (attention_outputs + 3 * ffn.router.top_k * ffn.expert.intermediate_size)
        self.products = len(model.layers) * tokens * (weights + attention.query_heads * attention.key_dim * tokens)

    def seconds(self) -> float:
        return self._tokens / workloads.prefill_rate(self._model, self._tokens)


class _RoutedLayer(_Job):
    """Qwen's expert layer, including its top-k routing."""

    def __init__(self, tokens: int, experts: int, threads: int) -> None:
        shape, self._runtime = dataclasses.replace(workloads.QWEN, experts=experts), ktiree.Runtime(threads=threads)
        weights = [formats.random_weight("int4", self._runtime, experts, *size) for size in shape.projections]
        self._moe, self._routes = ktiree.MoE(*weights, runtime=self._runtime), shape.routes
        random = np.random.default_rng(0)
        self._x, self._logits = (random.standard_normal((tokens, size), np.float32) for size in (shape.hidden, experts))
        self.products = 3 * tokens * shape.routes * shape.hidden * shape.intermediate

    def seconds(self) -> float:
        start = time.perf_counter()
        self._moe(self._x, *ktiree.ops.top_k_routing(self._logits, self._routes, runtime=self._runtime))
        return time.perf_counter() - start


class Batch(_RoutedLayer):
    def __init__(self, factor: int, threads: int) -> None:
        super().__init__(factor * _TOKENS, workloads.QWEN.experts, threads)


class Experts(_RoutedLayer):
    def __init__(self, factor: int, threads: int) -> None:
        super().__init__(_TOKENS, factor * workloads.QWEN.experts, threads)
