"""Loading a layer of Kimi-K2's int4 experts from a checkpoint in the page cache."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import ktiree
from build_tools.benchmark.formats import random_matrix
from build_tools.benchmark.interleaving import Results
from ktiree.cli.workloads import KIMI
from ktiree.runtime.buffers import Array


class Repacking:
    def __init__(self, folder: Path, runtime: ktiree.Runtime) -> None:
        self._file, self._runtime = folder / "model.safetensors", runtime
        tensors: dict[str, Array] = {}
        for name, shape in zip(("gate", "up", "down"), KIMI.projections, strict=True):
            codes, scales = random_matrix("int4", *shape)
            assert scales is not None
            for expert in range(KIMI.experts):
                stem = f"model.layers.0.mlp.experts.{expert}.{name}_proj"
                tensors |= {f"{stem}.weight_packed": codes.view(np.int32), f"{stem}.weight_scale": scales}
        safetensors.numpy.save_file(tensors, self._file)

    def bytes_per_s(self) -> float:
        start = time.perf_counter()
        ktiree.MoE.from_checkpoint(self._file, 0, runtime=self._runtime)
        return self._file.stat().st_size / (time.perf_counter() - start)


def repacking(runtime: ktiree.Runtime, rounds: int) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        work = Repacking(Path(folder), runtime)
        # In a row, so that a virtual machine does not hand the freed memory back to its host in between.
        return {"repacking kimi int4": {"GB/s": statistics.median(work.bytes_per_s() for _ in range(2 * rounds)) / 1e9}}
