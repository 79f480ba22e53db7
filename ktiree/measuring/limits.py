"""Measures the machine's read bandwidth and peak arithmetic rates with the probes of `ukernels/ops/limits.h`."""

import time

import numpy as np

import ktiree
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.device import Call
from ktiree.runtime.numa import reserve_on
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import available_memory

_READS = range(4)
_PEAKS = {"bytes": 4, "floats": 5, "byte_tiles": 6, "bf16_tiles": 7}
_ROUNDS = {"bytes": 10**7, "floats": 10**7, "byte_tiles": 10**6, "bf16_tiles": 10**6}
_LINE_WORDS = 8


def uncached_bytes(threads: int) -> int:
    """Returns a size that exceeds the CPU caches of this many cores, unless memory is short."""
    return min(2**29 + threads * 2**24, available_memory() // 4)


class Limits:
    """The probes, for a runtime with a tuned target. Each shard reads the memory of its own NUMA node."""

    def __init__(self, runtime: "ktiree.Runtime") -> None:
        self._execution = execution_of(runtime)
        self.peaks = [kind for kind in _PEAKS if self._execution.target.loads_tiles or "tiles" not in kind]
        words = 2 * uncached_bytes(runtime.threads) // (8 * runtime.threads) // _LINE_WORDS * _LINE_WORDS
        self._memory = [
            Buffer(reserve_on(placement.nodes, (len(placement.masks), words), np.int64))
            for placement in self._execution.placements
        ]
        for each in self._memory:
            each.array.fill(0x3F803F803F803F80)  # With zeros, AMX would draw less power and run at a higher clock.

    def read_bytes_per_s(self) -> float:
        """Returns the best read bandwidth over several access patterns."""
        return max(self._rate(probe, 0) for probe in _READS)

    def operations_per_s(self, kind: str) -> float:
        """Returns a peak arithmetic rate, counting a multiply-add as two operations."""
        return 2 * self._rate(_PEAKS[kind], _ROUNDS[kind])

    def _rate(self, probe: int, rounds: int) -> float:
        execution, module = self._execution, self._execution.module("matmul")
        calls = [
            Call(device, module, "probe", (memory, probe, rounds))
            for device, memory in zip(execution.shards, self._memory, strict=True)
        ]
        start = time.perf_counter()
        execution.run_chain(lambda chain: chain.then(calls))
        return sum(int(each.array[:, 0].sum()) for each in self._memory) / (time.perf_counter() - start)
