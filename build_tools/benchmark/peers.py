"""Runs another engine in a process of its own, so that its threads and preloads cannot touch ours."""

import importlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

from build_tools.benchmark.interleaving import turn

_engine: Any = None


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
