"""Memory that stays on given NUMA nodes."""

import contextlib
import ctypes
import os
import platform
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from ktiree.runtime.buffers import Array, reserve
from ktiree.runtime.topology import Placement

_MBIND = {"x86_64": 237, "aarch64": 235}
_BIND, _INTERLEAVE = 2, 3
_refused = False


def reserve_on(nodes: Sequence[int], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Zeros whose pages will be on one node, or spread over several. With none, they go where they are touched."""
    global _refused
    array = reserve(shape, dtype, huge_pages=True)
    if nodes and not _refused and (error := _bind(array, nodes)):
        _refused = True
        warnings.warn(
            f"Linux refuses to bind memory to a node ({os.strerror(error)}), so it is placed by first touch; "
            "in a container, add the capability SYS_NICE",
            stacklevel=2,
        )
    return array


def copy_to(placement: Placement, arrays: Sequence[Array]) -> list[Array]:
    """Copies them into new memory on the placement's nodes."""
    copies = [reserve_on(placement.nodes, array.shape, array.dtype) for array in arrays]
    copy_on(placement, copies, arrays)
    return copies


def copy_on(placement: Placement, copies: Sequence[Array], arrays: Sequence[Array]) -> None:
    """Fills `copies` from the placement's own CPUs, which places new pages rightly even if binding is refused."""

    def move_here() -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, placement.cpus)

    threads = min(len(placement.masks), 16)
    with ThreadPoolExecutor(threads, initializer=move_here) as pool:
        for copy, array in zip(copies, arrays, strict=True):
            list(pool.map(np.copyto, np.array_split(copy, threads), np.array_split(array, threads)))


def _bind(array: Array, nodes: Sequence[int]) -> int:
    """Returns an errno, or 0."""
    bits = 64 * (max(nodes) // 64 + 1)
    mask = sum(1 << node for node in nodes).to_bytes(bits // 8, "little")
    policy = _BIND if len(nodes) == 1 else _INTERLEAVE
    numbers = map(ctypes.c_long, (_MBIND[platform.machine()], array.ctypes.data, array.nbytes, policy))
    failed = ctypes.CDLL(None, use_errno=True).syscall(*numbers, mask, ctypes.c_long(bits + 1), ctypes.c_long(0))
    return ctypes.get_errno() if failed else 0
