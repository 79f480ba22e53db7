"""Runs many small functions as one `Operator`, as compiling each alone would take a second."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ktiree import Operator

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {f"{sign}i{bits}": np.dtype(f"{sign}int{bits}").type for sign in ("", "u") for bits in (8, 16, 32, 64)}
TYPES = FLOATS | INTEGERS | {"i1": np.bool_}
_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Case(NamedTuple):
    """`body` makes %y, and %z if there are two results, from %a, %b and so on.

    In it, !a stands for the type of %a, and !ea for its element type.
    """

    body: str
    arguments: list[np.ndarray]
    expected: list[np.ndarray]
    is_dynamic: bool = False


def results_of(cases, runtime=None):
    """Returns a list of results for each case. The cases' arguments are the operator's, so nothing is folded."""
    functions, parameters, calls, returned, all_types = [], [], [], [], []
    for at, case in enumerate(cases):
        inputs, outputs = _types("abcde", case.arguments, case), _types("yz", case.expected, case)
        arrays = dict(zip(inputs, case.arguments, strict=True)) | dict(zip(outputs, case.expected, strict=True))
        aliases = inputs | outputs | {f"e{name}": _NAMES[array.dtype.type] for name, array in arrays.items()}
        body = re.sub(r"!(\w+)", lambda alias, aliases=aliases: aliases[alias[1]], case.body)
        takes, gives = ", ".join(inputs.values()), ", ".join(outputs.values())
        declared = ", ".join(f"%{name}: {each}" for name, each in inputs.items())
        ending = f"return {', '.join(f'%{name}' for name in outputs)} : {gives}"
        functions.append(f"func.func private @case{at}({declared}) -> ({gives}) {{\n{body}\n{ending}\n}}")
        parameters += [f"%{name}{at}: {each}" for name, each in inputs.items()]
        passed = ", ".join(f"%{name}{at}" for name in inputs)
        calls.append(f"%r{at}:{len(outputs)} = call @case{at}({passed}) : ({takes}) -> ({gives})")
        returned += [f"%r{at}#{number}" for number in range(len(outputs))]
        all_types += outputs.values()
    gives = ", ".join(all_types)
    main = [f"func.func @f({', '.join(parameters)}) -> ({gives}) {{", *calls, f"return {', '.join(returned)} : {gives}"]
    operator = Operator.compile("\n".join([*functions, *main, "}"]), runtime=runtime)
    results = operator(*(each for case in cases for each in case.arguments))
    remaining = iter(results if isinstance(results, tuple) else [results])
    return [[next(remaining) for _ in case.expected] for case in cases]


def assert_exact(cases, runtime=None):
    for case, results in zip(cases, results_of(cases, runtime), strict=True):
        for result, expected in zip(results, case.expected, strict=True):
            assert result.dtype == expected.dtype
            wide = np.float64 if result.dtype.type in FLOATS.values() else result.dtype  # NumPy misses bf16's NaN.
            message = f"{case.body} on {[each.dtype for each in case.arguments]}"
            np.testing.assert_array_equal(result.astype(wide), expected.astype(wide), message, strict=True)


def _types(names, arrays, case):
    def spelled(array):
        sizes = "".join("?x" if case.is_dynamic else f"{size}x" for size in array.shape)
        return f"tensor<{sizes}{_NAMES[array.dtype.type]}>"

    return {name: spelled(array) for name, array in zip(names, arrays, strict=False)}
