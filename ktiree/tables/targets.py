"""The table of CPU targets, and the choice among them."""

import ctypes
import errno
import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from ktiree.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    """An instruction set that modules are compiled for. A `tuned` target has its matmuls and attention in C."""

    name: str
    architecture: str
    llvm_cpu: str
    llvm_features: tuple[str, ...] = ()
    required_flags: frozenset[str] = frozenset()  # As /proc/cpuinfo spells them.
    tuned: bool = True
    microkernels: Path | None = None  # Overrides the source file that the name implies.
    multiplies_bf16: bool = False
    loads_tiles: bool = False  # Uses AMX, which needs Linux's permission, and each expert's rows contiguous.
    tuning: str | None = None  # An LLVM CPU to schedule for. The instructions stay those of the target.

    @property
    def pairs_pages(self) -> bool:
        """Tells whether attention multiplies 16-bit integers, so that a model caches its pages in that form."""
        return self.tuned and self.architecture == "x86_64"

    @property
    def label(self) -> str:
        """Returns a name that is unique across architectures."""
        return self.name if self.tuned else f"{self.name}-{self.architecture}"


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})
_AVX512_BASE = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AVX512 = _AVX512_BASE | {"avx512_vnni"}
_NEON = frozenset({"asimddp"})

# Best first within each architecture.
TARGETS = (
    Target(
        "amx",
        "x86_64",
        "x86-64-v4",
        ("avx512vnni", "avx512bf16", "avx512vbmi", "amx-tile", "amx-int8", "amx-bf16"),
        _AVX512 | {"avx512_bf16", "avx512vbmi", "amx_tile", "amx_int8", "amx_bf16"},
        multiplies_bf16=True,
        loads_tiles=True,
    ),
    Target(
        "avx512-bf16",
        "x86_64",
        "x86-64-v4",
        ("avx512vnni", "avx512bf16", "avx512vbmi"),
        _AVX512 | {"avx512_bf16", "avx512vbmi"},
        multiplies_bf16=True,
    ),
    Target("avx512", "x86_64", "x86-64-v4", ("avx512vnni",), _AVX512),
    Target("avx512-base", "x86_64", "x86-64-v4", (), _AVX512_BASE),
    Target("avx2", "x86_64", "x86-64-v3", (), _AVX2),
    Target("generic", "x86_64", "x86-64-v2", tuned=False),  # NumPy needs this level too.
    Target("i8mm", "aarch64", "generic", ("dotprod", "i8mm", "bf16"), _NEON | {"i8mm", "bf16"}, multiplies_bf16=True),
    Target("neon", "aarch64", "generic", ("dotprod",), _NEON),
    Target("generic", "aarch64", "generic", tuned=False),
)

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def host_targets() -> list[Target]:
    """Returns the targets of this machine's architecture, best first, whether or not its CPU supports them."""
    machine = platform.machine()
    targets = [target for target in TARGETS if target.architecture == machine]
    if platform.system() != "Linux" or not targets:
        raise ArgumentError(f"ktiree runs on x86-64 and 64-bit ARM Linux, not on {machine} {platform.system()}")
    return targets


def runnable_targets() -> list[Target]:
    return [target for target in host_targets() if not _why_unsupported(target)]


def named_target(name: str | None) -> str | None:
    return name if name is not None else os.environ.get("KTIREE_TARGET") or None


def choose_target(name: str | None = None) -> tuple[Target, str]:
    """Returns the target from `name` or `KTIREE_TARGET`, or else the best for this CPU, and why it was chosen."""
    origin = "the target argument" if name is not None else "KTIREE_TARGET"
    name = named_target(name)
    targets, runnable = host_targets(), runnable_targets()
    if name is None:
        best = runnable[0]
        if best == targets[0]:
            return best, "the best target for this architecture"
        better = targets[targets.index(best) - 1]
        return best, f"{_why_unsupported(better)}, which {better.name} needs"

    choices = ", ".join(target.name for target in runnable)
    for target in targets:
        if name in (target.name, target.label):
            if reason := _why_unsupported(target):
                raise ArgumentError(f"{origin} names {name}, but {reason}; use one of: {choices}")
            return target, f"named by {origin}"
    raise ArgumentError(f"{origin} names an unknown target, {name!r}; use one of: {choices}")


def cpu_name() -> str:
    return _cpu_info().get("model name", platform.machine())


def cpu_flags() -> set[str]:
    # Linux lists a vector extension only when it also saves that extension's registers.
    info = _cpu_info()
    return set((info.get("flags") or info.get("Features", "")).split())


def _why_unsupported(target: Target) -> str | None:
    if missing := target.required_flags - cpu_flags():
        return f"this CPU lacks {', '.join(sorted(missing))}"
    if target.loads_tiles and (refusal := _request_tiles()):
        return f"Linux refuses tiles ({refusal})"
    return None


@functools.cache
def _request_tiles() -> str | None:
    """Requests permission to use AMX in all threads of this process. Returns the reason if Linux refuses."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) == 0:
        return None
    known = {errno.EINVAL: "the kernel is older than 5.16", errno.ENOSPC: "a signal stack is too small"}
    return known.get(ctypes.get_errno()) or os.strerror(ctypes.get_errno())


@functools.cache
def _cpu_info() -> dict[str, str]:
    try:
        with Path("/proc/cpuinfo").open() as file:
            first_cpu = file.read(16384).split("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}
