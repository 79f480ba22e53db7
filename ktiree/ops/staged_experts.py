"""The short way through an expert layer, for the few tokens of a decoding step.

Copying those into buffers that stay costs less than lending new ones, and lets the calls be prepared once.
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


# Layers take turns under their runtime's lock, so they can share them.
_shared: "weakref.WeakValueDictionary[tuple[object, ...], _Buffers]" = weakref.WeakValueDictionary()


class StagedExperts:
    """For inputs of one shape and type. Use it under the runtime's lock."""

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
        """The result is valid until the lock is released."""
        own = self._buffers
        own.ids.array[...] = ids
        skip_masked(own.ids.array, mask)
        if earlier is None and min(own.unsigned_ids) >= self._experts:  # As when the GPU has all of a token's.
            self._execution.shards[0].start()  # It raises if the runtime is closed.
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


def skip_masked(ids: Array, mask: Array | None) -> None:
    if mask is not None:
        ids[mask.take(ids, mode="clip").astype(bool, copy=False)] = -1
