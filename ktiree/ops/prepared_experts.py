"""The fast path through an expert layer, for the few tokens of a decode step.

Copying the inputs into persistent buffers is cheaper than wrapping new arrays, and lets the calls be prepared once.
"""

import weakref

import numpy as np

from ktiree.ops.gated import GatedMLP, PartialSums
from ktiree.runtime.buffers import Array, Buffer, empty

MAX_TOKENS = 16


class _Buffers:
    def __init__(self, x: Array, ids: Array, parts: int) -> None:
        self.x, self.out = (Buffer(empty(x.shape, x.dtype)) for _ in range(2))
        self.ids, self.weights = (Buffer(empty(ids.shape, dtype)) for dtype in (np.int64, np.float32))
        self.unsigned_ids = self.ids.array.data.cast("B").cast("Q")
        self.parts = PartialSums(parts, *x.shape)


# Layers run one at a time under their runtime's lock, so they can share buffers.
_shared: "weakref.WeakValueDictionary[tuple[object, ...], _Buffers]" = weakref.WeakValueDictionary()


class PreparedExperts:
    """An expert layer's prepared calls for inputs of one shape and dtype. Use it under the runtime's lock."""

    def __init__(self, gated: GatedMLP, x: Array, ids: Array, *, incremental: bool) -> None:
        self._execution = execution = gated.execution
        self._experts = gated.packings[0].shape[0]
        key = execution, x.shape, x.dtype, ids.shape, gated.part_count
        self._buffers = own = _shared[key] = _shared.get(key) or _Buffers(x, ids, gated.part_count)
        self._whole = None
        if len(execution.shards) == 1 and not incremental:
            self._whole = gated.whole_call(own.x, own.ids, own.weights, own.out)
        else:
            self._parts = gated.part_calls(own.x, own.ids, own.weights, own.parts)
            # Waking a worker again would take longer than adding a few rows here.
            self._merge = gated.merge_call(own.parts, own.out, execution.inline, incremental=incremental)

    def __call__(self, x: Array, ids: Array, weights: Array, mask: Array | None, earlier: Array | None) -> Array:
        """Runs the layer. The result is valid only until the lock is released."""
        own = self._buffers
        own.ids.array[...] = ids
        mask_gpu_routes(own.ids.array, mask)
        if earlier is None and min(own.unsigned_ids) >= self._experts:  # For example, all routes go to the GPU.
            self._execution.shards[0].start()  # Raises if the runtime is closed.
            own.out.array.fill(0)
            return own.out.array
        own.x.array[...], own.weights.array[...] = x, weights
        if earlier is not None:
            own.out.array[...] = earlier
        if self._whole:
            self._whole.device.run(self._whole)
        else:
            self._execution.run_chain(lambda chain: chain.then(self._parts))
            self._merge.device.submit([], self._merge)
            self._merge.device.finish()
        return own.out.array


def mask_gpu_routes(ids: Array, mask: Array | None) -> None:
    if mask is not None:
        ids[mask.take(ids, mode="clip").astype(bool, copy=False)] = -1
