"""Measures the machine's bandwidth, arithmetic rates and latencies with the probes of `ukernels/ops/limits.h`."""

import time

import numpy as np

import ktiree
from ktiree.runtime.buffers import Buffer, reserve
from ktiree.runtime.numa import copy_on
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import available_memory
from ktiree.weights.placement import shares_of

_READS = range(4)
_PEAKS = {"bytes": 4, "floats": 5, "byte_tiles": 6, "bf16_tiles": 7}
_ROUNDS = {"bytes": 10**7, "floats": 10**7, "byte_tiles": 10**6, "bf16_tiles": 10**6}
_READ_SHORT_RUNS, _PASS_LINE = 8, 9
_SHORT_RUN_BYTES, _LONG_RUN_BYTES, _PASSING_MICROSECONDS = 2**14, 2**22, 20_000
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
        self._memory = Buffer(reserve((runtime.threads, words), np.int64, huge_pages=True))
        ones = np.array(0x3F803F803F803F80)  # With zeros, AMX would draw less power and run at a higher clock.
        shards = self._execution.placements
        for shard, (first, end) in zip(shards, shares_of(runtime.threads, len(shards)), strict=True):
            own = self._memory.array[first:end].reshape(-1)
            copy_on(shard, [own], [np.broadcast_to(ones, own.shape)])

    def read_bytes_per_s(self) -> float:
        """Returns the best read bandwidth over several access patterns."""
        return max(self._rate(probe, 0) for probe in _READS)

    def operations_per_s(self, kind: str) -> float:
        """Returns a peak arithmetic rate, counting a multiply-add as two operations."""
        return 2 * self._rate(_PEAKS[kind], _ROUNDS[kind])

    def run_start_seconds(self) -> float:
        """Returns the time that a worker loses whenever it jumps to other memory."""
        longest = min(_LONG_RUN_BYTES, self._memory.array[0].nbytes)
        short, long = (self._rate(_READ_SHORT_RUNS, size) for size in (_SHORT_RUN_BYTES, longest))
        return max(len(self._memory.array) * _SHORT_RUN_BYTES * (1 / short - 1 / long), 0)

    def transfer_seconds(self) -> float:
        """Returns the time in which a cache line passes between the first worker and the last."""
        return 1 / self._rate(_PASS_LINE, _PASSING_MICROSECONDS)

    def _rate(self, probe: int, rounds: int) -> float:
        start = time.perf_counter()
        self._execution.call("matmul", "probe", self._memory, probe, rounds)
        return max(int(self._memory.array[:, 0].sum()), 1) / (time.perf_counter() - start)
