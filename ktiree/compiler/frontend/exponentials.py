"""Exponentials, logarithms and the functions that are built on them, in f64.

`precision` is the number of bits to which a series is summed. Subnormal arguments count as zero.
"""

import math
import sys
from decimal import Decimal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ktiree.compiler.frontend.formulas import Number, Operand, leading_bits, polynomial, power_series, where

_SMALLEST_NORMAL = sys.float_info.min
# ln 2 in two parts. The first has 32 bits, so its product with any exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
_LARGEST_RATIO = 0.172  # Of (m - 1) / (m + 1), for m between sqrt(1/2) and sqrt(2).
_ONE_IS_NEGLIGIBLE = 40.0  # Compared with e to this power.


def exp(x: Number, precision: int, tail: Operand = 0.0) -> Number:
    """Returns e to the power of `x + tail`, where `tail` is a small correction that `x` is too short to hold."""
    bounded = x.clamped(-750.0, 710.0)
    exponent, fraction = _split_exp(bounded, where(bounded.equals(x), tail, x.like(0.0)), precision)
    half = (exponent * 0.5).floor()  # The whole exponent may be out of range though the result is not.
    return (fraction + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)


def exp2(x: Number, precision: int) -> Number:
    high = where(x.is_finite(), leading_bits(x, 21), x)
    rest = x * _LN2_LOW + (x - high) * _LN2_HIGH
    return exp(high * _LN2_HIGH, precision, rest)


def expm1(x: Number, precision: int) -> Number:
    exponent, fraction = _split_exp(x.clamped(-_ONE_IS_NEGLIGIBLE, 710.0), 0.0, precision)
    half_scale = _power_of_two(exponent - 1.0)
    result = (half_scale * fraction + (half_scale - 0.5)) * 2.0
    return where(abs(x) < 2.0**-54, x, result)


def log(x: Number, precision: int) -> Number:
    exponent, mantissa = _split_float(x)
    result = exponent * _LN2_HIGH + (_log_near_one(mantissa, precision) + exponent * _LN2_LOW)
    return _with_special_logarithms(x, result)


def log2(x: Number, precision: int) -> Number:
    exponent, mantissa = _split_float(x)
    return _with_special_logarithms(x, exponent + _log_near_one(mantissa, precision) * math.log2(math.e))


def log10(x: Number, precision: int) -> Number:
    return log(x, precision) * math.log10(math.e)


def log1p(x: Number, precision: int) -> Number:
    rounded = x + 1.0
    result = log(rounded, precision)
    corrected = result + (x - (rounded - 1.0)) / rounded
    return where(abs(x) < 2.0**-54, x, where(result.is_finite(), corrected, result))


def power(base: Number, exponent: Number, precision: int) -> Number:
    """Returns `base` to the power of `exponent`, with the special cases of IEEE 754's `pow`."""
    size = abs(base)
    if precision < sys.float_info.mant_dig:
        result = exp(exponent * log(size, precision), precision)
    else:
        # The exponent multiplies the logarithm's rounding error, by up to 700.
        log_high, log_low = _extended_log(size, precision)
        log_high = _with_special_logarithms(size, log_high)
        high = where(exponent.is_finite(), leading_bits(exponent, 26), exponent)
        result = exp(high * log_high, precision, (exponent - high) * log_high + exponent * log_low)
    is_whole = exponent.floor().equals(exponent)
    is_odd = is_whole & ~(exponent * 0.5).floor().equals(exponent * 0.5)
    result = where(size.equals(1.0) & ~exponent.is_nan(), 1.0, result)
    result = where(is_odd, result.with_sign_of(base), result)
    result = where((base < 0.0) & base.is_finite() & ~is_whole, math.nan, result)
    return where(exponent.equals(0.0) | base.equals(1.0), 1.0, result)


def cbrt(x: Number, precision: int) -> Number:
    size = abs(x)
    guess = exp(log(size, 32) * (1 / 3), 32)
    root = guess + (size / (guess * guess) - guess) * (1 / 3)  # A step of Newton's method doubles the bits.
    return where(size < _SMALLEST_NORMAL, 0.0, where(x.is_finite(), root, x)).with_sign_of(x)


def sinh(x: Number, precision: int) -> Number:
    size = abs(x)
    grown = expm1(size, precision)
    result = where(size > _ONE_IS_NEGLIGIBLE, cosh(x, precision), (grown + grown / (grown + 1.0)) * 0.5)
    return result.with_sign_of(x)


def cosh(x: Number, precision: int) -> Number:
    root = exp(abs(x) * 0.5, precision)  # e^x overflows before its half does.
    return root * 0.5 * root + 0.5 / (root * root)


def tanh(x: Number, precision: int) -> Number:
    grown = expm1((abs(x) * 2.0).clamped(0.0, _ONE_IS_NEGLIGIBLE), precision)
    return (grown / (grown + 2.0)).with_sign_of(x)


def asinh(x: Number, precision: int) -> Number:
    size = abs(x)
    return _log_of_sum(size, size + size * size / (1.0 + (size * size + 1.0).sqrt()), precision).with_sign_of(x)


def acosh(x: Number, precision: int) -> Number:
    excess = x - 1.0
    return where(x < 1.0, math.nan, _log_of_sum(x, excess + (excess * (x + 1.0)).sqrt(), precision))


def atanh(x: Number, precision: int) -> Number:
    size = abs(x)
    return (log1p(size * 2.0 / (1.0 - size), precision) * 0.5).with_sign_of(x)


def erf(x: Number, precision: int) -> Number:
    size = abs(x)
    return where(size < 0.5, _erf_near_zero(x, precision), (1.0 - _erfc_far_out(size, precision)).with_sign_of(x))


