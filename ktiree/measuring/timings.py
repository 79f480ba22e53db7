"""Times expert layers by rows per expert, and attention by the queries that share a page."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

import ktiree
from ktiree.measuring.limits import uncached_bytes
from ktiree.measuring.random_weights import normal, random_stack
from ktiree.measuring.workloads import QWEN
from ktiree.tables.layouts import LAYOUTS

_Key = TypeVar("_Key")
_TURN_SECONDS = 0.05


def median_seconds(call: Callable[[], object]) -> float:
    """Returns the median time of back-to-back calls, as a model makes them."""
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def interleaved_medians(contenders: Mapping[_Key, Callable[[], float]], rounds: int = 3) -> dict[_Key, float]:
    """Runs the contenders in interleaved rounds, and returns each one's median."""
    figures = [[take_turn() for take_turn in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*figures, strict=True)), strict=True))


class Experts:
    """More of Qwen3-30B's experts than the CPU caches hold. Calls rotate through them."""

    operations_per_row = 2 * 3 * QWEN.hidden * QWEN.intermediate

    def __init__(self, format: str, runtime: "ktiree.Runtime") -> None:
        sets = uncached_bytes(runtime.threads) * 16 // (LAYOUTS[format].bits * self.operations_per_row * QWEN.routes)
        self.count = max(sets, 1) * QWEN.routes
        self._stacks = [random_stack(format, runtime, self.count, *size) for size in QWEN.projections]
        self.bytes_each = sum(stack.nbytes for stack in self._stacks) / self.count
        # Enough for all threads to be busy, and few enough to be quick.
        self.active = min(self.count, QWEN.routes * max(1, runtime.threads // 2))
        self._next = 0

    def layer(self, runtime: "ktiree.Runtime") -> "ktiree.MoE":
        return ktiree.MoE(*self._stacks, runtime=runtime)

    def seconds(self, layer: "ktiree.MoE", rows: int, active: int) -> float:
        """Returns the time of a call in which each of `active` experts gets `rows` rows."""
        ids = np.arange(active).reshape(-1, QWEN.routes).repeat(rows, axis=0)
        x, shares = normal(len(ids), QWEN.hidden), np.ones(ids.shape, np.float32)
        out = np.empty_like(x)

        def call() -> None:
            self._next += active
            layer(x, (ids + self._next) % self.count, shares, out=out)

        return median_seconds(call)


class Attention:
    """One sequence's KV cache in several layers. Calls rotate through them, so that the pages come from DRAM."""

    def __init__(
        self, dtype: str, runtime: "ktiree.Runtime", heads: int, kv_heads: int, sizes: tuple[int, int], length: int
    ) -> None:
        depth, width = sizes
        self._layers = max(1, uncached_bytes(runtime.threads) // (4 * length * kv_heads * (depth + width)))
        cache = ktiree.KVCache(
            layers=self._layers,
            kv_heads=kv_heads,
            query_heads=heads,
            head_dim=depth,
            value_dim=width,
            max_tokens=length,
            dtype=dtype,
            runtime=runtime,
        )
        self._sequence, self._shape, self._next = cache.sequence(), (heads, depth), 0
        keys, values = normal(length, kv_heads, depth), normal(length, kv_heads, width)
        for layer in range(self._layers):
            self._sequence.append(layer, keys, values)
        self.operations_per_token = 2 * heads * length * (depth + width)
        self.bytes_each = length * kv_heads * (depth + width) * {"q8_0": 8.5, "q4_0": 4.5}.get(dtype, 16) / 8

    def seconds(self, tokens: int) -> float:
        queries = normal(tokens, *self._shape)

        def call() -> None:
            self._next += 1
            self._sequence.attend(self._next % self._layers, queries)

        return median_seconds(call)
