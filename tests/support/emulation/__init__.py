"""Runtimes for every target, on hardware where the CPU allows it and otherwise under emulation."""

import contextlib
import dataclasses
import platform
from pathlib import Path
from unittest import mock

import pytest
from reference import assert_rows_close, assert_same_bits, wide

import ktiree
from emulation import amx, arm
from ktiree.compiler.operators import OPERATOR_MODULES, build_operator_module
from ktiree.runtime import runtime
from ktiree.runtime.tuning import TileRows
from ktiree.tables.targets import TARGETS, host_targets, runnable_targets

_BY_NAME = {target.name: target for target in TARGETS if target.tuned}
# The shipped amx modules need AVX-512 around their tiles. This one lets any x86 host test the tiles.
AMX_ON_AVX2 = dataclasses.replace(
    _BY_NAME["avx2"],
    name="amx-on-avx2",
    llvm_features=("amx-tile", "amx-int8", "amx-bf16"),
    microkernels=Path(__file__).with_name("amx_on_avx2.c"),
    multiplies_bf16=True,
    loads_tiles=True,
)
# The AVX-512 targets' own C, with stand-ins for their instructions.
STAND_INS = {
    dataclasses.replace(
        _BY_NAME["avx2"],
        name=f"{name}-on-avx2",
        microkernels=Path(__file__).with_name(f"{name.replace('-', '_')}_on_avx2.c"),
        multiplies_bf16=_BY_NAME[name].multiplies_bf16,
    ): _BY_NAME[name]
    for name in ("avx512-bf16", "avx512", "avx512-base")
    if platform.machine() == "x86_64"
}
FOREIGN_TARGETS = [AMX_ON_AVX2, _BY_NAME["i8mm"], _BY_NAME["neon"]] if platform.machine() == "x86_64" else []
ALL_TARGETS = [*host_targets(), *FOREIGN_TARGETS]
# Not even the emulator runs these here. CI has no time to compile them.
OUT_OF_REACH = [target.name for target in host_targets() if amx.missing_flags(target)]


def is_not_the_best(runtime, **_):
    """For the `exhaustive` marker, on tests that compile a model for each target."""
    return runtime != runnable_targets()[0]


def is_foreign(any_runtime, **_):
    """The same, on tests that compile a module whose microkernels other tests emulate."""
    return any_runtime in FOREIGN_TARGETS or any_runtime in STAND_INS


def has_tiles_on_avx2(any_runtime, **_):
    """The same, on tests that use no tiles, for which that target is plain avx2."""
    return any_runtime == AMX_ON_AVX2


def make_runtime(target, threads=None):
    """Skips the test, with the reason, if there is no way to run the target."""
    if target in runnable_targets():
        made = ktiree.Runtime(target=target.name, threads=threads, shards=1)
        made._execution.set_amx_thresholds(None)  # Not the tuning that conftest.py stores.
        return made
    modules = {}
    if target in STAND_INS:
        if _BY_NAME["avx2"] not in runnable_targets():
            pytest.skip("the stand-ins for AVX-512 need AVX2")
        portable = set(OPERATOR_MODULES) - {"matmul", "attention"}
        modules = {name: build_operator_module(name, _BY_NAME["avx2"]) for name in portable}
    elif target.loads_tiles:
        amx.prepare(target)
    elif target not in FOREIGN_TARGETS:
        pytest.skip(f"this CPU cannot run {target.name}")
    with mock.patch.object(runtime, "choose_modules", return_value=(target, "", modules)):
        made = ktiree.Runtime(threads=threads, shards=1)
    if target.architecture != platform.machine():
        made._execution.workers = made._execution.inline = arm.QemuDevice()
    return made


def has_tiles(runtime):
    return runtime._execution.target.loads_tiles


@contextlib.contextmanager
def tiles_from(runtime, rows):
    """Has AMX's tiles take over from so many rows. Other targets have one path anyway."""
    if has_tiles(runtime):
        runtime._execution.set_amx_thresholds(TileRows(rows, rows, rows, rows))
    try:
        yield
    finally:
        if has_tiles(runtime):
            runtime._execution.set_amx_thresholds(None)


def assert_paths_agree(runtime, actual, expected, bound):
    """The same bits, but between AMX's tiles and vectors, where the bound holds."""
    if has_tiles(runtime):
        assert_rows_close(actual, wide(expected), bound)
    else:
        assert_same_bits(actual, expected)
