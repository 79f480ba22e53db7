"""Times the loading of Kimi-K2's int4 experts from the page cache, and of each GGUF type from memory."""

import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import ktiree
from build_tools.benchmark.formats import random_matrix
from build_tools.benchmark.interleaving import Results
from ktiree.measuring.workloads import KIMI, QWEN
from ktiree.runtime.buffers import Array
from ktiree.weights.gguf_blocks import BLOCKS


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
        checkpoint = Repacking(Path(folder), runtime)
        # Back to back, so that a virtual machine does not return the freed memory to its host in between.
        rates = (checkpoint.bytes_per_s() for _ in range(2 * rounds))
        results = {"repacking kimi int4": {"GB/s": statistics.median(rates) / 1e9}}
    for type in BLOCKS:
        rates = (_gguf_bytes_per_s(type, runtime) for _ in range(rounds))
        results[f"repacking {type}"] = {"GB/s": statistics.median(rates) / 1e9}
    return results


def _gguf_bytes_per_s(type: str, runtime: ktiree.Runtime) -> float:
    """Returns the import rate for a stack of Qwen3-30B's experts. Bytes below 64 never form an invalid scale."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    shape = QWEN.experts, QWEN.intermediate, QWEN.hidden // block_values * block_bytes
    data = np.tile(np.random.default_rng(0).integers(0, 64, shape[1:], np.uint8), (shape[0], 1, 1))
    start = time.perf_counter()
    ktiree.Weight.from_gguf(data, type, runtime=runtime)
    return data.nbytes / (time.perf_counter() - start)
