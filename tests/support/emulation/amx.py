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
_COUNTERS = ["configure", "", "release", "load", "load", "store", "zero", "int8", "", "", "", "bf16", "", "", ""]
_EXTENSIONS = 12
_EMULATED = {"amx_tile", "amx_int8", "amx_bf16", "avx512_vnni", "avx512_bf16", "avx512vbmi"}


def missing_flags(target):
    """What the target needs that neither the CPU nor the emulator has."""
    return sorted(target.required_flags - targets.cpu_flags() - (_EMULATED if target.loads_tiles else set()))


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
        if name:
            counts[name] += value
    return counts


def executed_instructions(call):
    """How often `call`, on one thread, runs each instruction while tiles are configured. Pairs of those and counts."""
    import iced_x86  # It is installed only on x86.

    room, trace = 2**22, _library().amx_emu_trace
    trace(addresses := (ctypes.c_uint64 * room)(), ctypes.c_uint64(room))
    try:
        call()
    finally:
        length = trace(None, ctypes.c_uint64(0))
    assert 0 < length <= room
    counts = Counter(addresses[:length])
    return [(iced_x86.Decoder(64, ctypes.string_at(address, 15)).decode(), count) for address, count in counts.items()]


def with_extensions_emulated(call):
    """Its result if this thread leaves VNNI, BF16 and VBMI to the emulator, and how many instructions those were."""
    library, values = _library(), (ctypes.c_uint64 * len(_COUNTERS))()
    library.amx_emu_take_counters(values)
    library.amx_emu_step(1)
    try:
        result = call()
    finally:
        library.amx_emu_step(0)
    library.amx_emu_take_counters(values)
    return result, values[_EXTENSIONS]


@functools.cache
def _library():
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fno-sanitize=all"]
    with written_atomically(library := BUILT_KERNELS / "amx-emulator.so") as partial:
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, Path(__file__).with_name("amx.c"), "-o", partial],
            check=True,
        )
    return ctypes.CDLL(str(library))
