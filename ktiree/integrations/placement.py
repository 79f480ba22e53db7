"""Which rank holds which experts, and which copy of an expert a route goes to."""

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array


class ExpertPlacement:
    """Every rank has `width` slots, of which the last may be empty. A place is `rank * width + slot`."""

    def __init__(self, experts: int, ranks: int, redundant: int, loads: Array | None) -> None:
        """The busiest experts get the `redundant` copies, and the load is then spread as evenly as slots allow."""
        if not ranks <= experts + redundant <= experts * ranks:
            raise ArgumentError(
                f"{ranks} ranks cannot each hold some of {experts} experts and {redundant} redundant ones, each once"
            )
        if loads is not None and (loads.shape != (experts,) or not (loads >= 0).all()):
            raise ArgumentError(f"loads must hold a count for each of the {experts} experts of a layer")
        load = np.ones(experts) if loads is None else loads + 1.0
        self._copies = np.ones(experts, np.int64)
        for _ in range(redundant):
            self._copies[np.argmax(np.where(self._copies < ranks, load / self._copies, 0))] += 1

        self.width = -(-(experts + redundant) // ranks)
        self.held: list[list[int]] = [[] for _ in range(ranks)]
        self._places = np.zeros((experts, self._copies.max()), np.int64)
        # In rounds, in each of which the least loaded rank takes the busiest copy that is left.
        totals, each = np.zeros(ranks), load / self._copies
        for expert in np.argsort(-each, kind="stable").tolist():
            order = sorted(range(ranks), key=lambda rank: (len(self.held[rank]), totals[rank]))
            for copy, rank in enumerate(order[: self._copies[expert]]):
                self._places[expert, copy] = rank * self.width + len(self.held[rank])
                self.held[rank].append(expert)
                totals[rank] += each[expert]
        self.loads = np.zeros(experts, np.int64)

    def route(self, ids: Array, random: np.random.Generator) -> Array:
        """The place for each route, or -1. It also counts them."""
        routed = (ids >= 0) & (ids < len(self._copies))
        experts, places = ids[routed], np.full(ids.shape, -1)
        self.loads += np.bincount(experts, minlength=len(self._copies))
        places[routed] = self._places[experts, random.integers(self._copies[experts])]
        return places