def erfc(x: Number, precision: int) -> Number:
    if precision < sys.float_info.mant_dig:
        tail = _erfc_of_f32(abs(x), precision)
    else:
        tail = where(abs(x) < 0.5, 1.0 - _erf_near_zero(abs(x), precision), _erfc_far_out(abs(x), precision))
    return where(x < 0.0, 2.0 - tail, tail)


def _split_exp(x: Number, tail: Operand, precision: int) -> tuple[Number, Number]:
    """Returns a whole n and a small f, so that e^(x + tail) = 2^n * (1 + f)."""
    exponent = (x * math.log2(math.e) + 0.5).floor()
    rest = (x - exponent * _LN2_HIGH) + (tail - exponent * _LN2_LOW)
    return exponent, rest + rest * rest * power_series(rest, lambda n: 1 / math.factorial(n + 2), 0.35, precision - 2)


def _power_of_two(exponent: Number) -> Number:
    """Returns 2^exponent. Adding 2^52 moves the integer into the low mantissa bits, which shift into the exponent."""
    return ((exponent + (2.0**52 + 1023)).bits() << 52).apply("arith.bitcast", to=exponent.type)


def _split_float(x: Number) -> tuple[Number, Number]:
    """Returns a whole n and an m between sqrt(1/2) and sqrt(2), so that x = 2^n * m."""
    exponent = (x.bits() - _BITS_OF_ROOT_HALF) >> 52
    mantissa = (x.bits() - (exponent << 52)).apply("arith.bitcast", to=x.type)
    return exponent.apply("arith.trunci", to="i32").apply("arith.sitofp", to=x.type), mantissa


def _log_near_one(mantissa: Number, precision: int) -> Number:
    """Returns ln m as 2 atanh(s), with s = (m - 1) / (m + 1). The largest term of the sum is exact."""
    excess = mantissa - 1.0
    ratio = excess / (mantissa + 1.0)
    square = ratio * ratio
    series = power_series(square, lambda n: 2 / (2 * n + 3), _LARGEST_RATIO**2, precision - 5)
    return excess - ratio * (excess - square * series)


def _extended_log(x: Number, precision: int) -> tuple[Number, Number]:
    """Returns ln x to about 64 bits, as a part of 26 bits and the rest."""
    exponent, mantissa = _split_float(x)
    excess = mantissa - 1.0
    # atanh(s) = atanh(h) + atanh((s - h) / (1 - s h)), where h is so short that its cube is exact.
    ratio = excess / (mantissa + 1.0)
    short, excess_high = leading_bits(ratio, 17), leading_bits(excess, 26)
    residue = ((excess - short * 2.0) - short * excess_high) - short * (excess - excess_high)
    step = residue / ((mantissa + 1.0) * (1.0 - ratio * short))
    square = short * short
    cube = square * short
    third = leading_bits(cube * (1 / 3), 26)
    series = power_series(square, lambda n: 1 / (2 * n + 5), _LARGEST_RATIO**2, precision)
    small = step + ((cube - third * 3.0) + step * step * step) * (1 / 3) + cube * square * series
    small = small * 2.0 + exponent * _LN2_LOW
    high = leading_bits(exponent * _LN2_HIGH + (short + third) * 2.0 + small, 26)
    return high, (((exponent * _LN2_HIGH - high) + short * 2.0) + third * 2.0) + small


def _with_special_logarithms(x: Number, result: Number) -> Number:
    result = where(x < 0.0, math.nan, where(x < math.inf, result, x))
    return where(abs(x) < _SMALLEST_NORMAL, -math.inf, result)


def _log_of_sum(x: Number, sum_less_one: Number, precision: int) -> Number:
    """Returns ln(x + sqrt(x^2 ± 1)). Where x^2 could overflow, that is ln(2x)."""
    is_large = x > 2.0**60
    result = log1p(where(is_large, x, sum_less_one), precision)
    return where(is_large, result + math.log(2), result)


def _erf_near_zero(x: Number, precision: int) -> Number:
    scale = 2 / math.sqrt(math.pi)
    return x * power_series(x * x, lambda n: scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)), 0.25, precision)


def _erfc_of_f32(x: Number, precision: int) -> Number:
    """Returns erfc faster than the integral does, for GELU: erfc(x) e^(x^2) is nearly a polynomial in 1 / (x + 3)."""
    largest = 10.5  # From here on, the result is zero in f32.
    scaled = np.vectorize(lambda t: math.erfc(1 / t - 3) * math.exp((1 / t - 3) ** 2))
    fit = Chebyshev.interpolate(scaled, 12, [1 / (largest + 3), 1 / 3]).convert(kind=Polynomial)
    x = x.clamped(0.0, largest)
    return polynomial(1.0 / (x + 3.0), list(map(float, fit.coef))) * exp(-(x * x), precision)


def _erfc_far_out(x: Number, precision: int) -> Number:
    """Integrates erfc(x) = (2x / pi) e^(-x^2) * integral of e^(-t^2) / (t^2 + x^2) by the trapezoidal rule.

    With steps of 1/2 its error is e^(-4 pi^2), plus the residue of the pole at t = ix while x < 2 pi.
    """
    x = x.clamped(0.5, 28.0)
    square, high = x * x, leading_bits(x, 26)
    total = x.like(0.0)
    for n in range(math.ceil(2 * math.sqrt(precision * math.log(2))), 0, -1):
        total = total + math.exp(-n * n / 4) / (square + n * n / 4)
    gaussian = exp(-(high * high), precision, (high - x) * (high + x))
    pole = where(x < 2 * math.pi, 2.0 / expm1(x * (4 * math.pi), precision), 0.0)
    return (total + 0.5 / square) * (x * (1 / math.pi)) * gaussian - pole
