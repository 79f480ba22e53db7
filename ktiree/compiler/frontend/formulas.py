"""Python operators on MLIR scalars, so that the frontend's formulas read like ordinary arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith

Operand: TypeAlias = "Number | float"


class Number:
    """A scalar value in MLIR. Each operator emits one operation at the insertion point. Integers count as signed."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.type = value.type
        self.is_float = isinstance(value.type, ir.FloatType)

    @property
    def width(self) -> int:
        return 64 if isinstance(self.type, ir.IndexType) else int(self.type.width)

    def like(self, other: Operand) -> "Number":
        """Returns a Python number as a constant of this type, and a `Number` as it is."""
        return other if isinstance(other, Number) else constant(self.type, other)

    def apply(self, name: str, *others: Operand, to: Any = None) -> "Number":
        """Emits the named operation on this value and `others`. Its result has the type `to`, or else this type."""
        operands = [self.value, *(self.like(each).value for each in others)]
        type = ir.Type.parse(to) if isinstance(to, str) else to or self.type
        return Number(ir.Operation.create(name, [type], operands).result)

    def bits(self) -> "Number":
        """Returns the bits of a float as an integer of the same width."""
        return self.apply("arith.bitcast", to=f"i{self.width}")

    def floor(self) -> "Number":
        return self.apply("math.floor")

    def sqrt(self) -> "Number":
        return self.apply("math.sqrt")

    def with_sign_of(self, other: "Number") -> "Number":
        return self.apply("math.copysign", other)

    def clamped(self, lowest: Operand, highest: Operand) -> "Number":
        """Clamps to a range. NaN stays NaN, and `lowest` wins if the range is empty."""
        capped = where(self > highest, highest, self)
        return where(capped < lowest, lowest, capped)

    def equals(self, other: Operand) -> "Number":
        return self._compared("oeq", "eq", other)

    def is_below_unsigned(self, other: Operand) -> "Number":
        return self._compared("", "ult", other)

    def is_nan(self) -> "Number":
        return self._compared("uno", "", self)

    def is_finite(self) -> "Number":
        return abs(self) < math.inf

    def __lt__(self, other: Operand) -> "Number":
        return self._compared("olt", "slt", other)

    def __le__(self, other: Operand) -> "Number":
        return self._compared("ole", "sle", other)

    def __gt__(self, other: Operand) -> "Number":
        return self._compared("ogt", "sgt", other)

    def __ge__(self, other: Operand) -> "Number":
        return self._compared("oge", "sge", other)

    def __add__(self, other: Operand) -> "Number":
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: Operand) -> "Number":
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __mul__(self, other: Operand) -> "Number":
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> "Number":
        return self.apply("arith.divf", other)

    def __rsub__(self, other: float) -> "Number":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Number":
        return self.like(other) / self

    def __neg__(self) -> "Number":
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> "Number":
        return self.apply("math.absf")

    def __and__(self, other: Operand) -> "Number":
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> "Number":
        return self.apply("arith.ori", other)

    def __xor__(self, other: Operand) -> "Number":
        return self.apply("arith.xori", other)

    def __invert__(self) -> "Number":
        return self ^ -1

    def __lshift__(self, other: Operand) -> "Number":
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Operand) -> "Number":
        return self.apply("arith.shrsi", other)

    def __bool__(self) -> bool:
        raise TypeError("a Number has no value until the operator runs; use where()")

    def _compared(self, of_floats: str, of_integers: str, other: Operand) -> "Number":
        right = self.like(other).value
        if self.is_float:
            return Number(arith.cmpf(arith.CmpFPredicate[of_floats.upper()], self.value, right))
        return Number(arith.cmpi(arith.CmpIPredicate[of_integers], self.value, right))


def constant(type: Any, value: float) -> Number:
    attribute = ir.FloatAttr.get(type, value) if isinstance(type, ir.FloatType) else ir.IntegerAttr.get(type, value)
    return Number(arith.constant(type, attribute))


def where(condition: Number, if_true: Operand, if_false: Operand) -> Number:
    """Selects one of two values, of which at least one must be a `Number`."""
    typed = if_true if isinstance(if_true, Number) else if_false
    assert isinstance(typed, Number)
    return Number(arith.select(condition.value, typed.like(if_true).value, typed.like(if_false).value))


def leading_bits(x: Number, count: int) -> Number:
    """Truncates an f64 to `count` significant bits, so that a product with it can be exact."""
    return (x.bits() & (-1 << (53 - count))).apply("arith.bitcast", to=x.type)


def power_series(x: Number, coefficient: Callable[[int], float], largest_x: float, precision: int) -> Number:
    """Sums `coefficient(n) * x**n` from n = 0, with enough terms for `precision` bits while |x| <= `largest_x`."""
    count = 1
    while abs(coefficient(count) / coefficient(0)) * largest_x**count > 2.0**-precision:
        count += 1
    return polynomial(x, [coefficient(n) for n in range(count)])


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Evaluates by Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for each in reversed(coefficients[:-1]):
        total = total * x + each
    return total
