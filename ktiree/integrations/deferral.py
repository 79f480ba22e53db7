"""kt-kernel's expert deferral: a layer's lowest-weight routes run late, and are added to the next layer's output."""

from collections.abc import Callable

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.moe import MoE, computed
from ktiree.runtime.buffers import Array
from ktiree.runtime.process import new_lock


class Deferral:
    """Holds the result of one layer's deferred experts. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = new_lock()  # The next layer waits on this for the deferred experts.
        self._outcome: Array | Exception | None = None

    def run(
        self,
        moe: MoE,
        inputs: tuple[Array, Array, Array],
        earlier: Array | None,
        protected: int | None,
        deliver: Callable[[Array], None],
    ) -> None:
        """Delivers the immediate experts' output plus `earlier`, and then computes the deferred experts."""
        x, ids, weights = inputs
        if earlier is not None and (earlier.shape, earlier.dtype) != (x.shape, x.dtype):
            raise ArgumentError(
                f"the layer before deferred {len(earlier)} tokens of {earlier.dtype}, "
                f"and this one was given {len(x)} of {x.dtype}"
            )
        if protected is None:
            deliver(computed(moe, x, ids, weights, earlier))
            return
        now, later = split_deferred(ids, weights, protected)
        x, weights = x.copy(), weights.copy()  # In a CUDA graph, the next layer overwrites them.
        with self._lock:
            self._outcome = None
            deliver(computed(moe, x, now, weights, earlier))
            try:
                self._outcome = computed(moe, x, later, weights)
            except Exception as error:
                self._outcome = error

    def take(self) -> Array | None:
        """Returns and clears the deferred experts' output, or raises their error."""
        with self._lock:
            outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def split_deferred(ids: Array, weights: Array, protected: int) -> tuple[Array, Array]:
    """Splits ids into immediate and deferred ones. Each array has -1 where the other has the id."""
    ids = ids.astype(np.int64)
    heaviest = np.argsort(-weights.astype(np.float64), axis=-1, kind="stable")[:, : max(protected, 0)]
    is_immediate = np.isin(ids, np.take_along_axis(ids, heaviest, -1))
    return np.where(is_immediate, ids, -1), np.where(is_immediate, -1, ids)
