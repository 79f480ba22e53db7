"""The fast path through an expert layer, for the few tokens of a decode step.

Copying the inputs into persistent buffers is cheaper than wrapping new arrays, and lets the call be prepared once.
"""

import weakref

import numpy as np

from ktiree.ops.gated import GatedMLP
from ktiree.runtime.buffers import Array, Buffer, empty

MAX_TOKENS = 16


class _Buffers:
    def __init__(self, x: Array, ids: Array) -> None:
        self.x, self.earlier, self.out = (Buffer(empty(x.shape, x.dtype)) for _ in range(3))
        self.ids, self.weights = (Buffer(empty(ids.shape, dtype)) for dtype in (np.int64, np.float32))
        self.unsigned_ids = self.ids.array.data.cast("B").cast("Q")


# Calls that wait run one at a time under their runtime's lock, so they can share buffers.
_shared: "weakref.WeakValueDictionary[tuple[object, ...], _Buffers]" = weakref.WeakValueDictionary()


class PreparedExperts:
    """An expert layer's prepared call for inputs of one shape and dtype. Use it under the runtime's lock."""

    def __init__(self, gated: GatedMLP, x: Array, ids: Array, *, incremental: bool, waits: bool) -> None:
        self._experts, self._waits = gated.packings[0].shape[0], waits
        key = gated.execution, x.shape, x.dtype, ids.shape
        self._buffers = own = (_shared.get(key) if waits else None) or _Buffers(x, ids)
        if waits:
            _shared[key] = own
        earlier = own.earlier if incremental else None
        self._call = gated.call(own.x, own.ids, own.weights, own.out, earlier=earlier, waits=waits)

    def start(self, x: Array, ids: Array, weights: Array, mask: Array | None, earlier: Array | None) -> None:
        """Starts the layer. If this call `waits`, get its result before the lock is released."""
        own, device = self._buffers, self._call.device
        if not self._waits:
            device.finish()  # The last call may still be reading the buffers.
        own.ids.array[...] = ids
        mask_gpu_routes(own.ids.array, mask)
        if earlier is None and min(own.unsigned_ids) >= self._experts:  # For example, all routes go to the GPU.
            device.start()  # Raises if the runtime is closed.
            own.out.array.fill(0)
            return
        own.x.array[...], own.weights.array[...] = x, weights
        if earlier is not None:
            own.earlier.array[...] = earlier
        if self._waits:
            device.run(self._call)
        else:
            device.submit(self._call)

    def result(self) -> Array:
        """Returns the result, which the next call overwrites."""
        if not self._waits:
            self._call.device.finish()
        return self._buffers.out.array


def mask_gpu_routes(ids: Array, mask: Array | None) -> None:
    if mask is not None:
        np.putmask(ids, mask.take(ids, mode="clip"), -1)
