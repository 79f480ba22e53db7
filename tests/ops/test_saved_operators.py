"""A saved operator loads with no compiler, and a folder that is not intact is refused."""

import dataclasses
import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
import reference
from commands import mistake, run
from paths import DATA
from reference import assert_rows_close, matrices, normal, routes
from sources import DAMPED, SOFT_CAP

import ktiree
from ktiree import Operator
from ktiree.compiler import toolchain
from ktiree.compiler.operator_folder import read_operator
from ktiree.compiler.source import read_operator_source
from ktiree.tables.targets import runnable_targets
from ktiree.utils.files import content_hash

TARGET = runnable_targets()[-2:][0]
FOREIGN = "neon" if platform.machine() == "x86_64" else "avx2"
STACKS = [matrices(3, 32, 32, seed=seed) for seed in range(3)]


def assert_is_damped(operator):
    gate, up, routing = normal(4, 32), normal(4, 32, seed=1), routes(4, 3, 2)
    np.testing.assert_allclose(operator(gate, up), np.tanh(gate) / gate * up, rtol=1e-5)
    moe = ktiree.MoE(*(ktiree.quantize(each, "f32") for each in STACKS), activation=operator, down_bias=0.5)
    expected = reference.experts(gate, *routing, *STACKS, lambda g, u: np.tanh(g) / g * u, (0, 0, 0.5))
    assert_rows_close(moe(gate, *routing), expected, 1e-5)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator") / "damped"
    Operator.compile(DAMPED, formats=["f32"]).save(folder, [TARGET.name])
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "damped")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("KTIREE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    monkeypatch.setattr(toolchain, "compile_module", lambda *_, **__: pytest.fail("it compiled"))


def edit_listing(folder, **changes):
    fields = json.loads((folder / "operator.json").read_text()) | changes
    del fields["checksum"]
    (folder / "operator.json").write_text(
        json.dumps(fields | {"checksum": content_hash(json.dumps(fields, sort_keys=True))})
    )


def test_it_needs_no_compiler(saved, no_compiler):
    assert_is_damped(operator := Operator.load(saved))
    with pytest.raises(
        ktiree.CheckpointError, match=r"no module for weights in bf16; .* ktiree compile .*source\.mlir"
    ):
        ktiree.MoE(*STACKS, activation=operator)
    if TARGET.tuned:
        with pytest.raises(ktiree.CheckpointError, match=f"no module for the target generic, only for {TARGET.label}"):
            Operator.load(saved, runtime=ktiree.Runtime(target="generic"))


def test_version_1_still_loads(request):
    """Never make this fixture again. Its module for experts is rebuilt, and it needs no compiler otherwise."""
    with pytest.warns(UserWarning, match="cannot run it; .* stands in"):
        assert_is_damped(Operator.load(DATA / "operator_v1"))
    request.getfixturevalue("no_compiler")
    gate, up = normal(4, 32), normal(4, 32, seed=1)
    np.testing.assert_allclose(Operator.load(DATA / "operator_v1")(gate, up), np.tanh(gate) / gate * up, rtol=1e-5)


def test_version_2_still_loads(no_compiler):
    """Never make this fixture again."""
    x = normal(3, 5)
    assert (Operator.load(DATA / "operator_v2")(x) == x.cumsum(axis=1)).all()


def test_modules_of_another_version_are_rebuilt(saved):
    edit_listing(saved, matmul_interface=0)
    with pytest.warns(UserWarning, match="cannot run it; .* stands in"):
        assert_is_damped(Operator.load(saved))


def test_modules_that_may_be_wrong_are_rebuilt_or_refused(tmp_path, request):
    Operator.compile(SOFT_CAP.replace("tanh", "sine")).save(tmp_path / "sine")
    Operator.load(tmp_path / "sine")
    edit_listing(tmp_path / "sine", lowering=0)
    with pytest.warns(UserWarning, match=r"could get stablehlo\.sine wrong; .* stands in"):
        assert Operator.load(tmp_path / "sine")([[1e5]], 1) == pytest.approx(np.sin(1e5), abs=1e-7)
    request.getfixturevalue("no_compiler")
    with pytest.raises(ktiree.CheckpointError, match=r"could get stablehlo\.sine wrong; .* ktiree compile"):
        Operator.load(tmp_path / "sine")


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('%y = "stablehlo.scatter"(%a, %b, %c)', "stablehlo.scatter"),
        ("%y = chlo.broadcast_power %a, %b", "chlo.broadcast_power"),
        ("%y = stablehlo.convert %a : (tensor<?xf32>) -> tensor<?xi8>", "stablehlo.convert"),
        ("%y = stablehlo.convert %a : (tensor<?xi8>) -> tensor<?xf32>", None),
        ("%y = arith.floordivsi %a, %b : i32", "arith.floordivsi"),
        ("%y = stablehlo.dot %a, %a : (tensor<4xui8>, tensor<4xui8>) -> tensor<i32>", "ui8"),
        ('%y = stablehlo.tanh %a : tensor<4xbf16> loc("power")', None),
    ],
)
def test_which_old_modules_may_be_wrong(text, found):
    old = read_operator(DATA / "operator_v1")
    assert dataclasses.replace(old, source=read_operator_source(text + "\n")).miscompiled == found


def test_folders_that_are_refused(saved):
    for path in filter(lambda each: each.is_file(), saved.rglob("*")):
        data = path.read_bytes()
        for damaged in (data[: len(data) // 2], data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]):
            path.write_bytes(damaged)
            with pytest.raises(ktiree.CheckpointError, match=f"{path.name} (is damaged|is missing or fails)"):
                Operator.load(saved)
        path.write_bytes(data)
    edit_listing(saved, format_version=3)
    with pytest.raises(ktiree.CheckpointError, match="has format version 3"):
        Operator.load(saved)
    with pytest.raises(ktiree.CheckpointError, match="not a saved operator"):
        Operator.load(saved / "nowhere")


def test_saving_spares_other_files(tmp_path):
    (own := tmp_path / "source.mlir").write_text("mine")
    soft_cap = Operator.compile(SOFT_CAP)
    with pytest.raises(ktiree.ArgumentError, match="holds other files"):
        soft_cap.save(tmp_path)
    with pytest.raises(ktiree.Error, match="cannot write"):
        soft_cap.save(own)
    with pytest.raises(ktiree.ArgumentError, match="no target 'sse'"):
        soft_cap.save(tmp_path / "new", "sse")
    assert (list(tmp_path.iterdir()), own.read_text()) == ([own], "mine")
    for _ in range(2):
        soft_cap.save(tmp_path / "new")
    assert Operator.load(tmp_path / "new")([[0.0]], 1) == 0


def test_the_command_compiles_for_any_target(tmp_path):
    (source := tmp_path / "soft_cap.mlir").write_text(SOFT_CAP)
    status, out, err = run("compile", "--target", FOREIGN, "generic", source, "--keep-sources", "-o", tmp_path / "out")
    assert (status, "Operator.load(" in out) == (0, True), err
    assert ("fmla" if FOREIGN == "neon" else "vfmadd") in (tmp_path / f"out/{FOREIGN}/operator.s").read_text()
    script = (
        "import sys; sys.modules['iree.compiler'] = None; import ktiree; print(ktiree.Operator.load('out')([[1e3]], 2))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[[2.]]\n"
    source.write_text(SOFT_CAP.replace("%x, %cap", "%x %cap"))
    assert "soft_cap.mlir, line 2: expected" in mistake("compile", source, "-o", tmp_path / "out")
    assert "--format is for an operator" in mistake("compile", "--format", "int4", "-o", tmp_path / "out")
