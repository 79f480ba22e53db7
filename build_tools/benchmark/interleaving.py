"""Interleaves the contenders' measurements, so that drift in the machine's speed affects them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_MIN_TURN_SECONDS = 0.3  # Seconds.
_SETTLE_SECONDS = 0.1  # kt-kernel's workers spin for 50 ms after a call.

Figures = dict[str, float]
Results = dict[str, Figures]
Contenders = dict[str, Callable[[], float]]


def turn(measure: Callable[..., float], *arguments: Any) -> float:
    """Returns the median of back-to-back measurements, which is how a model makes its calls."""
    start, figures = time.perf_counter(), [measure(*arguments)]
    while time.perf_counter() - start < _MIN_TURN_SECONDS:
        figures.append(measure(*arguments))
    return statistics.median(figures)


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """Runs the contenders in interleaved rounds, and returns each one's median."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, take_turn in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(take_turn())
    return {name: statistics.median(values) for name, values in samples.items()}
