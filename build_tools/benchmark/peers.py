"""Runs another engine in a process of its own, so that its threads and preloads cannot touch ours."""

import importlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

_SHORTEST_TURN = 0.3  # Seconds.
_engine: Any = None


def turn(measure: Callable[..., float], *arguments: Any) -> float:
    """The median of measurements that follow each other closely, as calls do in a model."""
    start, figures = time.perf_counter(), [measure(*arguments)]
    while time.perf_counter() - start < _SHORTEST_TURN:
        figures.append(measure(*arguments))
    return statistics.median(figures)


class Peer:
    def __init__(self, class_path: str, *arguments: Any, environment: dict[str, str] | None = None) -> None:
        with mock.patch.dict(os.environ, environment or {}):
            self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._process.submit(os.getpid).result()
        try:
            self._process.submit(_start, class_path, arguments).result()
        except Exception:
            self.close()
            raise

    def turn(self, method: str, *arguments: Any) -> float:
        return self._process.submit(_turn, method, arguments).result()

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)  # kt-kernel's threads do not end by themselves.
        self._process.shutdown()


def _start(class_path: str, arguments: tuple[Any, ...]) -> None:
    global _engine
    os.dup2(2, 1)  # Standard output is for the results.
    module, _, name = class_path.rpartition(".")
    _engine = getattr(importlib.import_module(f"{__package__}.{module}"), name)(*arguments)


def _turn(method: str, arguments: tuple[Any, ...]) -> float:
    return turn(getattr(_engine, method), *arguments)
