"""`ktiree compile` makes modules for any CPU, and `KTIREE_MODULES` loads them with care."""

import json
import platform
import shutil
import sys

import commands
import numpy as np
import pytest
import reference
from commands import mistake, run
from reference import assert_rows_close

import ktiree
from ktiree.compiler import module_folder, templates, toolchain
from ktiree.compiler.tuning import targets_to_compile
from ktiree.ops.logprobs import token_logprobs
from ktiree.runtime.buffers import Buffer
from ktiree.tables.targets import cpu_flags, runnable_targets

IS_X86 = platform.machine() == "x86_64"
CPU = "znver4" if IS_X86 else "neoverse-v1"
# The lowest tuned target, so that the CPU's name implies more than it may use.
TARGET = runnable_targets()[-2:][0]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    status, out, err = run("compile", "--target", TARGET.name, "--cpu", CPU, "--keep-sources", "-o", folder)
    assert (status, f"KTIREE_MODULES={folder}" in out) == (0, True), err
    return folder


@pytest.fixture
def modules(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("KTIREE_MODULES", str(shutil.copytree(compiled, tmp_path / "modules")))
    return tmp_path / "modules" / TARGET.label


def test_they_are_loaded(modules):
    runtime = ktiree.Runtime()
    assert runtime._execution.module("matmul").path == modules / "matmul.vmfb"
    weight, x = ktiree.quantize(reference.matrices(64, 256), "int4", runtime=runtime), reference.normal(20, 256)
    assert_rows_close(ktiree.Linear(weight, runtime=runtime)(x), reference.wide(x) @ weight.dequantize().T, 0.03)
    facts = json.loads(run("info", "--json")[1])
    assert (facts["target"], facts["tuned_for"], facts["modules"][0]) == (
        TARGET.name,
        CPU,
        str(modules / "matmul.vmfb"),
    )
    assert "util.func public @moe_f32" in (modules / "matmul.mlir").read_text()
    assert "MICROKERNEL(gate_up" in (modules / "ukernels/ops/matmul.h").read_text()
    assert ".text" in (modules / "matmul.s").read_text()


def keep_one_module(name, target, tmp_path, monkeypatch, *options):
    """Keeps the sources of just one module, as all six would take a minute. Returns the target's folder."""
    only = f"from ktiree.compiler import module_folder; module_folder.OPERATOR_MODULES = [{name!r}]"
    monkeypatch.setattr(module_folder, "OPERATOR_MODULES", [name])
    monkeypatch.setattr(
        commands, "COMMAND", [sys.executable, "-c", f"{only}; from ktiree.cli.main import main; main()"]
    )
    assert run("compile", "--target", target, *options, "--keep-sources", "-o", tmp_path)[0] == 0
    monkeypatch.setenv("KTIREE_MODULES", str(tmp_path))
    return next(tmp_path.glob("*/"))


@pytest.mark.exhaustive
def test_edited_sources_compile_again(tmp_path, monkeypatch):
    modules = keep_one_module("matmul", TARGET.name, tmp_path, monkeypatch, "--cpu", CPU)
    folder, source = modules.parent, modules / "matmul.mlir"
    kept, silu = source.read_text(), "%silu = stablehlo.multiply %gate, %share"
    for wrong in (silu, "%y = util.call @dense_linear("):
        source.write_text(kept.replace(wrong, wrong.replace("= ", "= = "), 1))
        line = kept.count("\n", 0, kept.index(wrong)) + 1
        assert f"{source}, line {line}:" in mistake("compile", folder, "-o", folder)
    source.write_text(edited := kept.replace(silu, silu.replace("multiply", "add")))
    assert "were edited, and would be lost" in mistake(
        "compile", "--target", TARGET.name, "--keep-sources", "-o", folder
    )
    assert "no sources for i8mm" in mistake("compile", folder, "--target", "i8mm", "-o", folder)
    assert "has no kept sources" in mistake("compile", modules, "-o", folder)
    assert run("compile", folder, "--keep-sources", "-o", folder)[0] == 0
    assert source.read_text() == edited
    runtime, one = ktiree.Runtime(), ktiree.quantize([[1.0]], "f32")
    assert runtime._execution.target.tuning == CPU
    y = ktiree.MLP(one, one, one, runtime=runtime)(np.full((1, 1), 2, np.float32))
    np.testing.assert_allclose(y, (2 + reference.sigmoid(2)) * 2, rtol=1e-6)


@pytest.mark.exhaustive
def test_edited_c_compiles_again(tmp_path, monkeypatch):
    source = keep_one_module("sampling", "generic", tmp_path, monkeypatch) / "ukernels/ops/sampling.h"
    kept, sum_of_row = source.read_text(), "logs[row] = peak + "
    source.write_text(kept.replace(sum_of_row, "logs[row] = = "))
    line = kept.count("\n", 0, kept.index(sum_of_row)) + 1
    assert f"{source}:{line}:" in mistake("compile", tmp_path, "-o", tmp_path)
    source.write_text(kept.replace("OUT float logs[T]", "OUT float logs[T + 1]"))
    assert "parameters in" in mistake("compile", tmp_path, "-o", tmp_path)
    source.write_text(kept.replace(sum_of_row, "logs[row] = 1 + peak + "))
    assert "would be lost" in mistake("compile", "--target", "generic", "--keep-sources", "-o", tmp_path)
    assert run("compile", tmp_path, "-o", tmp_path)[0] == 0
    logprobs = token_logprobs(ktiree.Runtime()._execution, Buffer(np.zeros((1, 4), np.float32)), 0, 0)
    np.testing.assert_allclose(logprobs.logprob, -1 - np.log(4), rtol=1e-6)


@pytest.mark.skipif(not IS_X86, reason="the audit decodes x86")
def test_tuning_changes_the_code_but_adds_no_instructions(modules):
    from build_tools.audit import features_used
    from ktiree.compiler.operators import build_operator_module

    assert (modules / "rows.vmfb").read_bytes() != build_operator_module("rows", TARGET).read_bytes()
    for module in modules.glob("*.vmfb"):
        assert features_used(module) <= TARGET.required_flags


@pytest.mark.exhaustive
def test_tuning_for_arm_adds_no_instructions(tmp_path):
    (target,) = targets_to_compile(["neon"], "neoverse-v2")
    toolchain.compile_module(templates.render("packing", target), target, tmp_path / "module", assembly=tmp_path / "s")
    assert ".4s" in (assembly := (tmp_path / "s").read_text())
    assert not any(word in assembly for word in ("ptrue", " z0.", "bfcvt", "eor3", "bcax"))


def test_what_cannot_be_loaded(modules, monkeypatch):
    def refused(message, **options):
        with pytest.raises(ktiree.Error, match=message):
            ktiree.Runtime(**options)

    if TARGET.tuned:
        refused(f"no modules for generic, only for {TARGET.name}; run: ktiree compile", target="generic")
    (module := modules / "rows.vmfb").write_bytes(module.read_bytes()[:-1] + b"?")
    refused("rows.vmfb is damaged")
    module.unlink()
    refused("cannot read .*rows.vmfb")
    (listing := modules / "modules.json").write_text(listing.read_text().replace('"sources": "', '"sources": "0'))
    refused("is outdated")
    listing.write_text("[")
    refused("modules.json is damaged")
    monkeypatch.setenv("KTIREE_MODULES", str(modules / "nowhere"))
    refused("no modules for this CPU")


@pytest.mark.parametrize(
    ("names", "cpu", "labels"),
    [
        (["avx2,neon", "avx2", "generic-aarch64"], None, ["avx2", "neon", "generic-aarch64"]),
        ([], "sapphirerapids", ["amx"]),
        ([], "skylake-avx512", ["avx512-base"]),
        ([], "znver3", ["avx2"]),
        ([], "neoverse-n1", ["neon"]),
        (["generic", "i8mm"], "neoverse-v2", ["generic-aarch64", "i8mm"]),
    ],
)
def test_choosing_targets(names, cpu, labels):
    assert [(target.label, target.tuning) for target in targets_to_compile(names, cpu)] == [
        (label, cpu) for label in labels
    ]


@pytest.mark.parametrize(
    ("names", "cpu", "message"),
    [
        (["amx"], "znver4", "znver4 cannot run amx; use one of: avx512-bf16,"),
        (["neon"], "znver4", "cannot run neon"),
        ([], "zenver4", "no CPU 'zenver4'; its names are like znver4"),
        ([], "core2", "core2 runs no target"),
    ],
)
def test_targets_that_do_not_fit(names, cpu, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        targets_to_compile(names, cpu)


def test_the_native_cpu_gets_the_best_target():
    (target,) = targets_to_compile([], "native")
    assert target.tuning == json.loads(run("info", "--json")[1])["llvm_cpu"] != "native"
    assert target.required_flags <= cpu_flags()
    assert target.required_flags >= runnable_targets()[0].required_flags
