"""Trigonometric functions and their inverses, in f64. `precision` is the number of bits to which a series is summed."""

import functools
import itertools
import math
import sys

from ktiree.compiler.frontend.formulas import Number, leading_bits, power_series, where

_DIGIT_BITS = 24  # The product of a digit of 2/pi and half of an f64's mantissa is exact.
_DIGITS_PER_RANGE = 8
_RANGES = 6  # Each covers 192 exponents.
_PI_BITS = 1536
_TAN_PI_8 = math.sqrt(2) - 1


def sin(x: Number, precision: int) -> Number:
    quadrant, sine, cosine = _reduced(x, precision)
    return where(x.equals(0.0), x, _sine_in(quadrant, sine, cosine))


def cos(x: Number, precision: int) -> Number:
    quadrant, sine, cosine = _reduced(x, precision)
    return _sine_in(quadrant + 1.0, sine, cosine)


def tan(x: Number, precision: int) -> Number:
    quadrant, sine, cosine = _reduced(x, precision)
    is_odd = _modulo(quadrant, 2).equals(1.0)
    return where(x.equals(0.0), x, where(is_odd, -cosine, sine) / where(is_odd, sine, cosine))


def atan2(y: Number, x: Number, precision: int) -> Number:
    is_steep = abs(y) > abs(x)
    shorter, longer = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    # Two zeros or two infinities have no quotient, but they have an angle.
    slope = where(shorter.equals(longer), where(longer.equals(0.0), 0.0, x.like(1.0)), shorter / longer)
    is_turned = slope > _TAN_PI_8
    slope = where(is_turned, (slope - 1.0) / (slope + 1.0), slope)
    angle = slope * power_series(slope * slope, lambda n: (-1) ** n / (2 * n + 1), _TAN_PI_8**2, precision)
    angle = where(is_turned, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(x.bits() < 0, math.pi - angle, angle).with_sign_of(y)


def atan(x: Number, precision: int) -> Number:
    return atan2(x, x.like(1.0), precision)


def asin(x: Number, precision: int) -> Number:
    return atan2(x, ((1.0 - x) * (1.0 + x)).sqrt(), precision)


def acos(x: Number, precision: int) -> Number:
    return atan2(((1.0 - x) * (1.0 + x)).sqrt(), x, precision)


def _sine_in(quadrant: Number, sine: Number, cosine: Number) -> Number:
    value = where(_modulo(quadrant, 2).equals(1.0), cosine, sine)
    return where(_modulo(quadrant, 4) >= 2.0, -value, value)


def _reduced(x: Number, precision: int) -> tuple[Number, Number, Number]:
    """Finds a whole q and an |r| <= pi/4 with x = q pi/2 + r, modulo 2 pi. Returns q, sin r and cos r.

    This is Payne and Hanek's reduction: whole turns are dropped from each exact term before the terms are added.
    """
    quadrant = fraction = x.like(0.0)
    for term in _terms_of_f32(x) if precision < sys.float_info.mant_dig else _terms_of_f64(x):
        fraction = fraction + (term - (term * 0.25 + 0.5).floor() * 4.0)
        whole = (fraction + 0.5).floor()
        quadrant, fraction = quadrant + whole, fraction - whole
    angle = where(abs(x) < 0.75, x, fraction * (math.pi / 2))
    square, largest = angle * angle, (math.pi / 4) ** 2
    sine = angle * power_series(square, lambda n: (-1) ** n / math.factorial(2 * n + 1), largest, precision)
    cosine = power_series(square, lambda n: (-1) ** n / math.factorial(2 * n), largest, precision)
    return quadrant, sine, cosine


def _terms_of_f32(x: Number) -> list[Number]:
    """Returns exact terms that add up to x * 2/pi, the largest first, for an x that an f32 can hold."""
    return [x * _digit(0, place) for place in range(_DIGITS_PER_RANGE)]


def _terms_of_f64(x: Number) -> list[Number]:
    """Returns exact terms that add up to x * 2/pi modulo 4, the largest first.

    For a large x, the leading digits of 2/pi give only multiples of 4, so each range of exponents skips more of them.
    """
    digits, scaled = [x.like(_digit(0, place)) for place in range(2 * _DIGITS_PER_RANGE)], x
    for skipped in range(_DIGITS_PER_RANGE, _RANGES * _DIGITS_PER_RANGE, _DIGITS_PER_RANGE):
        can_skip = abs(x) >= 2.0 ** (skipped * _DIGIT_BITS + 54)
        scaled = where(can_skip, x * 2.0 ** -(skipped * _DIGIT_BITS), scaled)
        digits = [where(can_skip, _digit(skipped, place), each) for place, each in enumerate(digits)]
    high = leading_bits(scaled, 26)
    low = scaled - high
    terms = [high * digits[0]]
    for previous, digit in itertools.pairwise(digits):
        terms += [high * digit, low * previous]
    return terms


def _digit(skipped: int, place: int) -> float:
    """Returns a digit of 2/pi times its place value, as if the first `skipped` digits were not there."""
    digit = (_two_over_pi() >> (_PI_BITS - (skipped + place + 1) * _DIGIT_BITS)) % 2**_DIGIT_BITS
    return math.ldexp(digit, -(place + 1) * _DIGIT_BITS)


@functools.cache
def _two_over_pi() -> int:
    """Returns 2/pi in fixed point, by Machin's formula. Its last few bits are wrong, and are not used."""
    one = 1 << _PI_BITS

    def arccot(n: int) -> int:
        return sum(int((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1)))) for k in range(_PI_BITS // 4))

    return 2 * one * one // (16 * arccot(5) - 4 * arccot(239))


def _modulo(x: Number, divisor: int) -> Number:
    return x - (x * (1 / divisor)).floor() * divisor
