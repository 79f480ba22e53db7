"""The table of CPU targets, and the choice among them."""

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from ktiree.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    """A CPU level that modules are compiled for. A tuned one has `kernels_mlir/ukernels/<name>`."""

    name: str
    architecture: str
    llvm_cpu: str
    llvm_features: tuple[str, ...] = ()
    required_flags: frozenset[str] = frozenset()  # As /proc/cpuinfo spells them.
    tuned: bool = True
    multiplies_bf16: bool = False


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni"}

# Best first within each architecture.
TARGETS = (
    Target(
        "avx512-bf16",
        "x86_64",
        "x86-64-v4",
        ("avx512vnni", "avx512bf16"),
        _AVX512 | {"avx512_bf16"},
        multiplies_bf16=True,
    ),
    Target("avx512", "x86_64", "x86-64-v4", ("avx512vnni",), _AVX512),
    Target("avx2", "x86_64", "x86-64-v3", (), _AVX2),
    Target("generic", "x86_64", "x86-64-v2", tuned=False),  # NumPy needs this level too.
    Target("generic", "aarch64", "generic", tuned=False),
)


def host_targets() -> list[Target]:
    """The targets of this machine's architecture, best first, whether or not its CPU runs them."""
    machine = platform.machine()
    targets = [target for target in TARGETS if target.architecture == machine]
    if platform.system() != "Linux" or not targets:
        raise ArgumentError(f"ktiree runs on x86-64 and 64-bit ARM Linux, not on {machine} {platform.system()}")
    return targets


def runnable_targets() -> list[Target]:
    """The targets that this CPU runs, best first."""
    return [target for target in host_targets() if not _missing_flags(target)]


def choose_target(name: str | None = None) -> tuple[Target, str]:
    """The target named here or by `KTIREE_TARGET`, or else the best for this CPU, and the reason."""
    origin = "the target argument" if name is not None else "KTIREE_TARGET"
    if name is None:
        name = os.environ.get("KTIREE_TARGET") or None
    targets, runnable = host_targets(), runnable_targets()
    if name is None:
        best = runnable[0]
        if best == targets[0]:
            return best, "the best target for this architecture"
        better = targets[targets.index(best) - 1]
        return best, f"this CPU lacks {_missing_flags(better)}, which {better.name} needs"

    choices = ", ".join(target.name for target in runnable)
    for target in targets:
        if target.name == name:
            if missing := _missing_flags(target):
                raise ArgumentError(f"{origin} names {name}, but this CPU lacks {missing}; use one of: {choices}")
            return target, f"named by {origin}"
    raise ArgumentError(f"{origin} names an unknown target, {name!r}; use one of: {choices}")


def cpu_name() -> str:
    return _cpu_info().get("model name", platform.machine())


def cpu_flags() -> set[str]:
    # Linux lists a vector extension only when it also saves that extension's registers.
    return set(_cpu_info().get("flags", "").split())


def _missing_flags(target: Target) -> str:
    return ", ".join(sorted(target.required_flags - cpu_flags()))


@functools.cache
def _cpu_info() -> dict[str, str]:
    try:
        with Path("/proc/cpuinfo").open() as file:
            first_cpu = file.read(16384).split("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}
