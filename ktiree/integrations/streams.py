"""Copies tensors between a GPU and the CPU in CUDA stream order, outside of graph capture."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def fetch(tensors: Sequence[torch.Tensor], stream: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Starts copies to the CPU after the stream's earlier work. Returns them and a function that waits for them."""
    with on_stream(tensors[0].device, stream):
        copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor.detach(), non_blocking=True)
        (copied := torch.cuda.Event()).record()
    return copies, copied.synchronize


def deliver(result: torch.Tensor, device: torch.device, stream: Any) -> torch.Tensor:
    """Copies the result to the device, ahead of the stream's later work."""
    with on_stream(device, stream):
        return result.pin_memory().to(device, non_blocking=True)


def handle_of(device: torch.device, stream: Any) -> int:
    """Returns the raw handle of a torch stream or handle. None or 0 means the current stream."""
    stream = stream or torch.cuda.current_stream(device)
    return stream if isinstance(stream, int) else int(stream.cuda_stream)


@contextlib.contextmanager
def on_stream(device: torch.device, stream: Any) -> Iterator[None]:
    handle = handle_of(device, stream)
    is_current = handle == torch.cuda.current_stream(device).cuda_stream
    with (
        torch.cuda.device(device),
        torch.cuda.stream(None if is_current else torch.cuda.ExternalStream(handle, device)),
    ):
        yield
