"""Loads amx.c, which executes the tile instructions that the CPU refuses."""

import ctypes
import functools
import mmap
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ktiree.tables import targets
from ktiree.utils.files import BUILT_KERNELS, written_atomically

# As amx.c numbers them.
_COUNTERS = ["configure", "", "release", "load", "load", "store", "zero", "int8", "", "", "", "bf16", "", "", ""]
_EXTENSIONS = 12
_LDTILECFG = re.compile(rb"\xc4[\xe2\xc2]\x78\x49[\x00-\x07\x40-\x47\x80-\x87]")
_VEX_L = 4  # In its third byte. With this bit set, the CPU refuses it.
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
        if is_real():
            _trace_natively(call)
        else:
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


def _trace_natively(call):
    call()  # This loads its module.
    prefixes = [ctypes.c_uint8.from_address(address + 2) for address in _unprotect_ldtilecfgs()]
    _library().amx_emu_trace_natively(1)
    try:
        for prefix in prefixes:
            prefix.value |= _VEX_L
        call()
    finally:
        for prefix in prefixes:
            prefix.value &= ~_VEX_L
        _library().amx_emu_trace_natively(0)


def _unprotect_ldtilecfgs():
    """Makes each `ldtilecfg` of IREE's executables writable, and yields its address. Their mappings have no file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *file = line.split()
        if "x" in permissions and not file:
            start, end = (int(each, 16) for each in span.split("-"))
            if found := [start + each.start() for each in _LDTILECFG.finditer(ctypes.string_at(start, end - start))]:
                access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
                assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), access)
                yield from found


@functools.cache
def _library():
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fno-sanitize=all"]
    with written_atomically(library := BUILT_KERNELS / "amx-emulator.so") as partial:
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, Path(__file__).with_name("amx.c"), "-o", partial],
            check=True,
        )
    return ctypes.CDLL(str(library))
