"""Calls on several devices that follow each other by fences, so that Python waits only at the end."""

import ctypes
from collections.abc import Iterable, Sequence

from ktiree.runtime.device import Call, Device, Timepoint

_current_cpu = ctypes.PyDLL(None).sched_getcpu


class Chain:
    """Queues calls in rounds. `ExecutionContext.run_chain` makes one."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._last: list[Timepoint] = []

    def then(self, calls: Iterable[Call]) -> None:
        """These run at once, each on a device of its own, after all earlier ones."""
        # A worker that wakes on this thread's CPU may take it over, so that one is woken last.
        cpu = _current_cpu()
        in_turn = sorted(calls, key=lambda call: cpu in call.device.cpus)
        self._last = [call.device.submit(self._last, call) for call in in_turn]

    def wait(self) -> None:
        for device in self._devices:
            device.finish()
        self._last = []
