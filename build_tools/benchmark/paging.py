"""Times a slice with memory for only half of it. Other processes take the rest of the machine's memory."""

import argparse
import contextlib
import functools
import mmap
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from ktiree.engine.memory_budget import MemoryBudget
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.slices import slice_file
from ktiree.runtime.topology import available_memory

_WARM_TOKENS, _TOKENS, _PROMPT_TOKENS = 40, 60, 1024
_BLOCK_BYTES = 2**24
_HOG = "import numpy, sys; taken = numpy.ones(int(sys.argv[1]), 'u1'); print(flush=True); input()"


def paging(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    file = slice_file("qwen3-30b", options.keep)
    load = functools.partial(
        ktiree.load, file, runtime=runtime, context=2048, cache_tokens=2048, step_tokens=_PROMPT_TOKENS, progress=False
    )
    tokens = np.random.default_rng(0).integers(1000, size=_PROMPT_TOKENS).tolist()
    with load() as model:
        weights, expected = Path(parts_of(model).weights_file or file), model.logits(tokens[:4])
    size, reads = weights.stat().st_size, {}

    def rate(*, reads_ahead: bool) -> float:
        with mock.patch.object(MemoryBudget, "is_paged", reads_ahead), warnings.catch_warnings(action="ignore"):
            model = load()
        with model:
            assert (model.logits(tokens[:4]) == expected).all()
            _decode(model, tokens[:_WARM_TOKENS])
            before, start = _bytes_read(), time.perf_counter()
            _decode(model, tokens[-_TOKENS:])
            seconds = time.perf_counter() - start
            if reads_ahead:
                reads["MB per token"], before = (_bytes_read() - before) / _TOKENS / 1e6, _bytes_read()
                workloads.prefill_rate(model, _PROMPT_TOKENS)
                reads["share of the weights read in a prefill"] = (_bytes_read() - before) / size
        return _TOKENS / seconds

    with _memory_for_half_of(weights):
        contenders = {
            "read ahead tokens/s": functools.partial(rate, reads_ahead=True),
            "page faults tokens/s": functools.partial(rate, reads_ahead=False),
            "disk GB/s": functools.partial(_disk_rate, weights),
        }
        figures = interleaved(contenders, options.rounds)
    ahead, faults, disk = figures.values()
    ratios = {"speedup": ahead / faults, "share of the disk's rate": ahead * reads["MB per token"] / 1e3 / disk}
    return {"qwen3-30b decode, paged": figures | reads | ratios}


def _decode(model: ktiree.Model, tokens: list[int]) -> None:
    """Runs a step for each token. A random model's own reply would soon repeat itself, and its experts."""
    for token in tokens:
        model.logits([token])


@contextlib.contextmanager
def _memory_for_half_of(file: Path) -> Iterator[None]:
    """Linux can spare more than it calls available, so memory is taken until half of the file stays cached."""
    with contextlib.ExitStack() as hogs:
        size = file.stat().st_size
        excess = available_memory() - size
        while excess > size // 50:
            command = [sys.executable, "-c", _HOG, str(excess)]
            hog = hogs.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            hogs.callback(hog.kill)
            assert hog.stdout
            hog.stdout.readline()
            excess = _cached_after_reading(file) - size // 2
        yield


def _cached_after_reading(file: Path) -> int:
    with file.open("rb") as stream:
        while stream.read(_BLOCK_BYTES):
            pass
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", file]))


def _bytes_read() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def _disk_rate(file: Path) -> float:
    """Returns the GB/s of large reads that bypass the page cache."""
    descriptor, block, start = (
        os.open(file, os.O_RDONLY | os.O_DIRECT),
        mmap.mmap(-1, _BLOCK_BYTES),
        time.perf_counter(),
    )
    try:
        done = sum(os.preadv(descriptor, [block], at) for at in range(0, file.stat().st_size, _BLOCK_BYTES))
    finally:
        os.close(descriptor)
    return done / (time.perf_counter() - start) / 1e9
