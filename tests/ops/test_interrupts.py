"""Operators run on the caller's thread. Wherever Ctrl-C stops one, the next call is right, on any thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interrupts import each_interruption
from reference import assert_same_bits, normal

import ktiree


@pytest.fixture
def elsewhere():
    """Calls a function on another thread, which a lock that was left held would block."""
    pool = ThreadPoolExecutor(1)
    return lambda function: pool.submit(function).result(timeout=60)


@pytest.mark.parametrize("shards", [1, 2])
def test_an_expert_layer(shards, elsewhere):
    weights = normal(4, 128, 128) / 11
    moe = ktiree.MoE(weights, weights, weights, runtime=ktiree.Runtime(shards=shards))
    routes = np.arange(400).reshape(200, 2) % 4, np.ones((200, 2))
    x, other_x, out = normal(200, 128, seed=1), normal(200, 128, seed=2), np.empty((200, 128), np.float32)
    wanted = moe(x, *routes)
    for _ in each_interruption(lambda: moe(other_x, *routes, out=out)):
        out[:] = 0
        assert_same_bits(elsewhere(lambda: moe(x, *routes)), wanted)
        assert not out.any()  # Nothing was still running.


def test_a_kv_cache_neither_loses_nor_doubles_a_block(elsewhere):
    cache = ktiree.KVCache(layers=1, kv_heads=1, query_heads=1, head_dim=16, max_tokens=64 * 6)
    keys, others = (normal(64 * 4, 1, 16, seed=seed).astype(np.float16) for seed in range(2))
    (kept := cache.sequence()).append(0, keys[:100], keys[:100])

    def change():
        fork, dropped = kept.fork(), cache.sequence()
        dropped.append(0, others[:10], others[:10])
        del dropped
        fork.append(0, others[:100], others[:100])
        fork.attend(0, others[:1])
        fork.truncate(70)
        fork.close()

    def check():
        with cache.sequence() as rest:
            rest.append(0, others, others)
            with pytest.raises(ktiree.CacheFullError):
                rest.append(0, others[:1], others[:1])
            assert_same_bits(rest.read(0)[0], others.astype(np.float32))
        assert_same_bits(kept.read(0)[0], keys[:100].astype(np.float32))

    for _ in each_interruption(change):
        elsewhere(check)
