"""Puts a layer's experts into a CUDA graph: copies to and from pinned buffers, and host functions between them.

The host functions are the C library's own, so the stream's thread never needs the GIL and never runs Python. Two posts
to semaphores submit a call, and locking a mutex waits for it. A thread of ours computes it, and unlocks the mutex.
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

# It takes x, ids and weights, and a function for the result. After calling that it may go on, but not read them.
Compute = Callable[[Array, Array, Array, Callable[[Array], None]], None]

_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
_log = logging.getLogger("ktiree")


def _semaphore_or_mutex() -> Any:
    """Zeros are an empty semaphore and an unlocked mutex alike, and 64 bytes hold either."""
    return (ctypes.c_int64 * 8)()


class _Buffers(NamedTuple):
    tensors: list[torch.Tensor]  # The three inputs, and the result.
    arrays: list[Array]


class CapturedCall:
    """One layer's place in one graph. It is kept for good, since nothing tells when a graph has gone."""

    def __init__(self, driver: Driver, stream: int, inputs: Sequence[torch.Tensor], compute: Compute) -> None:
        """Captures the submission. `compute` is a method, whose object is not kept alive."""
        self._driver, self._compute = driver, weakref.WeakMethod(compute)
        self._spare = _spare_buffers[tuple((each.shape, each.dtype) for each in inputs)]
        if self._spare:
            self._buffers = self._spare.pop()
        else:
            tensors = [driver.pinned_like(each) for each in (*inputs, inputs[0])]
            self._buffers = _Buffers(tensors, [arrays.as_array("a buffer", each) for each in tensors])
        # A signal would end a wait for a semaphore early. Linux's plain mutexes let any thread unlock them.
        self._is_due, self._is_busy = _semaphore_or_mutex(), _semaphore_or_mutex()
        _libc.sem_init(self._is_due, 0, 0)
        _libc.pthread_mutex_lock(self._is_busy)
        self.successor = self  # The one that came due after it the last time.
        doorbell = _replayer.add(self)
        for pinned, tensor in zip(self._buffers.tensors, inputs, strict=False):
            driver.copy(pinned, tensor.contiguous(), stream)
        for semaphore in (self._is_due, doorbell):
            driver.launch(_libc.sem_post, semaphore, stream)

    def capture_wait(self, device: torch.device, stream: int) -> torch.Tensor:
        """Gives the tensor that each replay leaves the result in. Later layers then reuse the buffers."""
        pinned = self._buffers.tensors[-1]
        result = torch.empty(pinned.shape, dtype=pinned.dtype, device=device)
        self._driver.launch(_libc.pthread_mutex_lock, self._is_busy, stream)
        self._driver.copy(result, pinned, stream)
        self._spare.append(self._buffers)
        return result

    def take_if_due(self) -> bool:
        return not _libc_with_gil.sem_trywait(self._is_due)

    def run(self) -> None:
        """Nobody could catch an error, and the stream must go on. So a failure is logged, and gives NaN."""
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
    """The thread that computes for all graphs. A call is marked as due before the doorbell rings for it."""

    def __init__(self) -> None:
        self._calls: list[CapturedCall] = []
        self._doorbell = _semaphore_or_mutex()
        _libc.sem_init(self._doorbell, 0, 0)

    def add(self, call: CapturedCall) -> Any:
        """Gives the semaphore that wakes the thread."""
        self._calls.append(call)
        if self._calls[0] is call:
            threading.Thread(target=self._serve, name="ktiree-graphs", daemon=True).start()
        return self._doorbell

    def _serve(self) -> None:
        last = self._calls[0]
        while True:
            if _libc.sem_wait(self._doorbell):
                continue  # A signal has come.
            if not last.successor.take_if_due():
                last.successor = next(call for call in self._calls if call.take_if_due())
            last = last.successor
            last.run()


_replayer = _Replayer()
_spare_buffers = collections.defaultdict[tuple[Any, ...], list[_Buffers]](list)  # By the shapes and types of inputs.
