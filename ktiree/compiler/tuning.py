"""Chooses the targets to compile for, on this machine or another, and tunes them for an LLVM CPU."""

import dataclasses
import difflib
import platform
from collections.abc import Sequence

from ktiree.compiler.toolchain import known_cpus, llvm_features, native_cpu
from ktiree.errors import ArgumentError
from ktiree.tables.targets import TARGETS, Target, choose_target, runnable_targets


def targets_to_compile(names: Sequence[str], cpu: str | None) -> list[Target]:
    """Resolves target names, which may be comma-separated. The default is the best for `cpu` or this machine."""
    is_native = cpu == "native"
    if is_native:
        # A virtual machine may lack features that its CPU's name implies, and LLVM may not know a new CPU.
        cpu, names = native_cpu(), names or [choose_target()[0].label]
    architecture = platform.machine() if cpu is None or is_native else _architecture_of(cpu)
    known = {target.label: target for target in TARGETS}
    known["generic"] = known[f"generic-{architecture}"]
    chosen = []
    for name in (part.strip() for listed in names for part in listed.split(",")):
        if name not in known:
            raise ArgumentError(f"there is no target {name!r}; use one of: {', '.join(known)}")
        chosen.append(known[name])
    if cpu is None:
        return list(dict.fromkeys(chosen)) or [choose_target()[0]]

    if is_native:
        if unfit := [target.label for target in chosen if target not in runnable_targets()]:
            choices = ", ".join(target.label for target in runnable_targets())
            raise ArgumentError(f"this CPU cannot run {unfit[0]}; use one of: {choices}")
        tuning = None if cpu == "generic" else cpu
        return [dataclasses.replace(target, tuning=tuning) for target in dict.fromkeys(chosen)]

    features = llvm_features(architecture, cpu)
    fitting = [
        target
        for target in TARGETS
        if target.architecture == architecture
        and llvm_features(architecture, target.llvm_cpu, target.llvm_features) <= features
    ]
    if not fitting:
        raise ArgumentError(f"{cpu} runs no target")
    if unfit := [target.label for target in chosen if target not in fitting]:
        choices = ", ".join(target.label for target in fitting)
        raise ArgumentError(f"{cpu} cannot run {unfit[0]}; use one of: {choices}")
    return [dataclasses.replace(target, tuning=cpu) for target in dict.fromkeys(chosen or fitting[:1])]


def _architecture_of(cpu: str) -> str:
    architectures = dict.fromkeys(target.architecture for target in TARGETS)
    known = {name: each for each in architectures for name in known_cpus(each)}
    if cpu not in known:
        similar = ", ".join(difflib.get_close_matches(cpu, known) or ["znver4", "sapphirerapids", "neoverse-v2"])
        raise ArgumentError(f"LLVM knows no CPU {cpu!r}; its names are like {similar}")
    return known[cpu]
