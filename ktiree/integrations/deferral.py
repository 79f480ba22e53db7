"""kt-kernel's deferred experts: a layer's lightest routes run behind it, and are added to the next layer's result."""

from collections.abc import Callable

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.moe import MoE, computed
from ktiree.runtime.buffers import Array
from ktiree.runtime.process import new_lock


class Deferral:
    """Holds what one layer has deferred. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = new_lock()  # By it, the next layer waits for the deferred experts.
        self._outcome: Array | Exception | None = None

    def run(
        self,
        moe: MoE,
        inputs: tuple[Array, Array, Array],
        earlier: Array | None,
        protected: int | None,
        deliver: Callable[[Array], None],
    ) -> None:
        """Delivers the immediate experts' sum with `earlier`, and then computes any others."""
        x, ids, weights = inputs
        if earlier is not None and (earlier.shape, earlier.dtype) != (x.shape, x.dtype):
            raise ArgumentError(
                f"the layer before deferred {len(earlier)} tokens of {earlier.dtype}, "
                f"and this one was given {len(x)} of {x.dtype}"
            )
        if protected is None:
            deliver(computed(moe, x, ids, weights, earlier))
            return
        now, later = parted(ids, weights, protected)
        x, weights = x.copy(), weights.copy()  # A graph's next layer writes over them.
        with self._lock:
            self._outcome = None
            deliver(computed(moe, x, now, weights, earlier))
            try:
                self._outcome = computed(moe, x, later, weights)
            except Exception as error:
                self._outcome = error

    def take(self) -> Array | None:
        """Gives the deferred experts' sum once, or raises what they failed with."""
        with self._lock:
            outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def parted(ids: Array, weights: Array, protected: int) -> tuple[Array, Array]:
    """The immediate ids and the deferred ones, each with -1 in the others' places."""
    ids = ids.astype(np.int64)
    heaviest = np.argsort(-weights.astype(np.float64), axis=-1, kind="stable")[:, : max(protected, 0)]
    is_immediate = np.isin(ids, np.take_along_axis(ids, heaviest, -1))
    return np.where(is_immediate, ids, -1), np.where(is_immediate, -1, ids)
