"""Moves tensors between a GPU and the CPU in the order of a CUDA stream. Tensors on the CPU are only copied."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ktiree.errors import ArgumentError


def fetch(tensors: Sequence[torch.Tensor], stream: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Begins copies on the CPU, after the stream's earlier work. The function waits until they are complete."""
    device = tensors[0].device
    if device.type == "cpu":
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors], lambda: None
    with _on(device, stream):
        copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor.detach(), non_blocking=True)
        (copied := torch.cuda.Event()).record()
    return copies, copied.synchronize


def deliver(result: torch.Tensor, device: torch.device, stream: Any) -> torch.Tensor:
    """The stream's later work sees the result."""
    if device.type == "cpu":
        return result
    with _on(device, stream):
        return result.pin_memory().to(device, non_blocking=True)


@contextlib.contextmanager
def _on(device: torch.device, stream: Any) -> Any:
    """`stream` is a torch stream or its handle. Nothing, or 0, means the current one."""
    if device.type != "cuda":
        raise ArgumentError(f"tensors must be on the CPU or on a CUDA device, not on {device}")
    if isinstance(stream, int) and stream not in (0, torch.cuda.current_stream(device).cuda_stream):
        stream = torch.cuda.ExternalStream(stream, device)
    with torch.cuda.device(device), torch.cuda.stream(None if isinstance(stream, int) else stream):
        if torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "ktiree's experts cannot be captured in a CUDA graph; in SGLang, pass --disable-cuda-graph"
            )
        yield
