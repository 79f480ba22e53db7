"""Users' microkernels: their declarations, their calls from StableHLO, their mistakes, and their deployment."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import reference
from commands import mistake, run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_rows_close, matrices, normal

import ktiree
from ktiree import Operator
from ktiree.compiler import toolchain
from ktiree.tables.targets import runnable_targets

RUNNING_SUM = """#include "ktiree.h"

MICROKERNEL(running_sum, Size T, Size N, const float x[T][N], OUT float y[T][N], GRID(row, T)) {
  float sum = 0;
  for (Size i = 0; i < N; ++i) y[row][i] = sum += x[row][i];
}
"""
CALL = """func.func @f(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %y = stablehlo.custom_call @running_sum(%x) : (tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
"""
EVERY_PART = """#include "ktiree.h"
#define SCALING float scale, bool negates

MICROKERNEL(update, Size A, Size B, INOUT float x[A][B][4], const uint8_t flags[B], SCALING, Size parts,
            LET(each, ceil_div(B, parts)), OUT int64_t owners[B], SCRATCH float room[A][B][4], ELEMENTWISE(sigmoid),
            GRID(lane, 4), GRID(part, parts), GRID(a, A)) {
  FOR_SHARE(b, part, each, B) {
    room[a][b][lane] = apply_1(sigmoid, x[a][b][lane]) * scale + flags[b];
    x[a][b][lane] = negates ? -room[a][b][lane] : room[a][b][lane];
    owners[b] = part;
  }
}
"""
EVERY_CALL = """!x = tensor<?x?x4xf32>
func.func @f(%x: !x, %flags: tensor<?xui8>, %parts: tensor<i32>) -> (!x, tensor<?xi64>) {
  %doubled = stablehlo.add %x, %x : !x
  %y, %owners = stablehlo.custom_call @update(%doubled, %flags, %parts) {scale = 3.0 : f32, negates = true}
      : (!x, tensor<?xui8>, tensor<i32>) -> (!x, tensor<?xi64>)
  %z, %unused = stablehlo.custom_call @update(%x, %flags)
      {mhlo.backend_config = {scale = 1, negates = false, parts = 1}}
      : (!x, tensor<?xui8>) -> (!x, tensor<?xi64>)
  %sum = stablehlo.add %y, %z : !x
  return %sum, %owners : !x, tensor<?xi64>
}
"""


@pytest.mark.parametrize("target", sorted({runnable_targets()[0].name, "generic"}))
def test_every_part_of_a_declaration(target):
    update = Operator.compile(EVERY_CALL, microkernels=EVERY_PART, runtime=ktiree.Runtime(target=target))
    x, flags = normal(3 * 7, 4).reshape(3, 7, 4), np.arange(200, 207, dtype=np.uint8)
    before = x.copy()
    y, owners = update(x, flags, np.array(3, np.int32))
    np.testing.assert_allclose(y, reference.sigmoid(x) - 3 * reference.sigmoid(2 * x), atol=1e-4)
    assert (owners.tolist(), (x == before).all()) == ([0, 0, 0, 1, 1, 1, 2], True)
    for arguments, problem in [
        ((x, flags[:5], 3), "axis 0 of flags is not B"),
        ((x, flags, 0), "a divisor is not positive"),
        ((x, flags, 2**30), "a size of the grid is negative or too large"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=f"in the microkernel update, {problem}"):
            update(*arguments)


EXPRESSIONS = {
    "a - b * 3 + 7": lambda a, b: a - b * 3 + 7,
    "a / b * b + a % b * 2": lambda a, b: a // b * b + a % b * 2,
    "max(a - b, 0) - min(b - a, 2)": lambda a, b: max(a - b, 0) - min(b - a, 2),
    "round_up(a, b) + ceil_div(a, 4)": lambda a, b: -(-a // b) * b - (-a // 4),
    "(a < b) + 2 * (a >= 9 || b == 1 && a != 3)": lambda a, b: (a < b) + 2 * (a >= 9 or (b == 1 and a != 3)),
    "choose(a % 2, b, choose(a - b <= 0, 1, a > 20))": lambda a, b: b if a % 2 else 1 if a <= b else a > 20,
}


@pytest.fixture(scope="module")
def evaluate():
    """Gives each expression's value from before the dispatch, and from the C."""
    lets = ", ".join(f"LET(value_{n}, {each})" for n, each in enumerate(EXPRESSIONS))
    body = "".join(f"y[{n}][0] = value_{n}, y[{n}][1] = {each};" for n, each in enumerate(EXPRESSIONS))
    result = f"tensor<{len(EXPRESSIONS)}x2xi64>"
    return Operator.compile(
        f"""func.func @f(%a: tensor<i64>, %b: tensor<i64>) -> {result} {{
          %y = stablehlo.custom_call @sizes(%a, %b) : (tensor<i64>, tensor<i64>) -> {result}
          return %y : {result}
        }}""",
        microkernels=f"""#include "ktiree.h"
        MICROKERNEL(sizes, Size a, Size b, {lets}, OUT int64_t y[{len(EXPRESSIONS)}][2]) {{ {body} }}""",
    )


@given(st.integers(0, 30) | st.integers(0, 2**40), st.integers(1, 12))
@settings(derandomize=True, deadline=None, max_examples=100)
def test_sizes_mean_what_they_do_in_c(evaluate, a, b):
    assert evaluate(a, b).tolist() == [[each(a, b)] * 2 for each in EXPRESSIONS.values()]


def test_beside_ktirees_own_kernels_of_the_same_name(tmp_path, monkeypatch):
    (awkward := tmp_path / "a=b,c").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    operator = Operator.compile(
        """!rows = tensor<?x?xf32>
        func.func @f(%x: !rows, %weight: !rows) -> !rows {
          %sums = stablehlo.custom_call @encode(%x) : (!rows) -> !rows
          %y = stablehlo.custom_call @ktiree.linear(%sums, %weight) : (!rows, !rows) -> !rows
          return %y : !rows
        }""",
        microkernels=RUNNING_SUM.replace("running_sum", "encode"),
        formats=["f32"],
    )
    x, weight = normal(5, 40), matrices(24, 40)
    assert_rows_close(operator(x, ktiree.quantize(weight, "f32")), reference.wide(x).cumsum(axis=1) @ weight.T, 1e-5)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("sum += x", "total += x", "line 5: use of undeclared identifier 'total'"),
        ("#include", "// #include", "line 3: "),
        ('"ktiree.h"', '"mine.h"', "line 1: 'mine.h' file not found"),
        (
            "sum += x[row][i]",
            "__builtin_tgammaf(x[row][i])",
            "line 5: tgammaf is not defined, and a microkernel has no C",
        ),
        ("const float x[T][N]", "float x[T][N]", r"line 3: in the microkernel running_sum, `float x\[T\]\[N\]` is not"),
        ("const float x", "const long x", "line 3: .* the elements of x must be one of float, "),
        ("OUT float y[T]", "OUT float y[]", "line 3: .* y is OUT, so it needs all its sizes"),
        ("OUT float", "SCRATCH float", "line 3: .* no array is OUT or INOUT"),
        ("GRID(row, T)", "GRID(row, T > 1 ? T : 1)", r"line 3: .* `T > 1 \? T : 1` is not a size, which may use only"),
        ("GRID(row, T)", "GRID(row, 1 < T < 9)", "line 3: .* is not a size"),
        ("GRID(row, T)", "GRID(row, rows)", "line 3: .* `rows` is not a size"),
        ("GRID(row, T)", "GRID(row, T), ELEMENTWISE(sine)", "line 3: .* no elementwise function sine, only exp"),
        (
            "GRID(row, T)",
            "GRID(row, T), " + ", ".join(f"Size s{n}" for n in range(31)),
            "line 3: .* more than 256 bytes",
        ),
        ("MICROKERNEL(running_sum, ", "void running_sum(", "declares no MICROKERNEL"),
    ],
)
def test_a_mistake_in_the_c_has_its_line(tmp_path, right, wrong, message):
    (path := tmp_path / "my kernels.c").write_text(RUNNING_SUM.replace(right, wrong))
    with pytest.raises(ktiree.ArgumentError, match=f"my kernels.c,? {message}"):
        Operator.compile(CALL, microkernels=path)


