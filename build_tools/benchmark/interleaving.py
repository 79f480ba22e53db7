"""Contenders take turns, so that a machine's drift reaches them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_SHORTEST_TURN = 0.3  # Seconds.
_SETTLE_SECONDS = 0.1  # kt-kernel's workers spin for 50 ms after a call.

Figures = dict[str, float]
Results = dict[str, Figures]
Contenders = dict[str, Callable[[], float]]


def turn(measure: Callable[..., float], *arguments: Any) -> float:
    """The median of measurements that follow each other closely, as calls do in a model."""
    start, figures = time.perf_counter(), [measure(*arguments)]
    while time.perf_counter() - start < _SHORTEST_TURN:
        figures.append(measure(*arguments))
    return statistics.median(figures)


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """Each contender's median, over rounds in which they take turns."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, take_turn in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(take_turn())
    return {name: statistics.median(values) for name, values in samples.items()}
