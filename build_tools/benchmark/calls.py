"""Measures the overhead of calling an expert layer that has almost nothing to compute."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved, turn
from ktiree.integrations.kt_kernel import KTMoEWrapper
from ktiree.runtime.buffers import Buffer, empty
from ktiree.runtime.runtime import execution_of

_EXPERTS, _ROUTES, _HIDDEN, _INTERMEDIATE = 8, 8, 256, 64


def empty_calls(threads: int, rounds: int) -> Results:
    """Times one token with no route, which wakes no worker, and with one to a tiny expert, which runs all kernels."""
    results = {}
    for shards, routes in [(1, 0), (1, 1), (2, 1)]:
        wrapper = KTMoEWrapper(0, _EXPERTS, _ROUTES, _HIDDEN, _INTERMEDIATE, None, threads, shards)
        gate, down = torch.ones(_EXPERTS, _INTERMEDIATE, _HIDDEN), torch.ones(_EXPERTS, _HIDDEN, _INTERMEDIATE)
        wrapper.load_weights_from_tensors(gate, gate, down)
        contenders = {
            name: functools.partial(turn, _microseconds, call) for name, call in _calls(wrapper, routes).items()
        }
        results[f"calls with {routes} routes on {shards} shards, us"] = interleaved(contenders, rounds)
    return results


def _calls(wrapper: KTMoEWrapper, routes: int) -> dict[str, Callable[[], object]]:
    assert isinstance(wrapper.moe, ktiree.MoE)
    inputs = torch.ones(1, _HIDDEN).bfloat16(), torch.full((1, _ROUTES), -1).int(), torch.ones(1, _ROUTES)
    inputs[1][0, :routes] = 0
    execution, row = execution_of(wrapper.cpu_infer), Buffer(np.ones((1, 16), np.float32))
    smallest = row, 1, Buffer(empty((1, 1), np.int64)), Buffer(empty((1,), np.float32))

    def submit_and_sync() -> None:
        wrapper.submit_forward(*inputs)
        wrapper.sync_forward(inputs[0])

    return {
        "waking a worker": functools.partial(execution.call, "sampling", "normalizers", *smallest),
        "MoE": functools.partial(wrapper.moe, *inputs),
        "forward": functools.partial(wrapper.forward, *inputs),
        "submit and sync": submit_and_sync,
    }


def _microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
