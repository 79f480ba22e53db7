"""Loads amx.c, which executes the tile instructions that the CPU refuses."""

import ctypes
import functools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ktiree import targets
from ktiree.files import BUILT_KERNELS, written_atomically

# As amx.c numbers them.
_COUNTERS = ["configure", "", "release", "load", "load", "store", "zero", "int8", "", "", "", "bf16", "", ""]


def missing_flags(target):
    """What the target needs that neither the CPU nor the emulator has."""
    return sorted(flag for flag in target.required_flags - targets.cpu_flags() if not flag.startswith("amx"))


def prepare(target):
    if missing := missing_flags(target):
        pytest.skip(f"the AMX emulator leaves the rest of {target.name} to the CPU, which lacks {', '.join(missing)}")
    if is_real():
        if refusal := targets._request_tiles():
            pytest.skip(f"this CPU has AMX, but Linux refuses its use: {refusal}")
    else:
        _library().amx_emu_install()  # pytest's fault handler also wants SIGILL.


def is_real():
    return "amx_tile" in targets.cpu_flags()


def take_counts():
    """The instructions since the last call, by kind."""
    _library().amx_emu_take_counters(values := (ctypes.c_uint64 * len(_COUNTERS))())
    counts = Counter()
    for name, value in zip(_COUNTERS, values, strict=True):
        counts[name] += value
    return counts


@functools.cache
def _library():
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fno-sanitize=all"]
    with written_atomically(library := BUILT_KERNELS / "amx-emulator.so") as partial:
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, Path(__file__).with_name("amx.c"), "-o", partial],
            check=True,
        )
    return ctypes.CDLL(str(library))
