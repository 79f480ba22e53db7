"""Operators that users write compute the right thing, and their mistakes are errors."""

import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from emulation import is_not_the_best
from paths import DATA
from reference import assert_rows_close, matrices, normal, routes
from sources import LAYER, SOFT_CAP, SUM, function

import ktiree
from ktiree import Operator
from ktiree.compiler import toolchain, user_operator

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f64": np.float64, "i1": bool}
TYPES |= {f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@pytest.mark.exhaustive(when=is_not_the_best)
def test_stablehlo_with_dynamic_shapes(runtime):
    soft_cap = Operator.compile(SOFT_CAP, runtime=runtime)
    assert repr(soft_cap) == "Operator(f(f32[?, ?], f32[]) -> f32[?, ?])"
    for x in (normal(1, 1), normal(300, 77, scale=20), normal(9, 40).T[::2], normal(0, 5), normal(5, 0)):
        np.testing.assert_allclose(soft_cap(x, 30), 30 * np.tanh(x / 30), rtol=1e-5, atol=1e-6)


def test_linalg_with_scalars_and_a_private_function(tmp_path):
    source = function(
        "%a: tensor<?x3xf32>, %b: tensor<3x?xf32>, %start: f32, %count: index",
        "!rows, index",
        "%c0 = arith.constant 0 : index  // Größe",
        "%c1 = arith.constant 1 : index",
        "%m = tensor.dim %a, %c0 : tensor<?x3xf32>",
        "%n = tensor.dim %b, %c1 : tensor<3x?xf32>",
        "%filled = call @full(%m, %n, %start) : (index, index, f32) -> !rows",
        "%y = linalg.matmul ins(%a, %b : tensor<?x3xf32>, tensor<3x?xf32>) outs(%filled : !rows) -> !rows",
        "%more = arith.addi %m, %count : index",
        "return %y, %more : !rows, index",
    ) + function(
        "%m: index, %n: index, %value: f32",
        "!rows",
        "%empty = tensor.empty(%m, %n) : !rows",
        "%y = linalg.fill ins(%value : f32) outs(%empty : !rows) -> !rows",
        "return %y : !rows",
    ).replace("func @f", "func private @full")
    (path := tmp_path / "saved on Windows.mlir").write_text(source, encoding="utf-8-sig", newline="\r\n")
    a, b = normal(5, 3), normal(3, 7)
    y, more = Operator.compile(str(path))(a, b, 0.5, 2**40)
    np.testing.assert_allclose(y, a @ b + 0.5, atol=1e-5)
    assert more == 2**40 + 5


def test_every_type_as_arrays_and_as_tensors():
    types = [f"tensor<?x{name}>" for name in TYPES]
    lines = [f"%y{i} = stablehlo.maximum %a{i}, %b{i} : {each}" for i, each in enumerate(types)]
    ending = f"return {', '.join(f'%y{i}' for i in range(len(types)))} : {', '.join(types)}"
    arguments = ", ".join(f"%{side}{i}: {each}" for side in "ab" for i, each in enumerate(types))
    larger = Operator.compile(function(arguments, ", ".join(types), *lines, ending))
    sides = [np.array([[0, -1, 2**40 + 1], [0, 3, 0]])[side] for side in (0, 1)]
    with np.errstate(over="ignore"):
        given = [values.astype(each) for values in sides for each in TYPES.values()]
    expected = list(map(np.maximum, given[: len(types)], given[len(types) :]))
    for result, wanted in zip(larger(*given), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    given[2] = torch.tensor(sides[0]).bfloat16()
    for result, wanted in zip(larger(*given), expected, strict=True):
        assert (str(result.dtype), result.tolist()) == (f"torch.{wanted.dtype}", wanted.tolist())


def test_what_jax_exports():
    softmax, x, bias = Operator.compile(DATA / "jax/softmax.mlir"), normal(4, 50), normal(50)
    shares, best = softmax(x, bias)
    assert_rows_close(shares, reference.softmax(x + bias), 1e-5)
    assert best.tolist() == x.argmax(-1).tolist()
    with pytest.raises(ktiree.ArgumentError, match=r"\[4, 50\], \[1\]: .* inconsistency between .*args\[1\]"):
        softmax(x, bias[:1])
    values, places = Operator.compile(DATA / "jax/top_k.mlir")(x[:3, :8])
    assert places.tolist() == np.argsort(-x[:3, :8])[:, :2].tolist()
    assert values.tolist() == np.take_along_axis(x[:3], places, 1).tolist()
    weight, x = ktiree.quantize(matrices(48, 64), "f32"), normal(7, 64)
    y = Operator.compile(DATA / "jax/linear.mlir", formats=["f32"])(x, weight)
    assert_rows_close(y, np.tanh(x @ weight.dequantize().T), 1e-5)


def test_jax_slices_pads_and_reshapes_dynamic_shapes():
    x = normal(5, 8)
    expected = np.pad(np.c_[-x[:, 4:], x[:, :4]], [(1, 0), (0, 1)]), x[:, 3], x[1:].reshape(-1, 4)
    for result, wanted in zip(Operator.compile(DATA / "jax/moves.mlir")(x), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.exhaustive(when=is_not_the_best)
def test_it_calls_our_kernels(runtime):
    layer = Operator.compile(LAYER, formats=["int4", "f16"], runtime=runtime)
    shapes = [(64, 40), (5, 96, 64), (5, 96, 64), (5, 64, 96)]
    w, *stacks = (ktiree.quantize(matrices(*shape, seed=i), "int4" if i else "f16") for i, shape in enumerate(shapes))
    for tokens in (1, 50):
        x, (ids, shares) = normal(tokens, 40), routes(tokens, 6, 2)  # One id names no expert.
        y, mixed = layer(x, w, ids := ids.astype(np.int32), shares, *stacks)
        assert_rows_close(mixed, reference.wide(x) @ w.dequantize().T, 1e-5)
        values = (each.dequantize() for each in stacks)
        assert_rows_close(
            y, reference.experts(np.tanh(mixed), ids, shares, *values, reference.ACTIVATIONS["gelu_tanh"]), 0.05
        )
    for arguments, message in [
        ((x[:, :39], w, ids, shares, *stacks), "weight does not fit the rest of @ktiree.linear, in line 2"),
        ((x, w, ids[1:], shares, *stacks), "ids does not fit the rest of @ktiree.moe, in line 4"),
        ((x, w, ids, shares, *stacks[::-1]), "gate does not fit"),
        ((x[:0], w, ids[:0], shares[:0], *stacks), "needs a row or more"),
        ((x, w.dequantize(), ids, shares, *stacks), "argument 2 of f must be a ktiree.Weight"),
        ((w, w, ids, shares, *stacks), "argument 1 of f must be an array"),
        ((x, stacks[0], ids, shares, *stacks), r"must have shape \[\?, \?\]"),
        ((x, ktiree.quantize(matrices(64, 40), "f32"), ids, shares, *stacks), "is in f32, but .* for int4, f16"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=message):
            layer(*arguments)


def test_wrong_arguments():
    soft_cap, x = Operator.compile(SOFT_CAP), normal(2, 3)
    for arguments, message in [
        ((x,), "takes 2 arguments, not 1"),
        ((x.astype(np.float64), 1), "argument 1 of f must be float32, not float64"),
        ((x[0], 1), r"argument 1 of f must have shape \[\?, \?\], not \[3\]"),
        ((x, [1.0]), r"argument 2 of f must have shape \[\]"),
        ((x, "1"), "argument 2 of f must be float32"),
        ((x, None), "argument 2 of f must be float32"),
        ((x, 1e300), "does not fit float32"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=message):
            soft_cap(*arguments)


def one_step(types, result, operation):
    arguments = ", ".join(f"%{name}: {each}" for name, each in zip("ab", types, strict=False))
    return function(arguments, result, f"%y = {operation} : ({', '.join(types)}) -> {result}", f"return %y : {result}")


TWO, SHAPE = ["!rows"] * 2, "tensor<2xi64>"
SOLVE = (
    '"stablehlo.triangular_solve"(%a, %b) '
    "{left_side = true, lower = true, unit_diagonal = true, transpose_a = #stablehlo<transpose ADJOINT>}"
)
# The frontend passes this on, and iree-compile fails.
GATHER = function(
    "%x: tensor<4xf32>, %ids: tensor<2x1xi32>",
    "tensor<2xf32>",
    "%y = tensor.gather %x[%ids] gather_dims([0]) : (tensor<4xf32>, tensor<2x1xi32>) -> tensor<2xf32>",
    "return %y : tensor<2xf32>",
)
HALF_ON_THE_HOST = function(
    "%x: tensor<f16>",
    "tensor<f16>",
    "%value = tensor.extract %x[] : tensor<f16>",
    "%negated = arith.negf %value : f16",
    "%y = tensor.from_elements %negated : tensor<f16>",
    "return %y : tensor<f16>",
)
HUGE = np.ones((2000, 2000), np.float32)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (SUM, (2, 3, 2, 3), (HUGE, normal(1, 1))),
        (one_step(TWO, "!rows", "stablehlo.dot %a, %b"), (2, 3, 3, 4), (HUGE, normal(1, 2000))),
        (one_step(TWO, "!rows", "chlo.broadcast_add %a, %b"), (2, 3, 1, 3), (HUGE, normal(2, 2))),
        (one_step(TWO, "!rows", "stablehlo.concatenate %a, %b, dim = 0"), (2, 3, 4, 3), (normal(1, 1), HUGE)),
        (one_step(["!rows"], "tensor<2x900xf32>", "stablehlo.slice %a [0:2, 0:900]"), (2, 900), (normal(2, 3),)),
        (
            one_step(["!rows", "tensor<90x90xf32>"], "tensor<90x90xf32>", "stablehlo.add %a, %b"),
            (90,) * 4,
            (normal(1, 1), normal(90, 90)),
        ),
        (
            one_step(["!rows", SHAPE], "!rows", "stablehlo.dynamic_reshape %a, %b"),
            (normal(2, 3), [3, 2]),
            (normal(2, 3), [3000, 2000]),
        ),
        (
            one_step(["!rows", SHAPE], "!rows", "stablehlo.dynamic_broadcast_in_dim %a, %b, dims = [0, 1]"),
            (normal(1, 3), [4, 3]),
            (normal(2, 3), [3000, 2000]),
        ),
        (
            one_step([SHAPE], "!rows", "stablehlo.dynamic_iota %a, dim = 0"),
            ([2, 3],),
            ([2**32, 2**32],),
        ),
    ],
    ids=["add", "dot", "broadcast", "concatenate", "slice", "static", "reshape", "broadcast to", "overflow"],
)
def test_sizes_that_disagree(source, good, bad):
    operator = Operator.compile(source)
    with pytest.raises(ktiree.ArgumentError, match="f cannot take the shapes"):
        operator(*bad)
    if isinstance(good[0], int):
        good = [normal(*good[at : at + 2]) for at in range(0, len(good), 2)]
    assert np.isfinite(operator(*good)).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOFT_CAP.replace("tanh", "tanhh"), r"the operator, line 3: .*stablehlo.tanhh.*\n +%squashed = "),
        (SOFT_CAP.replace("%squashed, %cap", "%squashd, %cap"), "line 4: use of undeclared"),
        (SOFT_CAP[:-1], "line [56]"),
        ("module {}", "one public func.func, but has 0"),
        (SUM + SUM.replace("@f", "@g"), "has 2 @f @g"),
        (SUM.replace("xf32", "xcomplex<f32>"), "line 1: an operator cannot take or give tensor<.*complex"),
        (LAYER.replace("ktiree.linear", "ktiree.matmul"), "line 2: there is no @ktiree.matmul"),
        (LAYER.replace("tanh %mixed", "tanh %w"), "line 3: a packed weight can only go to"),
        (LAYER.replace("gelu_tanh", "tanh"), "line 4: activation must be one of"),
        (
            SUM.replace(
                "stablehlo.add %a, %b : tensor<?x?xf32>",
                "stablehlo.custom_call @mine(%a) : (tensor<?x?xf32>) -> tensor<?x?xf32>",
            ),
            "line 2",
        ),
        (one_step([], "tensor<ui32>", '"stablehlo.replica_id"()'), "line 2: stablehlo.replica_id is not supported"),
        (
            one_step(["tensor<2x2xf32>"] * 2, "tensor<2x2xf32>", SOLVE),
            "line 2: IREE cannot compile stablehlo.triangular_s",
        ),
        (GATHER, r"^the operator, line 2: IREE cannot compile tensor.gather: .*\n +%y = .*$"),
        (HALF_ON_THE_HOST, "line 3: arith.negf cannot work on f16"),
        ("nowhere.mlir", "cannot read nowhere.mlir"),
        (3, "text or a path"),
    ],
    ids=range(16),
)
def test_sources_that_are_refused(source, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        Operator.compile(source)


def test_bytecode_is_refused(tmp_path):
    (tmp_path / "f.mlirbc").write_bytes(b"ML\xefR\x0d")
    with pytest.raises(ktiree.ArgumentError, match="bytecode; give its text"):
        Operator.compile(tmp_path / "f.mlirbc")


def test_it_is_cached_by_content(tmp_path, monkeypatch):
    Operator.compile(SUM)
    monkeypatch.setattr(toolchain, "compile_module", None)
    monkeypatch.setattr(user_operator, "ask", None)
    (path := tmp_path / "sum.mlir").write_text(SUM)
    assert Operator.compile(path)([[1]], [[2.5]]).tolist() == [[3.5]]
    path.write_text(SUM.replace("add", "subtract"))
    with pytest.raises(TypeError, match="not callable"):
        Operator.compile(path)


def test_results_outlive_their_runtime():
    with ktiree.Runtime(threads=2, shards=2) as runtime:
        y = (add := Operator.compile(SUM, runtime=runtime))(HUGE, HUGE)
    assert (y == 2).all()
    with pytest.raises(ktiree.Error, match="runtime is closed"):
        add(HUGE, HUGE)
