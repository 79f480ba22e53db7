"""Replaces the scalar operations that IREE gets wrong for some operands, or cannot link, by formulas in `arith`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from ktiree.compiler.frontend import exponentials, integers, rounding, subnormals, trigonometry
from ktiree.compiler.frontend.formulas import Number, where
from ktiree.compiler.frontend.mlir import enclosing_kernel, name_of, operations_in, producer, replace, run_passes

_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "math.acos": trigonometry.acos,
    "math.acosh": exponentials.acosh,
    "math.asin": trigonometry.asin,
    "math.asinh": exponentials.asinh,
    "math.atan": trigonometry.atan,
    "math.atan2": trigonometry.atan2,
    "math.atanh": exponentials.atanh,
    "math.cbrt": exponentials.cbrt,
    "math.cos": trigonometry.cos,
    "math.cosh": exponentials.cosh,
    "math.erf": exponentials.erf,
    "math.erfc": exponentials.erfc,
    "math.exp": exponentials.exp,
    "math.exp2": exponentials.exp2,
    "math.expm1": exponentials.expm1,
    "math.log": exponentials.log,
    "math.log10": exponentials.log10,
    "math.log1p": exponentials.log1p,
    "math.log2": exponentials.log2,
    "math.powf": exponentials.power,
    "math.sin": trigonometry.sin,
    "math.sinh": exponentials.sinh,
    "math.tan": trigonometry.tan,
    "math.tanh": exponentials.tanh,
}
# Up to f32, IREE's own approximations of these are accurate over the whole range, and faster.
_ACCURATE_IN_IREE = ("math.exp", "math.tanh", "math.log", "math.log1p", "math.expm1", "math.log2", "math.erf")
_LOGARITHMS = {"math.log": math.e, "math.log2": 2, "math.log10": 10}
_ROOTS = {"math.sqrt": 2, "math.rsqrt": -2, "math.cbrt": 3}
_PRECISION_OF_F32, _PRECISION_OF_F64 = 34, 56  # In bits, with some to spare.
_DIVISIONS = [f"arith.{name}" for name in ("divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi")]
_SHIFTS = ("arith.shli", "arith.shrsi", "arith.shrui")
_PRINTED_WITH_BODY = {"linalg.generic", "linalg.map", "linalg.reduce"}

Formula = Callable[..., Number]


def replace_all(module: Any) -> None:
    """Replaces the operations in a module that has been lowered to linalg."""
    softmaxes = (each for each in operations_in(module.operation) if name_of(each) == "linalg.softmax")
    if any(str(each.operands[0].type.element_type) != "f32" for each in softmaxes):
        run_passes(module, "func.func(iree-codegen-decompose-softmax)")
    parents = {name_of(each.parent) for each in operations_in(module.operation) if _formula(each)}
    # The body of a named operation is not printed, so a change to it would be lost.
    if any(name.startswith("linalg.") for name in parents - _PRINTED_WITH_BODY):
        run_passes(module, "linalg-generalize-named-ops")
    for operation in operations_in(module.operation):
        if formula := _formula(operation):
            with ir.InsertionPoint(operation), operation.location:
                replace(operation, [formula(*map(Number, operation.operands)).value])
    run_passes(module, "cse")


def _formula(operation: Any) -> Formula | None:
    """Returns what replaces an operation, as a function of its operands, or None if it stays."""
    name = name_of(operation)
    if not name.startswith(("arith.", "math.")) or isinstance(type := operation.results[0].type, ir.ShapedType):
        return None
    if name in _DIVISIONS and (_known_value(operation.operands[1]) or 0) <= 0:
        return functools.partial(integers.divide, name)
    if name in _SHIFTS and _known_value(operation.operands[1]) not in range(Number(operation.result).width):
        return functools.partial(integers.shift, name)
    if name in ("arith.fptosi", "arith.fptoui"):
        return functools.partial(integers.from_float, type=type, is_signed=name == "arith.fptosi")
    if name == "math.ipowi":
        return integers.power
    # Outside of kernels, IREE's virtual machine calls the C library.
    return _float_formula(operation) if enclosing_kernel(operation) is not None else None


def _float_formula(operation: Any) -> Formula | None:
    name, type = name_of(operation), operation.result.type
    if str(type) not in ("f16", "bf16", "f32", "f64"):
        return None
    if name in ("math.powf", "math.fpowi") and (exponent := _known_value(operation.operands[1])) in (1, 2, 3, 4):
        return lambda base, _: _converted(functools.reduce(Number.__mul__, [_widened(base)] * int(exponent)), type)
    if name == "math.fpowi":
        return lambda base, count: _converted(
            _function("math.powf", type, _widened(base), count.apply("arith.sitofp", to="f64")), type
        )
    if name in _FUNCTIONS or name in _ROOTS:
        return lambda *operands: _converted(_function(name, type, *map(_widened, operands)), type)
    if name in ("arith.maxnumf", "arith.minnumf") and str(type) == "f16":  # LLVM would call the C library.
        return lambda a, b: where(b.is_nan() | (a > b if name == "arith.maxnumf" else a < b), a, b)
    if name == "arith.remf" and type.width == 64:
        return rounding.remainder
    if name == "arith.remf" and str(type) == "f16":
        return lambda x, y: _converted(_widened(x).apply(name, _widened(y)), type)
    if name == "arith.truncf" and (str(type) == "f16" or (type.width, operation.operands[0].type.width) == (16, 64)):
        return None if "roundingmode" in operation.attributes else functools.partial(rounding.narrowed, type=type)
    return {"math.floor": subnormals.floor, "math.ceil": subnormals.ceil}.get(name)


def _function(name: str, type: Any, *operands: Number) -> Number:
    """Emits a math function of f32 or f64 operands, accurate enough for `type`. The result may be wider."""

    def plain(*values: Number) -> Number:
        if name not in _FUNCTIONS or (name in _ACCURATE_IN_IREE and type.width < 64):
            return values[0].apply(name)
        precision = _PRECISION_OF_F64 if type.width == 64 else _PRECISION_OF_F32
        return _FUNCTIONS[name](*(_converted(each, ir.F64Type.get()) for each in values), precision)

    if name in _LOGARITHMS:
        return subnormals.logarithm(plain, operands[0], _LOGARITHMS[name])
    if name in _ROOTS:
        return subnormals.root(plain, operands[0], _ROOTS[name])
    if name == "math.erf" and type.width < 64:  # IREE's loses the sign of zero.
        return plain(*operands).with_sign_of(operands[0])
    return plain(*operands)


def _widened(x: Number) -> Number:
    return x if x.width >= 32 else x.apply("arith.extf", to="f32")


def _converted(x: Number, type: Any) -> Number:
    if x.type == type:
        return x
    if type.width == 16:
        return rounding.narrowed(x, type)
    return x.apply("arith.extf" if type.width > x.width else "arith.truncf", to=type)


def _known_value(value: Any) -> float | None:
    """Returns the value of a constant scalar or of a splat tensor, or None if that is not obviously one."""
    if (operation := producer(value)) is None:
        kernel = value.owner.owner
        is_input = name_of(kernel) == "linalg.generic" and value.arg_number < len(kernel.inputs)
        return _known_value(kernel.inputs[value.arg_number]) if is_input else None
    name = name_of(operation)
    if name == "arith.constant":
        attribute = operation.value
        if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
            attribute = attribute.get_splat_value()
        return attribute.value if isinstance(attribute, ir.FloatAttr | ir.IntegerAttr) else None
    if name in ("linalg.fill", "linalg.generic") and len(operation.results) == 1:
        last = list(operation.regions[0].blocks[0])[-1]
        return _known_value(operation.operands[0] if name == "linalg.fill" else last.operands[0])
    return _known_value(operation.operands[0]) if name in ("tensor.cast", "tensor.extract") else None
