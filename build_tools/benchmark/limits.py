"""The machine's read bandwidth and its peaks."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from build_tools.benchmark.interleaving import Contenders, turn
from build_tools.benchmark.native import build_library
from ktiree.runtime.buffers import reserve

_BYTES = 2**30


class Limits:
    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        self._library = ctypes.CDLL(str(build_library("limits")))
        self._library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
        for multiply in (self._library.multiply_bytes, self._library.multiply_floats):
            multiply.argtypes, multiply.restype = [ctypes.c_uint64], ctypes.c_uint64
        self._memory = reserve((threads, _BYTES // threads // 64, 64), np.uint8, huge_pages=True)
        self._memory.fill(1)

    def contenders(self, peak: str | None = None) -> Contenders:
        """The bandwidth, and the `peak` on "bytes" or "floats"."""
        peaks: Contenders = {"peak GOP/s": lambda: turn(self.operations_per_s, peak) / 1e9} if peak else {}
        return {"read GB/s": lambda: turn(self.read_bytes_per_s) / 1e9, **peaks}

    def read_bytes_per_s(self) -> float:
        """The best of several access patterns."""

        def read(streams: int, prefetches: bool, thread: int) -> int:
            part = self._memory[thread]
            self._library.read_memory(part.ctypes.data, len(part), streams, prefetches)
            return int(part.nbytes)

        return max(self._rate(functools.partial(read, *each)) for each in itertools.product((1, 2), (False, True)))

    def operations_per_s(self, kind: str = "bytes") -> float:
        """A multiplication and its addition count as two."""
        return 2 * self._rate(lambda thread: getattr(self._library, f"multiply_{kind}")(2 * 10**7))

    def _rate(self, work: Callable[[int], int]) -> float:
        start = time.perf_counter()
        done = sum(self._pool.map(work, range(self._threads)))
        return done / (time.perf_counter() - start)
