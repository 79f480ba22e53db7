"""Rewrites the StableHLO arithmetic that IREE lowers differently from the specification."""

import functools
import math
from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from ktiree.compiler.frontend import integers
from ktiree.compiler.frontend.formulas import Number, where
from ktiree.compiler.frontend.mlir import enclosing_kernel, name_of, rewrite
from ktiree.compiler.frontend.tensors import as_type, converted, is_unsigned, mapped, signless

_ALSO_IN_MATH = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan", "erf", "erfc")
_CONTRACTIONS = ("dot", "dot_general", "convolution", "einsum")


def expand_composites(module: Any) -> None:
    """Replaces each composite by a call of its decomposition, which the other rewrites see once it is inlined."""

    def call(composite: Any) -> list[Any]:
        types, callee = [each.type for each in composite.results], {"callee": composite.attributes["decomposition"]}
        return list(ir.Operation.create("func.call", types, list(composite.operands), callee).results)

    rewrite(module.operation, {"stablehlo.composite": call})


def rewrite_functions(module: Any) -> None:
    """Rewrites the functions that IREE would expand into inaccurate formulas."""
    rewrites: dict[str, Callable[[Any], Any]] = {f"chlo.{name}": _in_math for name in _ALSO_IN_MATH}
    rewrites |= dict.fromkeys(["stablehlo.logistic", "stablehlo.rsqrt", "chlo.erf_inv"], _in_f32)
    rewrite(module.operation, rewrites | {"math.sincos": _sine_and_cosine})


def rewrite_stablehlo(module: Any) -> None:
    rewrites: dict[str, Callable[[Any], Any]] = {
        "stablehlo.add": _add,
        "stablehlo.power": _power,
        "stablehlo.reduce_precision": _reduce_precision,
        **dict.fromkeys([f"stablehlo.{name}" for name in _CONTRACTIONS], _contraction),
    }
    rewrite(module.operation, rewrites)
    rewrite(module.operation, {"stablehlo.convert": _convert})


def _add(operation: Any) -> Any:
    """Rewrites the sum of two booleans as their OR."""
    if str(operation.result.type.element_type) != "i1":
        return None
    return _recreated(operation, "stablehlo.or", operation.result.type, list(operation.operands))


def _power(operation: Any) -> Any:
    """Rewrites an integer power, because IREE reads only the lowest six bits of the exponent."""
    if isinstance(operation.result.type.element_type, ir.FloatType) or enclosing_kernel(operation) is not None:
        return None
    operands = [signless(each) for each in operation.operands]
    formula = functools.partial(integers.power, is_signed=not is_unsigned(operation.result))
    return as_type(mapped(operands, operands[0].type.element_type, formula), operation.result.type)


def _reduce_precision(operation: Any) -> None:
    """Turns NaN into infinity when reducing to a format without a mantissa, which has no NaN."""
    if int(operation.attributes["mantissa_bits"]) == 0 and enclosing_kernel(operation) is None:
        values = operation.operands[0]
        operation.operands[0] = mapped([values], values.type.element_type, lambda x: where(x.is_nan(), math.inf, x))


def _contraction(operation: Any) -> None:
    """Converts unsigned operands to the result's type, which IREE would do as if they were signed."""
    if any(map(is_unsigned, operation.operands)):
        for at, operand in enumerate(operation.operands):
            operation.operands[at] = converted(operand, operation.result.type.element_type)


def _convert(operation: Any) -> Any:
    """Widens unsigned integers in linalg. IREE would fold the conversion into a matmul, and treat them as signed."""
    source, type = operation.operands[0], operation.result.type
    width = getattr(type.element_type, "width", 0)  # A complex or a quantized type has none.
    if not is_unsigned(source) or width <= source.type.element_type.width or enclosing_kernel(operation) is not None:
        return None
    name, element = "arith.extui", ir.IntegerType.get_signless(width)
    if isinstance(type.element_type, ir.FloatType):
        name, element = "arith.uitofp", type.element_type
    return as_type(mapped([signless(source)], element, lambda x: x.apply(name, to=element)), type)


def _sine_and_cosine(operation: Any) -> list[Any]:
    return [Number(operation.operands[0]).apply(name).value for name in ("math.sin", "math.cos")]


def _in_math(operation: Any) -> Any:
    element = operation.result.type.element_type
    if not isinstance(element, ir.FloatType) or enclosing_kernel(operation) is not None:
        return None
    name = name_of(operation).replace("chlo.", "math.")
    return as_type(mapped(list(operation.operands), element, lambda x: x.apply(name)), operation.result.type)


def _in_f32(operation: Any) -> Any:
    """Computes a function of 16-bit floats in f32, so that the steps of its formula do not overflow or round."""
    type = operation.result.type
    if str(type.element_type) not in ("f16", "bf16"):
        return None
    operands = [converted(each, ir.F32Type.get()) for each in operation.operands]
    wide = _recreated(operation, name_of(operation), ir.RankedTensorType.get(type.shape, ir.F32Type.get()), operands)
    return converted(wide, type.element_type)


def _recreated(operation: Any, name: str, type: Any, operands: list[Any]) -> Any:
    attributes = {key: operation.attributes[key] for key in operation.attributes}
    return ir.Operation.create(name, [type], operands, attributes).result
