"""Float operations whose results are exact, or rounded once: remainders, and conversions to narrower types."""

import math
import sys
from typing import Any

from ktiree.compiler.frontend.formulas import Number, leading_bits, where


def narrowed(x: Number, type: Any) -> Number:
    """Rounds an f32 or an f64 to the nearest f16 or bf16. IREE's own routine rounds twice, and flushes subnormals."""
    if x.width == 64:
        x = _rounded_to_odd(x)
    result = x.apply("arith.truncf", to=type)
    if str(type) == "bf16":
        return result
    # Added to 0.5, an f32's last bit has the same value as a subnormal f16's.
    subnormal = (((abs(x) + 0.5).bits() & 0x7FF) | ((x.bits() >> 16) & 0x8000)).apply("arith.trunci", to="i16")
    return where(abs(x) < 2.0**-14, subnormal, result.bits()).apply("arith.bitcast", to=type)


def remainder(x: Number, y: Number) -> Number:
    """Returns C's `fmod` of two f64s.

    With x = a * 2^i and y = b * 2^j in whole numbers, that is (a * 2^(i - j) mod b) * 2^j.
    """
    (a, i), (b, j) = _mantissa_and_exponent(x), _mantissa_and_exponent(y)
    distance, factor = i - j, a.like(1)
    for bit in reversed(range(11)):
        factor = _multiply_modulo(factor, factor, b) << ((distance >> bit) & 1)
        factor = where(factor >= b, factor - b, factor)
    unit = (j << 52).apply("arith.bitcast", to=x.type)
    result = _multiply_modulo(a, factor, b).apply("arith.sitofp", to=x.type) * 2.0**-52 * unit
    result = where(abs(x) < abs(y), x, result.with_sign_of(x))
    return where(x.is_finite() & (abs(y) >= sys.float_info.min), result, math.nan)


def _rounded_to_odd(x: Number) -> Number:
    """Truncates an f64 to an f32 whose last bit is set if bits were lost, so that it can be rounded again."""
    short = leading_bits(x, 24)
    sticky = (short.bits() | 2**29).apply("arith.bitcast", to=x.type)
    return where(short.equals(x), x, sticky).apply("arith.truncf", to="f32")


def _mantissa_and_exponent(x: Number) -> tuple[Number, Number]:
    return (x.bits() & (2**52 - 1)) | 2**52, (x.bits() >> 52) & 0x7FF


def _multiply_modulo(a: Number, b: Number, modulus: Number) -> Number:
    """Returns a * b mod `modulus`, all of 53 bits. The products wrap, but their difference is small, and so right."""
    a_float, b_float, divisor = (each.apply("arith.sitofp", to="f64") for each in (a, b, modulus))
    quotient = (a_float * b_float / divisor).apply("arith.fptosi", to=a.type)
    return (a * b - (quotient - 8) * modulus).apply("arith.remsi", modulus)
