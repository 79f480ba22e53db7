"""Integer operations that are defined for all operands. LLVM's trap or are undefined for some."""

from typing import Any

from ktiree.compiler.frontend.formulas import Number, constant, where


def divide(name: str, dividend: Number, divisor: Number) -> Number:
    """Emits a division or a remainder. As in XLA, x / 0 has all bits set, x % 0 is x, and an overflow wraps."""
    is_remainder, is_zero = name.startswith("arith.rem"), divisor.equals(0)
    if name.endswith("ui"):
        result = dividend.apply(name, where(is_zero, 1, divisor))
    else:
        is_minus_one = divisor.equals(-1)
        result = dividend.apply(name, where(is_zero | is_minus_one, 1, divisor))
        result = where(is_minus_one, -result, result)
    return where(is_zero, dividend if is_remainder else -1, result)


def shift(name: str, value: Number, amount: Number) -> Number:
    """Emits a shift. An amount that is negative, or not less than the width, shifts all bits out."""
    fits = amount.is_below_unsigned(value.width)
    result = value.apply(name, where(fits, amount, value.width - 1))
    return result if name == "arith.shrsi" else where(fits, result, 0)


def power(base: Number, exponent: Number, *, is_signed: bool = True) -> Number:
    """Raises by repeated squaring. An overflow wraps, and a negative exponent gives 0 unless the base is 1 or -1."""
    result, square = base.like(1), base
    for bit in range(base.width):
        result = where(((exponent >> bit) & 1).equals(1), result * square, result)
        square = square * square
    if not is_signed:
        return result
    return where((exponent >= 0) | base.equals(1) | base.equals(-1), result, 0)


def from_float(x: Number, type: Any, *, is_signed: bool) -> Number:
    """Truncates a float. As in XLA, what is out of range saturates, and NaN gives 0."""
    if x.width < 32:
        x = x.apply("arith.extf", to="f32")
    bits = type.width - is_signed
    lowest, highest = (-(2**bits), 2**bits - 1) if is_signed else (0, -1)
    fits = (x >= lowest) & (x < 2**bits)
    result = where(fits, x, 0.0).apply("arith.fptosi" if is_signed else "arith.fptoui", to=type)
    return where(x >= 2**bits, constant(type, highest), where(x < lowest, lowest, result))
