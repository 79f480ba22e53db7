"""Aligned memory that IREE uses without a copy."""

import contextlib
import ctypes
import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ktiree.errors import Error
from ktiree.runtime.process import never_destroy

Array = NDArray[Any]

ALIGNMENT = 64  # Compiled modules assume this, and IREE does not check it.
FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}

_MAP_NORESERVE = 0x4000
_ELEMENT_TYPES = {
    FLOAT_TYPES["f32"]: rt.HalElementType.FLOAT_32,
    FLOAT_TYPES["f16"]: rt.HalElementType.FLOAT_16,
    FLOAT_TYPES["bf16"]: rt.HalElementType.BFLOAT_16,
    np.dtype(np.float64): rt.HalElementType.FLOAT_64,
    np.dtype(bool): rt.HalElementType.BOOL_8,
    **{
        np.dtype(f"{sign}int{bits}"): getattr(rt.HalElementType, f"INT_{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
_MEMORY_TYPE, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)


class ReservationError(Error):
    """Linux refused to reserve the address space, because of a ulimit or because overcommit is off."""


class Buffer:
    """An aligned array and IREE's view of it. Keep the `Buffer` alive, since the view does not own the memory."""

    __slots__ = ("array", "view")

    def __init__(self, array: Array) -> None:
        """Wraps `array` if it is aligned and contiguous, and otherwise wraps a copy."""
        if not array.flags.c_contiguous or (address := _address(array)) % ALIGNMENT:
            address = _address(array := aligned(array))
        self.array = array
        # DLPack's deleter needs the GIL on a worker thread, which can deadlock a device that is closing.
        # Importing by address avoids that, and also accepts read-only arrays.
        memory = (ctypes.c_char * array.nbytes).from_address(address)
        imported = _allocator().import_host_allocation(memory, _MEMORY_TYPE, _USAGE)
        self.view = rt.HalBufferView(imported, array.shape, _ELEMENT_TYPES[array.dtype])


class ReusableBuffer:
    """A buffer for a small argument that changes with every call. Refilling is cheaper than wrapping a new array."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._buffer = Buffer(empty((1,), dtype))

    def with_shape(self, shape: tuple[int, ...]) -> Buffer:
        """Returns the last buffer if it has this shape, and otherwise a new one, for the caller to fill."""
        if self._buffer.array.shape != shape:
            self._buffer = Buffer(empty(shape, self._buffer.array.dtype))
        return self._buffer

    def holding(self, values: Array) -> Buffer:
        np.copyto(self.with_shape(values.shape).array, values, casting="unsafe")
        return self._buffer


def is_aligned(array: Array) -> bool:
    return bool(array.flags.c_contiguous and _address(array) % ALIGNMENT == 0)


def aligned(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns `array` if it is aligned, contiguous and of `dtype`, and otherwise a copy that is."""
    dtype = array.dtype if dtype is None else dtype
    if array.dtype == dtype and is_aligned(array):
        return array
    copy = empty(array.shape, dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


def empty(shape: Sequence[int], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % ALIGNMENT)


def reserve(shape: Sequence[int], dtype: DTypeLike, *, huge_pages: bool) -> Array:
    """Returns zeros whose pages are allocated only when they are first touched."""
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise ReservationError(f"cannot reserve {size / 2**30:,.1f} GiB of memory: {error}") from None
    advise(memory, huge_pages=huge_pages)
    return np.ndarray(shape, dtype, memory)


def advise(memory: Any, *, huge_pages: bool, part: range | None = None) -> None:
    """Turns huge pages on or off for a memory mapping, or for the byte range `part` of it."""
    span = () if part is None else (part.start - part.start % mmap.PAGESIZE, len(part))
    with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE, *span)


def _address(array: Array) -> int:
    # Five times faster than `array.ctypes.data`. In NumPy's ABI, the pointer follows the object header.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


@functools.cache
def _allocator() -> rt.HalAllocator:
    # A buffer must not outlive its allocator, and any CPU device accepts another's buffers.
    device = rt.get_driver("local-sync").create_default_device()
    never_destroy(device)
    return device.allocator
