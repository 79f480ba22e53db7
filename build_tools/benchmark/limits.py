"""Measures the machine's read bandwidth and peak arithmetic rates alongside a benchmark's contenders."""

import ktiree
from build_tools.benchmark.interleaving import Contenders, turn
from ktiree.measuring import limits


class Limits(limits.Limits):
    def __init__(self, threads: int) -> None:
        super().__init__(ktiree.Runtime(threads=threads))

    def contenders(self, peak: str | None = None) -> Contenders:
        """Returns timers for the read bandwidth and, if `peak` is "bytes" or "floats", for that arithmetic peak."""
        kind = {"bytes": "byte_tiles", "floats": "bf16_tiles"}.get(peak or "") if "byte_tiles" in self.peaks else peak
        peaks: Contenders = {"peak GOP/s": lambda: turn(self.operations_per_s, kind) / 1e9} if peak else {}
        return {"read GB/s": lambda: turn(self.read_bytes_per_s) / 1e9, **peaks}
