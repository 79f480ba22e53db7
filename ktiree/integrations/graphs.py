"""Captures a layer's experts in a CUDA graph, as copies to and from pinned buffers with host functions between them.

The host functions come from libc, so CUDA's callback thread never runs Python or needs the GIL. Two `sem_post`s submit
a call, and a mutex lock waits for it. ktiree's own thread computes the call and then unlocks the mutex.
"""

import collections
import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ktiree.errors import Error
from ktiree.integrations.cuda import Driver
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array

# Takes x, ids, weights and a callback for the result. It may continue after the callback, but not read the inputs.
Compute = Callable[[Array, Array, Array, Callable[[Array], None]], None]

_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
_log = logging.getLogger("ktiree")


def _semaphore_or_mutex() -> Any:
    """Returns 64 zero bytes, which are both an empty semaphore and an unlocked mutex."""
    return (ctypes.c_int64 * 8)()


class _Buffers(NamedTuple):
    tensors: list[torch.Tensor]  # The three inputs, and the result.
    arrays: list[Array]


class CapturedCall:
    """One layer's call in one CUDA graph. It is never freed, because we cannot tell when the graph is gone."""

    def __init__(self, driver: Driver, stream: int, inputs: Sequence[torch.Tensor], compute: Compute) -> None:
        """Captures the submission. `compute` must be a bound method, and is referenced weakly."""
        self._driver, self._compute = driver, weakref.WeakMethod(compute)
        self._spare = _spare_buffers[tuple((each.shape, each.dtype) for each in inputs)]
        if self._spare:
            self._buffers = self._spare.pop()
        else:
            tensors = [driver.pinned_like(each) for each in (*inputs, inputs[0])]
            self._buffers = _Buffers(tensors, [arrays.as_array("a buffer", each) for each in tensors])
        # The stream waits on a mutex, since a signal would interrupt `sem_wait`. Any thread may unlock a plain mutex.
        self._is_due, self._is_busy = _semaphore_or_mutex(), _semaphore_or_mutex()
        _libc.sem_init(self._is_due, 0, 0)
        _libc.pthread_mutex_lock(self._is_busy)
        self.successor = self  # The call that followed this one in the last replay.
        doorbell = _replayer.add(self)
        for pinned, tensor in zip(self._buffers.tensors, inputs, strict=False):
            driver.copy(pinned, tensor.contiguous(), stream)
        for semaphore in (self._is_due, doorbell):
            driver.launch(_libc.sem_post, semaphore, stream)

    def capture_wait(self, device: torch.device, stream: int) -> torch.Tensor:
        """Captures the wait, and returns the tensor that each replay fills. Later layers then reuse the buffers."""
        pinned = self._buffers.tensors[-1]
        result = torch.empty(pinned.shape, dtype=pinned.dtype, device=device)
        self._driver.launch(_libc.pthread_mutex_lock, self._is_busy, stream)
        self._driver.copy(result, pinned, stream)
        self._spare.append(self._buffers)
        return result

    def take_if_due(self) -> bool:
        return not _libc_with_gil.sem_trywait(self._is_due)

    def run(self) -> None:
        """Runs the call. Errors are logged and give NaN, since no caller can catch them and the stream must go on."""
        x, ids, weights, out = self._buffers.arrays
        is_delivered = False

        def deliver(result: Any) -> None:
            nonlocal is_delivered
            out[...], is_delivered = result, True
            _libc_with_gil.pthread_mutex_unlock(self._is_busy)

        try:
            if (compute := self._compute()) is None:
                raise Error("the layer's wrapper has been deleted")
            compute(x, ids, weights, deliver)
        except BaseException:
            _log.exception("ktiree's experts have failed in a CUDA graph, whose result is NaN")
            if not is_delivered:
                deliver(np.nan)


class _Replayer:
    """The thread that computes the calls of all graphs. A call is marked as due before the doorbell is posted."""

    def __init__(self) -> None:
        self._calls: list[CapturedCall] = []
        self._doorbell = _semaphore_or_mutex()
        _libc.sem_init(self._doorbell, 0, 0)

    def add(self, call: CapturedCall) -> Any:
        """Registers a call, and returns the semaphore that wakes the thread."""
        self._calls.append(call)
        if self._calls[0] is call:
            threading.Thread(target=self._serve, name="ktiree-graphs", daemon=True).start()
        return self._doorbell

    def _serve(self) -> None:
        last = self._calls[0]
        while True:
            if _libc.sem_wait(self._doorbell):
                continue  # Interrupted by a signal.
            if not last.successor.take_if_due():
                last.successor = next(call for call in self._calls if call.take_if_due())
            last = last.successor
            last.run()


_replayer = _Replayer()
_spare_buffers = collections.defaultdict[tuple[Any, ...], list[_Buffers]](list)  # By the shapes and types of inputs.
