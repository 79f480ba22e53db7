"""Allocates memory on given NUMA nodes."""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.topology import Placement

_MBIND, _SET_MEMPOLICY = {"x86_64": 237, "aarch64": 235}, {"x86_64": 238, "aarch64": 237}
_BIND, _INTERLEAVE, _LOCAL = 2, 3, 4
_HUGE_PAGE = 2**21
_refused = False


def reserve_on(nodes: Sequence[int], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Returns zeros that are bound to one node or interleaved over several. With no nodes, first touch decides."""
    array = reserve(shape, dtype, huge_pages=True)
    if nodes:
        _warn_of_refusal(_bind(array, _BIND if len(nodes) == 1 else _INTERLEAVE, nodes))
    return array


def reserve_first_touch(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Returns zeros whose small pages are placed on the node that first writes them.

    Binding each range would need a mapping of its own, and a large model would exceed Linux's limit on mappings.
    """
    array = reserve(shape, dtype, huge_pages=False)
    keep_in_place(array)
    return array


def prefer_huge_pages(part: Array) -> None:
    """Asks for the huge pages that lie wholly within a contiguous part of a mapping, if it has room for a few."""
    first, end = part.ctypes.data // _HUGE_PAGE + 1, (part.ctypes.data + part.nbytes) // _HUGE_PAGE
    if end - first >= 2:  # Each such range is a mapping of its own, and Linux limits their number.
        span = map(ctypes.c_size_t, (first * _HUGE_PAGE, (end - first) * _HUGE_PAGE))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def keep_in_place(array: Array) -> None:
    """Keeps Linux from migrating an array's pages between nodes, where it permits that."""
    _bind(array, _LOCAL, ())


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
    """Copies `arrays` into `copies`. New pages that have no policy of their own go to the placement's nodes."""

    def settle() -> None:
        _move_to(placement.cpus)  # First touch places the pages if binding is refused.
        # Unless it is bound, a thread takes another node's free pages before its own node's page cache.
        errors.append(_call_with_nodes(_SET_MEMPOLICY, [_BIND], placement.nodes))

    threads, errors = min(len(placement.masks), 16), list[int]()
    with ThreadPoolExecutor(threads, initializer=settle) as pool:
        for copy, array in zip(copies, arrays, strict=True):
            list(pool.map(np.copyto, np.array_split(copy, threads), np.array_split(array, threads)))
    _warn_of_refusal(max(errors, default=0))


def _warn_of_refusal(error: int) -> None:
    """Warns of the first errno that binding gives."""
    global _refused
    if error and not _refused:
        _refused = True
        advice = "; in a container, add the capability SYS_NICE" if error == errno.EPERM else ""
        warnings.warn(
            f"Linux refuses to bind memory to a node ({os.strerror(error)}), so it is placed by first touch{advice}",
            stacklevel=3,
        )


def _move_to(cpus: Collection[int]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)


def _bind(array: Array, policy: int, nodes: Sequence[int]) -> int:
    """Calls `mbind`, and returns its errno, or 0 on success."""
    return _call_with_nodes(_MBIND, [array.ctypes.data, array.nbytes, policy], nodes)


def _call_with_nodes(call: Mapping[str, int], arguments: Sequence[int], nodes: Sequence[int]) -> int:
    """Makes a system call whose `arguments` are followed by a mask of nodes. Returns its errno, or 0 on success."""
    bits = 64 * (max(nodes, default=0) // 64 + 1)
    mask = sum(1 << node for node in nodes).to_bytes(bits // 8, "little")
    numbers = map(ctypes.c_long, (call[platform.machine()], *arguments))
    failed = ctypes.CDLL(None, use_errno=True).syscall(*numbers, mask, ctypes.c_long(bits + 1), ctypes.c_long(0))
    return ctypes.get_errno() if failed else 0
