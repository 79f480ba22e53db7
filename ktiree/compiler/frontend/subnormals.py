"""Functions that tell a subnormal argument from zero. They read its bits, as IREE's workers flush it in arithmetic."""

import math
from collections.abc import Callable

from ktiree.compiler.frontend.formulas import Number, where

_MANTISSA_BITS = {"bf16": 7, "f16": 10, "f32": 23, "f64": 52}
_LOWEST_EXPONENT = {"f32": -149, "f64": -1074}


def floor(x: Number) -> Number:
    return where(_is_subnormal(x) & (x.bits() < 0), -1.0, x.floor())


def ceil(x: Number) -> Number:
    return where(_is_subnormal(x) & (x.bits() > 0), 1.0, x.apply("math.ceil"))


def logarithm(function: Callable[[Number], Number], x: Number, base: float) -> Number:
    """Applies `function`, the logarithm to `base`, to an f32 or an f64."""
    result = function(_normalized(x))
    return where(_is_subnormal(x), result + _LOWEST_EXPONENT[str(x.type)] * math.log(2, base), result)


def root(function: Callable[[Number], Number], x: Number, degree: int) -> Number:
    """Applies `function`, which raises to the power of 1 / `degree`, to an f32 or an f64."""
    result = function(_normalized(x))
    return where(_is_subnormal(x), result * 2.0 ** (_LOWEST_EXPONENT[str(x.type)] / degree), result)


def _normalized(x: Number) -> Number:
    """Returns a subnormal as a multiple of the smallest one, and any other value as it is."""
    offset = x.like(2.0 ** _MANTISSA_BITS[str(x.type)])
    shifted = (x.bits() | offset.bits()).apply("arith.bitcast", to=x.type)
    return where(_is_subnormal(x), shifted - offset.with_sign_of(shifted), x)


def _is_subnormal(x: Number) -> Number:
    size = x.bits() & ((1 << (x.width - 1)) - 1)
    return (size - 1).is_below_unsigned((1 << _MANTISSA_BITS[str(x.type)]) - 1)
