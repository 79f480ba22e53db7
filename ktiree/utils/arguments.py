"""Checks for scalar arguments, with error messages that name the argument."""

import math
import numbers
from collections.abc import Collection

from ktiree.errors import ArgumentError


def integer(name: str, value: object, minimum: int, maximum: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    if not minimum <= int(value) <= maximum:
        raise ArgumentError(f"{name} must be from {minimum} to {maximum}, not {value}")
    return int(value)


def real(name: str, value: object, minimum: float, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _is_finite(value):
        raise ArgumentError(f"{name} must be a finite number, not {value!r}")
    if not minimum <= float(value) <= maximum:
        bounds = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise ArgumentError(f"{name} must be {bounds}, not {value}")
    return float(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ArgumentError(problem)


def multiple(name: str, value: int, step: int) -> None:
    require(value > 0 and value % step == 0, f"{name} is {value}; only positive multiples of {step} are supported")


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # The integer is too large for a float.
        return False
