"""Checks the arguments of a user's operator. The compiled module checks that dynamic sizes agree."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ktiree.compiler.frontend.client import CHECK_MARK
from ktiree.compiler.user_operator import Operand, Signature
from ktiree.errors import ArgumentError, Error
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_TYPES, Array, Buffer
from ktiree.runtime.device import Argument
from ktiree.weights.weight import Weight, operands, packing_of

_TYPES = FLOAT_TYPES | {"f64": np.dtype(np.float64), "i1": np.dtype(bool), "index": np.dtype(np.int64)}
_TYPES |= {f"{sign}i{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def result_type(result: Operand) -> np.dtype[Any]:
    return _TYPES[result.element]


def checked_arguments(signature: Signature, formats: Collection[str], given: Sequence[Any]) -> list[Argument]:
    if len(given) != len(signature.arguments):
        raise ArgumentError(f"{signature} takes {len(signature.arguments)} arguments, not {len(given)}")
    checked: list[Argument] = []
    for number, (value, wanted) in enumerate(zip(given, signature.arguments, strict=True), 1):
        name = f"argument {number} of {signature.name}"
        shape = tuple("?" if size is None else size for size in wanted.shape or ())
        if wanted.is_weight:
            weight = arrays.with_shape(name, _weight(name, value, formats), shape)
            checked += [*operands(weight), *weight.shape]
        else:
            array = arrays.with_shape(name, _array(name, value, _TYPES[wanted.element]), shape)
            checked.append(array.item() if wanted.shape is None else Buffer(array))
    return checked


def failure(signature: Signature, given: Sequence[Any], error: Exception) -> Error:
    """Translates IREE's error into a ktiree error that names the argument shapes."""
    shapes = ", ".join(str(list(each.shape if hasattr(each, "shape") else np.shape(each))) for each in given)
    if check := re.search(rf"(?:{CHECK_MARK}|INVALID_ARGUMENT; (?=input\d+ shape))([^;\n]*)", str(error)):
        return ArgumentError(f"{signature.name} cannot take the shapes {shapes}: {check[1]}")
    return Error(f"{signature.name} failed on the shapes {shapes}: {str(error).partition(chr(10))[0][:500]}")


def _weight(name: str, value: Any, formats: Collection[str]) -> Weight:
    if not isinstance(value, Weight):
        raise ArgumentError(f"{name} must be a ktiree.Weight, as from ktiree.quantize, not {type(value).__name__}")
    if value.format not in formats:
        raise ArgumentError(f"{name} is in {value.format}, but the operator was compiled for {', '.join(formats)}")
    if packing_of(value).reordered:
        raise ArgumentError(f"{name} is in act-order, which only Linear, MLP and MoE take")
    return value


def _array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Checks an array's dtype. Python numbers and lists are converted to `dtype` if their values fit."""
    if isinstance(value, Weight):
        raise ArgumentError(f"{name} must be an array, as it goes to no @ktiree.linear or @ktiree.moe")
    array = arrays.as_array(name, value)
    if array.dtype == dtype:
        return array
    kinds = {"b": "b", "i": "iu", "u": "iu"}.get(dtype.kind, "iuf")
    if not isinstance(value, int | float | list | tuple) or (array.dtype.kind not in kinds and array.size):
        raise ArgumentError(f"{name} must be {dtype}, not {array.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    is_kept = converted == array if dtype.kind in "iu" else np.isfinite(converted) == np.isfinite(array)
    if not is_kept.all():
        raise ArgumentError(f"{name} does not fit {dtype}")
    return converted
