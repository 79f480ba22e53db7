"""Allocates memory on given NUMA nodes."""

import contextlib
import ctypes
import os
import platform
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.topology import Placement

_MBIND = {"x86_64": 237, "aarch64": 235}
_BIND, _INTERLEAVE, _LOCAL = 2, 3, 4
_refused = False


def reserve_on(nodes: Sequence[int], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Returns zeros that are bound to one node or interleaved over several. With no nodes, first touch decides."""
    global _refused
    array = reserve(shape, dtype, huge_pages=True)
    if nodes and not _refused and (error := _bind(array, _BIND if len(nodes) == 1 else _INTERLEAVE, nodes)):
        _refused = True
        warnings.warn(
            f"Linux refuses to bind memory to a node ({os.strerror(error)}), so it is placed by first touch; "
            "in a container, add the capability SYS_NICE",
            stacklevel=2,
        )
    return array


def reserve_first_touch(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Returns zeros whose small pages are placed on the node that first writes them.

    Binding each range would need a mapping of its own, and a large model would exceed Linux's limit on mappings.
    """
    array = reserve(shape, dtype, huge_pages=False)
    _bind(array, _LOCAL, ())  # Where permitted, this keeps Linux from migrating the pages later.
    return array


@contextlib.contextmanager
def running_on(placement: Placement) -> Iterator[None]:
    """Moves this thread to the placement's CPUs, so that the pages it touches first are on their node."""
    before = os.sched_getaffinity(0)
    try:
        _move_to(placement.cpus)
        yield
    finally:
        _move_to(before)


def copy_on(placement: Placement, copies: Sequence[Array], arrays: Sequence[Array]) -> None:
    """Copies `arrays` into `copies` on the placement's CPUs, so first touch places pages if binding is refused."""
    threads = min(len(placement.masks), 16)
    with ThreadPoolExecutor(threads, initializer=_move_to, initargs=(placement.cpus,)) as pool:
        for copy, array in zip(copies, arrays, strict=True):
            list(pool.map(np.copyto, np.array_split(copy, threads), np.array_split(array, threads)))


def _move_to(cpus: Collection[int]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)


def _bind(array: Array, policy: int, nodes: Sequence[int]) -> int:
    """Calls `mbind`, and returns its errno, or 0 on success."""
    bits = 64 * (max(nodes, default=0) // 64 + 1)
    mask = sum(1 << node for node in nodes).to_bytes(bits // 8, "little")
    numbers = map(ctypes.c_long, (_MBIND[platform.machine()], array.ctypes.data, array.nbytes, policy))
    failed = ctypes.CDLL(None, use_errno=True).syscall(*numbers, mask, ctypes.c_long(bits + 1), ctypes.c_long(0))
    return ctypes.get_errno() if failed else 0
