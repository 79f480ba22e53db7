"""One layer of attention with 8 KV heads of 128, each for 4 query heads, in ktiree and in torch."""

import time

import numpy as np

import ktiree
from ktiree.cli.workloads import UNCACHED_BYTES

KV_HEADS, QUERY_HEADS, HEAD_DIM = 8, 32, 128
DECODE_TOKENS, PREFILL_TOKENS = 32768, 4096

_random = np.random.default_rng(0)


class Attention:
    def __init__(self, dtype: str, runtime: ktiree.Runtime) -> None:
        sizes = {"kv_heads": KV_HEADS, "query_heads": QUERY_HEADS, "head_dim": HEAD_DIM}
        self.layer_bytes = 2 * DECODE_TOKENS * KV_HEADS * HEAD_DIM * {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}[dtype] / 8
        self._layers = list(range(int(-(-UNCACHED_BYTES // self.layer_bytes))))
        cache = ktiree.KVCache(
            layers=len(self._layers), max_tokens=DECODE_TOKENS + PREFILL_TOKENS, dtype=dtype, runtime=runtime, **sizes
        )
        self._long, self._short = cache.sequence(), cache.sequence()
        keys, values = _random.standard_normal((2, PREFILL_TOKENS, KV_HEADS, HEAD_DIM), np.float32)
        for layer in self._layers * (DECODE_TOKENS // PREFILL_TOKENS):
            self._long.append(layer, keys, values)
        self._short.append(0, keys, values)
        self._queries = _random.standard_normal((PREFILL_TOKENS, QUERY_HEADS, HEAD_DIM), np.float32)

    def decode_ms(self) -> float:
        self._layers.append(layer := self._layers.pop(0))
        start = time.perf_counter()
        self._long.attend(layer, self._queries[:1])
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