@pytest.mark.parametrize(
    ("mlir", "c", "message"),
    [
        (CALL, None, "there is no microkernel @running_sum; give its C"),
        (
            CALL.replace("@running_sum", "@sum"),
            RUNNING_SUM,
            "there is no microkernel @sum; the C declares only running_sum",
        ),
        (CALL.replace("xf32", "xf16"), RUNNING_SUM, r"in @running_sum, x must be tensor<\?x\?xf32>, not"),
        (CALL, RUNNING_SUM.replace("GRID", "float gain, GRID"), r"@running_sum takes \(x, gain\) and gives \(y\)"),
        (
            CALL.replace("(%x) :", "(%x) {n = 0.5} :"),
            RUNNING_SUM.replace("GRID", "Size n, GRID"),
            "in .* n must be an integer",
        ),
    ],
)
def test_a_mistake_in_the_call_has_its_line(mlir, c, message):
    with pytest.raises(ktiree.ArgumentError, match=f"the operator, line 2: {message}"):
        Operator.compile(mlir, microkernels=c)


def test_sources_are_utf_8_in_any_locale(tmp_path):
    for name, text in [("f.mlir", CALL), ("f.c", RUNNING_SUM)]:
        (tmp_path / name).write_text(f"// Größe\n{text}", encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ktiree", "compile", "f.mlir", "--microkernels", "f.c", "--keep-sources"]
    subprocess.run([*command, "-o", "saved"], cwd=tmp_path, env=environment, check=True)
    assert Operator.load(tmp_path / "saved")(np.ones((1, 3), np.float32)).tolist() == [[1, 2, 3]]
    assert "Größe" in (tmp_path / "saved/source.mlir").read_text(encoding="utf-8")


def test_a_changed_file_is_compiled_again(tmp_path):
    x = normal(2, 9)
    (path := tmp_path / "sum.c").write_text(RUNNING_SUM.replace("\n", "\r\n"), encoding="utf-8-sig")
    operator = Operator.compile(CALL, microkernels=path)
    assert (operator(x) == x.cumsum(axis=1)).all()
    assert operator(x[:0]).shape == (0, 9)
    with pytest.raises(ktiree.ArgumentError, match="cannot be an activation: it calls a microkernel"):
        ktiree.MLP(*[matrices(32, 32)] * 3, activation=operator)
    path.write_text(RUNNING_SUM.replace("+=", "-="))
    assert (Operator.compile(CALL, microkernels=path)(x) == -x.cumsum(axis=1)).all()


def test_it_is_saved_for_any_target_and_loads_with_no_compiler(tmp_path, monkeypatch):
    (mlir := tmp_path / "sum.mlir").write_text(CALL)
    (c := tmp_path / "sum.c").write_text(RUNNING_SUM)
    foreign, folder, x = "neon" if platform.machine() == "x86_64" else "avx2", tmp_path / "out", normal(2, 9)
    status, _, err = run(
        "compile", mlir, "--microkernels", c, "--target", foreign, "generic", "--keep-sources", "-o", folder
    )
    assert status == 0, err
    assert (folder / "microkernels.c").read_text() == RUNNING_SUM
    assert ("fadd" if foreign == "neon" else "vaddss") in (folder / foreign / "operator.s").read_text()
    assert "--microkernels is for an operator" in mistake("compile", "--microkernels", c, "-o", folder)

    best = ktiree.Runtime(target=runnable_targets()[0].name)
    if runnable_targets()[0].tuned:
        with pytest.warns(UserWarning, match="has no module for the target .* stands in"):
            assert (Operator.load(folder, runtime=best)(x) == x.cumsum(axis=1)).all()
    monkeypatch.setenv("KTIREE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(toolchain, "compile_module", lambda *_, **__: pytest.fail("it compiled"))
    assert (Operator.load(folder)(x) == x.cumsum(axis=1)).all()
    with pytest.raises(ktiree.Error, match="pip install ziglang"):
        Operator.compile(CALL, microkernels=c)
    if runnable_targets()[0].tuned:
        with pytest.raises(ktiree.CheckpointError, match=r"ziglang are installed, .* --microkernels .*microkernels\.c"):
            Operator.load(folder, runtime=best)
    shutil.copyfile(mlir, folder / "microkernels.c")
    with pytest.raises(ktiree.CheckpointError, match=r"microkernels\.c is missing or fails its checksum"):
        Operator.load(folder)
