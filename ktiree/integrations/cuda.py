"""The CUDA driver calls that graph capture needs and torch does not offer."""

import ctypes
import functools
from typing import Any

import torch

from ktiree.errors import ArgumentError, Error

_RELAXED_CAPTURE, _PORTABLE = 2, 1


class Driver:
    """Calls the CUDA driver in the context that torch has made current. Streams are raw handles."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self._call("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
        return bool(status.value)

    def pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Allocates pinned memory. It is never freed, because we cannot tell when the graphs that use it are gone."""
        address, mode = ctypes.c_void_p(), ctypes.c_int(_RELAXED_CAPTURE)
        self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))  # Strict capture forbids allocating.
        try:
            self._call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(tensor.nbytes), _PORTABLE)
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        memory = (ctypes.c_char * tensor.nbytes).from_address(address.value or 0)
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    def copy(self, target: torch.Tensor, source: torch.Tensor, stream: int) -> None:
        """Copies asynchronously between contiguous tensors of the same size."""
        addresses = (ctypes.c_uint64(each.data_ptr()) for each in (target, source))
        self._call("cuMemcpyAsync", *addresses, ctypes.c_size_t(source.nbytes), ctypes.c_void_p(stream))

    def launch(self, function: Any, argument: Any, stream: int) -> None:
        """Enqueues a host function. The stream calls the C function with `argument`, and waits for it to return."""
        self._call("cuLaunchHostFunc", ctypes.c_void_p(stream), function, argument)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise Error(f"CUDA's {name} has failed with the error {status}")


@functools.cache
def driver_for(device: torch.device) -> Driver | None:
    """Returns the CUDA driver, or None for the CPU."""
    if device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"tensors must be on the CPU or on a CUDA device, not on {device}")
    return Driver("libcuda.so.1") if device.type == "cuda" else None
