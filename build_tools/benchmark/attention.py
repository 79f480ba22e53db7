"""Times one attention layer with 32 query heads and 8 KV heads of 128, in ktiree and in torch."""

import functools
import itertools
import time
from typing import Any

import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved, turn
from build_tools.benchmark.limits import Limits
from build_tools.benchmark.peers import Peer
from ktiree.kvcache.sparse import ANCHORS, within_budget
from ktiree.measuring.workloads import UNCACHED_BYTES
from ktiree.ops import Sparse

KV_HEADS, QUERY_HEADS, HEAD_DIM = 8, 32, 128
PREFILL_TOKENS = SPARSE_TOKENS = 4096
_BITS = {"f16": 16, "bf16": 16, "q8_0": 8.5, "q4_0": 4.5}
_SPARSE_LAYERS = 4  # With fewer, the anchors would stay in the CPU's cache.

_random = np.random.default_rng(0)


def dense_attention(runtime: ktiree.Runtime, limits: Limits, rounds: int) -> Results:
    caches = {dtype: Attention(dtype, 32768, runtime) for dtype in _BITS}
    timers = {f"{dtype} ms": functools.partial(turn, cache.decode_ms) for dtype, cache in caches.items()}
    decode = interleaved({**timers, **limits.contenders()}, 4 * rounds)
    decode["f16's share of bandwidth"] = caches["f16"].layer_bytes / decode["f16 ms"] / decode["read GB/s"] / 1e6
    peer = Peer("attention.TorchAttention", runtime.threads)
    timers = {f"{dtype} ms": functools.partial(turn, cache.prefill_ms) for dtype, cache in caches.items()}
    prefill = interleaved({**timers, "torch bf16 ms": functools.partial(peer.turn, "prefill_ms")}, rounds)
    peer.close()
    return {"attention decode at 32K": decode, "attention prefill of 4K": prefill}


def sparse_attention(runtime: ktiree.Runtime, rounds: int) -> Results:
    results = {}
    for name, tokens, layers in [("128K", 2**17, _SPARSE_LAYERS), ("1M", 2**20, 1)]:
        cache = Attention("f16", tokens, runtime, layers)
        settings = {anchor: within_budget(SPARSE_TOKENS, anchor, "kv_head") for anchor in ANCHORS}
        for sparse, _ in itertools.product(settings.values(), range(layers)):  # The first call makes the anchors.
            cache.decode_ms(sparse)
        timers = {f"{label} ms": functools.partial(turn, cache.decode_ms, each) for label, each in settings.items()}
        figures = interleaved({"dense ms": functools.partial(turn, cache.decode_ms), **timers}, rounds)
        speedups = {f"{anchor} speedup": figures["dense ms"] / figures[f"{anchor} ms"] for anchor in ANCHORS}
        results[f"sparse decode at {name}"] = figures | speedups
    return results


class Attention:
    def __init__(self, dtype: str, tokens: int, runtime: ktiree.Runtime, layers: int | None = None) -> None:
        sizes: dict[str, Any] = {"kv_heads": KV_HEADS, "query_heads": QUERY_HEADS, "head_dim": HEAD_DIM}
        self.layer_bytes = 2 * tokens * KV_HEADS * HEAD_DIM * _BITS[dtype] / 8
        self._layers = list(range(layers or int(-(-UNCACHED_BYTES // self.layer_bytes))))
        cache = ktiree.KVCache(
            layers=len(self._layers), max_tokens=tokens + PREFILL_TOKENS, dtype=dtype, runtime=runtime, **sizes
        )
        self._long, self._short = cache.sequence(), cache.sequence()
        keys, values = _random.standard_normal((2, PREFILL_TOKENS, KV_HEADS, HEAD_DIM), np.float32)
        for layer in self._layers * (tokens // PREFILL_TOKENS):
            self._long.append(layer, keys, values)
        self._short.append(0, keys, values)
        self._queries = _random.standard_normal((PREFILL_TOKENS, QUERY_HEADS, HEAD_DIM), np.float32)

    def decode_ms(self, sparse: Sparse | None = None) -> float:
        """Times one decode step with a random query, so that sparse attention selects other blocks each time."""
        self._layers.append(layer := self._layers.pop(0))
        query = self._queries[_random.integers(PREFILL_TOKENS)][None]
        start = time.perf_counter()
        self._long.attend(layer, query, sparse=sparse)
        return 1000 * (time.perf_counter() - start)

    def prefill_ms(self) -> float:
        start = time.perf_counter()
        self._short.attend(0, self._queries)
        return 1000 * (time.perf_counter() - start)


class TorchAttention:
    def __init__(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self._attend = torch.nn.functional.scaled_dot_product_attention
        self._inputs = [
            torch.randn(1, heads, PREFILL_TOKENS, HEAD_DIM).bfloat16() for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)
        ]

    def prefill_ms(self) -> float:
        start = time.perf_counter()
        self._attend(*self._inputs, is_causal=True, enable_gqa=True)
        return 1000 * (time.perf_counter() - start)
