"""Builds `cuda.c`, and has tensors on the CPU pass for those of a GPU while its stream captures."""

import contextlib
import ctypes
import subprocess
import sys
from pathlib import Path
from unittest import mock

from ktiree.integrations import cuda, streams


class Stream:
    def __init__(self, folder):
        library = str(folder / "libcuda.so")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", "-shared", "-O1", "-s", source, "-o", library], check=True
        )
        self.driver, self._library, self._holding_gil = (
            cuda.Driver(library),
            ctypes.CDLL(library),
            ctypes.PyDLL(library),
        )
        self._library.stream_create.restype = self._library.capture_end.restype = ctypes.c_void_p
        self.cuda_stream = self._library.stream_create()
        self._pool = []  # Keeps the tensors that graphs copy, as torch's pool of a graph keeps their memory.
        self._pointer = ctypes.c_void_p(self.cuda_stream)

    def capture(self, work):
        """Gives the graph, and what `work` gives."""
        self._library.capture_begin(self._pointer)
        try:
            with (
                mock.patch.object(cuda, "driver_for", lambda device: self.driver),
                mock.patch.object(self.driver, "copy", wraps=self.driver.copy) as copies,
                mock.patch.object(streams, "on_stream", lambda *_: contextlib.nullcontext()),
            ):
                self._pool.append(copies)
                results = work()
        finally:
            graph = ctypes.c_void_p(self._library.capture_end(self._pointer))
        return graph, results

    def launch(self, graph):
        self._library.graph_launch(self._pointer, graph)

    def synchronize(self, *, holding_gil=False):
        (self._holding_gil if holding_gil else self._library).stream_synchronize(self._pointer)

    def signal(self, number):
        self._library.stream_signal(self._pointer, number)
