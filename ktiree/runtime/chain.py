"""Calls on several devices, ordered by fences so that Python waits only once, at the end."""

import ctypes
from collections.abc import Iterable, Sequence

from ktiree.runtime.device import Call, Device, Timepoint

_current_cpu = ctypes.PyDLL(None).sched_getcpu


class Chain:
    """Queues groups of concurrent calls. Get a chain from `ExecutionContext.run_chain`."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._last: list[Timepoint] = []

    def then(self, calls: Iterable[Call]) -> None:
        """Queues calls that run concurrently, each on its own device, after all calls queued before."""
        # A worker that wakes on this thread's CPU may preempt this thread, so its device is submitted to last.
        cpu = _current_cpu()
        in_turn = sorted(calls, key=lambda call: cpu in call.device.cpus)
        self._last = [call.device.submit(self._last, call) for call in in_turn]

    def wait(self) -> None:
        for device in self._devices:
            device.finish()
        self._last = []
