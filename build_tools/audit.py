"""Checks that no x86 module holds an instruction above its target's level: `python -m build_tools.audit`.

Bitcode keeps the CPU features that it was compiled with, so IREE would link such code in silently.
"""

import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import iced_x86
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from ktiree.compiler.operators import build_all
from ktiree.tables.targets import TARGETS, Target

_FEATURES = {value: name.lower() for name, value in vars(iced_x86.CpuidFeature).items() if name.isupper()}
_BASELINE = {"intel8086", "intel186", "intel286", "intel386", "intel486", "x64", "cmov", "multibytenop", "syscall"}
_BASELINE |= {"pause", "tsc"}
_BASELINE |= {"sse", "sse2", "sse3", "ssse3", "sse4_1", "sse4_2", "popcnt"}  # x86-64-v2
_LINUX_NAMES = {"lzcnt": "abm", "avx512_vbmi": "avx512vbmi"}


def instructions_of(module: Path) -> Iterator[iced_x86.Instruction]:
    data = module.read_bytes()
    for start in re.finditer(rb"\x7fELF\x02\x01\x01", data):
        for section in ELFFile(io.BytesIO(data[start.start() :])).iter_sections():
            if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
                yield from iced_x86.Decoder(64, section.data())


def features_of(instruction: iced_x86.Instruction) -> set[str]:
    if instruction.mnemonic == iced_x86.Mnemonic.TZCNT:  # Older CPUs run it as BSF, so LLVM emits it for them too.
        return set()
    names = {_FEATURES[id] for id in instruction.cpuid_features()} if instruction else {"undecodable"}
    return {_LINUX_NAMES.get(name, name) for name in names - _BASELINE}


def features_used(module: Path) -> set[str]:
    """Returns the CPU features beyond x86-64-v2 that a VMFB's code needs, as /proc/cpuinfo names them."""
    if not (found := list(map(features_of, instructions_of(module)))):
        raise ValueError(f"{module} holds no machine code")
    return set().union(*found)


def target_features(target: Target) -> set[str]:
    return set().union(*(features_used(path) for path in build_all([target]) if path.suffix == ".vmfb"))


def main() -> None:
    failed = False
    for target in (target for target in TARGETS if target.architecture == "x86_64"):
        used = target_features(target)
        excess = used - target.required_flags
        failed |= bool(excess)
        print(f"{target.name}: {' '.join(sorted(used))}", *(f"\n  not allowed: {name}" for name in sorted(excess)))
    sys.exit(failed)


if __name__ == "__main__":
    main()
