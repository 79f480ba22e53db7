"""Lets an operator that works on rows accept leading batch dimensions."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.handles import is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_batches(main: str, *others: str, row_rank: int = 1) -> Callable[[_Function], _Function]:
    """Flattens all but the last `row_rank` axes of the argument `main`, and the same axes of `others`."""

    def decorated(function: _Function) -> _Function:
        signature = inspect.signature(function)
        position = list(signature.parameters).index(main)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            first: Any = arguments[position] if len(arguments) > position else options.get(main)
            if getattr(first, "ndim", 0) <= row_rank + 1 or is_tracing():
                return function(*arguments, **options)
            bound, leading = signature.bind(*arguments, **options), tuple(first.shape[:-row_rank])
            out = bound.arguments.get("out")
            for name in (main, *others):
                if bound.arguments.get(name) is not None:
                    bound.arguments[name] = _flattened(name, bound.arguments[name], leading)
            result = function(*bound.args, **bound.kwargs)
            if out is None:
                return _restored(result, leading)
            out[...] = _restored(result, leading)  # If `out` is contiguous, the result is already a view of it.
            return out

        return cast(_Function, call)

    return decorated


def _flattened(name: str, value: Any, leading: tuple[int, ...]) -> Any:
    if name == "angles" and isinstance(value, list | tuple):
        return [_flattened("each of angles", each, leading) for each in value]
    array = value if hasattr(value, "reshape") or name == "out" else arrays.as_array(name, value)
    shape = tuple(getattr(array, "shape", ()))
    if not shape and name != "out":
        return value  # A scalar applies to all rows.
    if shape[: len(leading)] != leading:
        raise ArgumentError(f"{name} must have a shape that begins with {list(leading)}, not {list(shape)}")
    return array.reshape(math.prod(leading), *shape[len(leading) :])


def _restored(result: Any, leading: tuple[int, ...]) -> Any:
    if isinstance(result, tuple):
        return tuple(_restored(each, leading) for each in result)
    return result.reshape(*leading, *result.shape[1:])
