"""The functions in users' operators are accurate over their whole range, and no operand traps."""

import itertools
import math
import re

import ml_dtypes
import numpy as np
import pytest
from emulation import is_not_the_best
from operator_cases import FLOATS, INTEGERS, TYPES, Case, assert_exact, results_of
from sources import function

import ktiree
from ktiree import Operator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The references overflow on purpose.

# The most units in the last place by which a function may be off.
BOUNDS = {"f16": 1, "bf16": 1, "f32": 6, "f64": 6}
FUNCTIONS = {
    # In float64, NumPy itself is off by several units at the hardest angles.
    "stablehlo.sine": lambda x: np.sin(np.longdouble(x)).astype(np.float64),
    "stablehlo.cosine": lambda x: np.cos(np.longdouble(x)).astype(np.float64),
    "stablehlo.tan": lambda x: np.tan(np.longdouble(x)).astype(np.float64),
    "stablehlo.exponential": np.exp,
    "stablehlo.exponential_minus_one": np.expm1,
    "stablehlo.log": np.log,
    "stablehlo.log_plus_one": np.log1p,
    "stablehlo.logistic": lambda x: 1 / (1 + np.exp(-x)),
    "stablehlo.tanh": np.tanh,
    "stablehlo.cbrt": np.cbrt,
    "stablehlo.sqrt": np.sqrt,
    "stablehlo.rsqrt": lambda x: 1 / np.sqrt(x),
    "stablehlo.power": np.power,
    "stablehlo.atan2": np.arctan2,
    **{
        f"chlo.{name}": getattr(np, name)
        for name in ("sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
    **{f"math.{name}": getattr(np, name) for name in ("exp2", "log2", "log10")},
    "chlo.erf": np.vectorize(math.erf),
    "chlo.erfc": np.vectorize(math.erfc),
}
EXACT_FUNCTIONS = {
    "stablehlo.remainder": np.fmod,
    "stablehlo.floor": np.floor,
    "stablehlo.ceil": np.ceil,
    "stablehlo.round_nearest_even": np.rint,
    "stablehlo.round_nearest_afz": lambda x: np.trunc(x) + np.copysign(np.abs(np.modf(x)[0]) >= 0.5, x),
    "math.trunc": np.trunc,
}
KEEP_SUBNORMALS = r"log\d*$|sqrt|cbrt|floor|ceil"
SPECIAL = [0.0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, np.nan]
SPECIAL += [-each for each in SPECIAL]
# The f32 and the f64 that lie closest to a multiple of pi/2.
HARDEST_ANGLES = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]


def whole_range(dtype, seed=0):
    """Returns values of every exponent and both signs, and many more where functions bend or overflow."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    sizes = [
        np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, 4000)),
        np.exp2(rng.uniform(-12, 18, 4000)),
        1 + np.exp2(rng.uniform(-info.nmant, 0, 1000)) * rng.choice([-1, 1], 1000),
        rng.uniform(0, 1.1 * info.maxexp, 2000),
        rng.integers(0, 40, 1000),
        np.arange(1000) * (np.pi / 2),
        [*HARDEST_ANGLES, float(info.max), float(info.tiny), float(info.smallest_subnormal), 0.5 - float(info.eps) / 4],
    ]
    values = rng.permutation(np.concatenate(sizes))
    return (values * rng.choice([-1, 1], len(values))).astype(dtype)


def flushed(x, dtype):
    """Replaces subnormal values by zero, as IREE's workers do. Those of f16 are normal in f32, and stay."""
    return x if dtype == np.float16 else np.where(np.abs(x) < float(ml_dtypes.finfo(dtype).tiny), x * 0, x)


def function_case(name, reference, dtype):
    pairs = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T
    arguments = [np.concatenate([pairs[at], whole_range(dtype, at)]) for at in range(getattr(reference, "nin", 1))]
    if name == "stablehlo.power":  # Half of the powers are made to lie in range.
        base, exponent = (each[pairs.shape[1] :: 2] for each in arguments)
        limit = ml_dtypes.finfo(dtype).maxexp
        exponent[:] = np.linspace(-limit, limit, len(base)) / np.log2(np.abs(base.astype(np.float64)))
    operands = ", ".join(["%a", "%b"][: len(arguments)])
    return Case(f'%y = "{name}"({operands}) : ({operands.replace("%", "!")}) -> !y', arguments, arguments[:1], True)


def errors_in_ulps(result, expected):
    """Returns infinity where a NaN, an infinity or the sign of a zero is wrong."""
    dtype, info = result.dtype.type, ml_dtypes.finfo(result.dtype)
    result, rounded = result.astype(np.float64), expected.astype(dtype).astype(np.float64)
    unit = np.ldexp(float(info.eps), np.frexp(np.maximum(np.abs(expected), float(info.tiny)))[1] - 1)
    errors = np.nan_to_num(np.abs(result - expected) / unit, nan=np.inf, posinf=np.inf)
    errors[(result == rounded) | (result == flushed(rounded, dtype)) | (np.isnan(result) & np.isnan(expected))] = 0
    errors[(expected == 0) & (np.signbit(result) != np.signbit(expected))] = np.inf
    return errors


def worst_error(reference, arguments, result, *, may_flush):
    """Returns the largest error, the arguments that have it, and their result."""
    wide = [each.astype(np.float64) for each in arguments]
    choices = itertools.product(*([each, flushed(each, result.dtype.type)] for each in wide)) if may_flush else [wide]
    errors = np.min([errors_in_ulps(result, reference(*each)) for each in choices], axis=0)
    return errors.max(), [each[errors.argmax()] for each in wide], result[errors.argmax()]


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.exhaustive(when=lambda runtime, element: element in ("f16", "bf16") or is_not_the_best(runtime))
def test_functions_over_their_whole_range(runtime, element):
    references = FUNCTIONS | EXACT_FUNCTIONS
    cases = [function_case(name, reference, FLOATS[element]) for name, reference in references.items()]
    faults = {}
    for name, case, (result,) in zip(references, cases, results_of(cases, runtime), strict=True):
        worst = worst_error(references[name], case.arguments, result, may_flush=not re.search(KEEP_SUBNORMALS, name))
        if worst[0] > (0 if name in EXACT_FUNCTIONS else BOUNDS[element]):
            faults[name] = worst
    assert faults == {}


def edges(element):
    """Returns the values of a type at which operations overflow, round or change their meaning."""
    if element == "i1":
        return np.array([False, True])
    if element in INTEGERS:
        info = np.iinfo(INTEGERS[element])
        values = [info.min, -7, -2, -1, 0, 1, 2, 3, info.bits - 1, info.bits, 100, info.max // 2 + 1, info.max]
        return np.array([each for each in values if each >= info.min], info.dtype)
    sizes = [0, 0.75, 1, 2.5, 127.5, 300, 1 + 2**-8 + 2**-20, 1e-6, 2**31, 2**32, 1e10, 2**63, 2**64, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], np.float64).astype(FLOATS[element])


def binary_case(name, element, reference):
    """`reference` takes Python's integers and the width. Its result wraps."""
    a, b = (each.ravel() for each in np.meshgrid(edges(element), edges(element)))
    exact = [reference(int(x), int(y), a.itemsize * 8) % 2**64 for x, y in zip(a, b, strict=True)]
    return Case(f"%y = {name} %a, %b : !a", [a, b], [np.array(exact, np.uint64).astype(a.dtype)])


def quotient(a, b, _):
    return abs(a) // abs(b) * (-1 if a * b < 0 else 1) if b else -1


def remainder(a, b, _):
    return a - b * quotient(a, b, _)


def shift_left(a, b, bits):
    return a << b if 0 <= b < bits else 0


def shift_right_logical(a, b, bits):
    return a % 2**bits >> b if 0 <= b < bits else 0


def shift_right_arithmetic(a, b, bits):
    return (a + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) >> (b if 0 <= b < bits else bits)


def integer_power(a, b, bits):
    return pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0


@pytest.mark.parametrize("element", INTEGERS)
@pytest.mark.exhaustive(when=lambda element: element not in ("i32", "ui8"))
def test_integer_operations_on_all_edges(element):
    references = {
        "stablehlo.divide": quotient,
        "stablehlo.remainder": remainder,
        "stablehlo.power": integer_power,
        "stablehlo.shift_left": shift_left,
        "stablehlo.shift_right_logical": shift_right_logical,
        "stablehlo.shift_right_arithmetic": shift_right_arithmetic,
    }
    if element.startswith("i"):
        references |= {
            "arith.divsi": quotient,
            "arith.remsi": remainder,
            "arith.divui": lambda a, b, bits: quotient(a % 2**bits, b % 2**bits, bits),
            "arith.remui": lambda a, b, bits: remainder(a % 2**bits, b % 2**bits, bits),
            "arith.floordivsi": lambda a, b, _: a // b if b else -1,
            "arith.ceildivsi": lambda a, b, _: -(-a // b) if b else -1,
            "math.ipowi": integer_power,
            "arith.shli": shift_left,
            "arith.shrui": shift_right_logical,
            "arith.shrsi": shift_right_arithmetic,
        }
    assert_exact([binary_case(name, element, reference) for name, reference in references.items()])


def test_scalars_divide_by_zero_too():
    divide = Operator.compile(function("%a: i32, %b: i32", "i32", "%y = arith.divsi %a, %b : i32", "return %y : i32"))
    assert [divide(7, 0), divide(-(2**31), -1), divide(-7, 2)] == [-1, -(2**31), -3]


def conversion_case(source, target):
    values = edges(source)
    expected = values.astype(np.float64 if source in FLOATS else values.dtype).astype(TYPES[target])
    if source in FLOATS and target in INTEGERS:
        info = np.iinfo(expected.dtype)
        finite = np.nan_to_num(values.astype(np.float64))
        expected = np.array([min(max(int(each), info.min), info.max) for each in finite], info.dtype)
    return Case("%y = stablehlo.convert %a : (!a) -> !y", [values], [expected])


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.exhaustive(when=lambda runtime, source: source != "f32" or is_not_the_best(runtime))
def test_conversions_saturate_and_round(runtime, source):
    assert_exact([conversion_case(source, target) for target in TYPES], runtime)


def test_corners_of_the_specification():
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    x = np.array([-1.5, -0.0, np.inf, np.nan], np.float32)
    cube = "%e = stablehlo.constant dense<3.0> : !a\n%y = stablehlo.power %a, %e : !a"
    named = "%y = linalg.elementwise <div> ins(%a, %a : !a, !a) outs(%a : !a) -> !y"
    running_maximum = """%y = "stablehlo.reduce_window"(%a, %b) ({
        ^bb0(%left: !b, %right: !b):
          %larger = stablehlo.maximum %left, %right : !b
          stablehlo.return %larger : !b
        }) {window_dimensions = array<i64: 3>, padding = dense<[[2, 0]]> : tensor<1x2xi64>} : (!a, !b) -> !y"""
    softmax = "%y = linalg.softmax dimension(0) ins(%a : !a) outs(%a : !a) -> !y"
    twos = np.full(4, 2, np.float32)
    assert_exact(
        [
            Case("%y = stablehlo.add %a, %b : !a", [a, b], [a | b]),
            Case("%y = stablehlo.reduce_precision %a, format = e8m0 : !a", [x[2:]], [x[[2, 2]]]),
            Case(cube, [x], [x**3]),
            Case("%y = math.fpowi %a, %b : !a, !b", [x, np.full(4, 3, np.int32)], [x**3]),
            Case("%y = math.powf %a, %b : !a", [x, twos], [x**2], is_dynamic=True),
            Case("%y, %z = math.sincos %a : !a", [twos * 0], [twos * 0, twos / 2]),
            Case(named, [np.int32([0, 5])], [np.int32([-1, 1])]),
            Case(running_maximum, [np.int32([1, 5, 2]), np.array(3, np.int32)], [np.int32([3, 5, 5])]),
            Case(softmax, [np.float16(twos)], [np.float16(twos / 8)]),
        ]
    )


def test_unsigned_operands_of_a_matmul():
    a, b = np.uint8([[200, 3], [255, 128]]), np.uint8([[7, 250], [129, 1]])
    dot = "%y = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (!a, !b) -> !y"
    converting = """%left = stablehlo.convert %a : (!a) -> !y
        %right = stablehlo.convert %b : (!b) -> !y
        %y = stablehlo.dot %left, %right : (!y, !y) -> !y"""
    assert_exact([Case(dot, [a, b], [np.int32(a) @ b]), Case(converting, [a, b], [np.float32(a) @ b])])


def test_constant_exponents_are_multiplied_out(tmp_path):
    cube = function(
        "%x: !rows, %unused: i32",
        "!rows",
        "%three = stablehlo.constant dense<3.0> : tensor<f32>",
        "%y = chlo.broadcast_power %x, %three : (!rows, tensor<f32>) -> !rows",
        "return %y : !rows",
    )
    Operator.compile(cube).save(tmp_path, keep_sources=True)
    (lowered,) = tmp_path.glob("*/operator.mlir")
    assert "f64" not in lowered.read_text()


@pytest.mark.exhaustive(when=is_not_the_best)
def test_functions_in_a_fused_activation(runtime):
    """Identity weights pass the activation's arguments and results through unchanged."""
    source = function(
        "%gate: !rows, %up: !rows",
        "!rows",
        "%whole = stablehlo.floor %up : !rows",
        "%base = stablehlo.sine %gate : !rows",
        "%y = stablehlo.power %base, %whole : !rows",
        "return %y : !rows",
    )
    identity, rng = np.eye(32, dtype=np.float32), np.random.default_rng(0)
    weights = [np.c_[identity, 0 * identity], np.c_[0 * identity, identity], np.r_[identity, identity]]
    activation = Operator.compile(source, runtime=runtime)
    moe = ktiree.MoE(*(ktiree.quantize(each[None], "f32") for each in weights), activation=activation, runtime=runtime)
    gate, up = np.float32(rng.uniform(-1e6, 1e6, (50, 32))), np.float32(rng.uniform(-2, 4, (50, 32)))
    y = moe(np.c_[gate, up], np.zeros((50, 1), int), np.ones((50, 1)))[:, :32]
    assert errors_in_ulps(y, np.sin(np.float64(gate)) ** np.floor(up)).max() <= 4
