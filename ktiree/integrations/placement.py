"""Expert placement: which rank holds which experts, and which replica a route goes to."""

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array


class ExpertPlacement:
    """Each rank holds `width` experts, or one fewer. A replica's physical id is `rank * width + local index`."""

    def __init__(self, experts: int, ranks: int, redundant: int, loads: Array | None) -> None:
        """Gives the `redundant` replicas to the busiest experts, and then balances the load across the ranks."""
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
        # Greedy balancing in rounds: the least loaded rank takes the busiest remaining replica.
        totals, each = np.zeros(ranks), load / self._copies
        for expert in np.argsort(-each, kind="stable").tolist():
            order = sorted(range(ranks), key=lambda rank: (len(self.held[rank]), totals[rank]))
            for copy, rank in enumerate(order[: self._copies[expert]]):
                self._places[expert, copy] = rank * self.width + len(self.held[rank])
                self.held[rank].append(expert)
                totals[rank] += each[expert]
        self.loads = np.zeros(experts, np.int64)

    def route(self, ids: Array, random: np.random.Generator) -> Array:
        """Returns a random replica's physical id for each route, or -1 for an invalid id. Adds them to `loads`."""
        routed = (ids >= 0) & (ids < len(self._copies))
        experts, places = ids[routed], np.full(ids.shape, -1)
        self.loads += np.bincount(experts, minlength=len(self._copies))
        places[routed] = self._places[experts, random.integers(self._copies[experts])]
        return places
