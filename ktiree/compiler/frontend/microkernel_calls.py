"""Turns each `stablehlo.custom_call` that names one of the user's microkernels into a call of its function."""

import re
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ktiree.compiler.declarations import Microkernel, Parameter
from ktiree.compiler.dispatches import USER_PREFIX
from ktiree.compiler.frontend.kernel_calls import call_kernel, operands_of, settings_of
from ktiree.compiler.frontend.mlir import (
    SourceError,
    call_target,
    enclosing_kernel,
    index,
    is_tensor,
    operations_in,
    replace,
    size,
)

# The custom calls that IREE knows have capitals or dots in their names, except for this one.
_UNKNOWN_CALL = re.compile(r"(?!shape_assertion$)[a-z_][a-z\d_]*")
_SCALAR_ELEMENTS = {"index": ("i64", "i32"), "f32": ("f32",), "i1": ("i1",)}


def replace_all(module: Any, function: Any, kernels: Mapping[str, Microkernel]) -> bool:
    """Replaces the calls, and tells whether there were any."""
    calls = [each for each in operations_in(function) if call_target(each)]
    for call in calls:
        if (name := call_target(call)) not in kernels and _UNKNOWN_CALL.fullmatch(name):
            known = f"the C declares only {', '.join(kernels)}" if kernels else "give its C as microkernels"
            raise SourceError(f"there is no microkernel @{name}; {known}", call)
    calls = [each for each in calls if call_target(each) in kernels]
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            results = _lowered(module, call, kernels[call_target(call)])
        replace(call, results)
    return bool(calls)


def _lowered(module: Any, call: Any, kernel: Microkernel) -> list[Any]:
    if enclosing_kernel(call) is not None:
        raise SourceError(f"@{kernel.name} cannot be called for each element of another operation", call)
    settings, given = settings_of(call), operands_of(call)
    positional = [each for each in kernel.operands if each.is_array or each.name not in settings]
    if (len(given), len(call.results)) != (len(positional), len(kernel.results)):
        operands, results = (", ".join(each.name for each in part) for part in (positional, kernel.results))
        raise SourceError(f"@{kernel.name} takes ({operands}) and gives ({results})", call)
    values = {
        each.name: _array(call, each, value) if each.is_array else _scalar(call, each, value)
        for each, value in zip(positional, given, strict=True)
    }
    values |= {
        each.name: _constant(call, each, settings[each.name]) for each in kernel.operands if each not in positional
    }
    types = [ir.Type.parse(each.type) for each in kernel.results]
    made = call_kernel(module, USER_PREFIX + kernel.name, [values[each.name] for each in kernel.operands], types)
    sizes = {name: size(values[array.name], axis) for name, (array, axis) in kernel.inferred.items()}
    return [_result(call, *each, sizes) for each in zip(kernel.results, made, call.results, strict=True)]


def _array(call: Any, wanted: Parameter, value: Any) -> Any:
    _require_type(call, wanted, value)
    return tensor.cast(ir.Type.parse(wanted.type), _with_element(value, ir.Type.parse(wanted.element)))


def _result(call: Any, declared: Parameter, made: Any, wanted: Any, sizes: Mapping[str, Any]) -> Any:
    _require_type(call, declared, wanted)
    dynamic = [name for name, known in zip(declared.sizes, declared.shape, strict=True) if known is None]
    if dynamic and all(name in sizes for name in dynamic):
        # Tying the shape tells the size checks and `result_sizes` where the result's sizes come from.
        made = ir.Operation.create("flow.tensor.tie_shape", [made.type], [made, *map(sizes.get, dynamic)]).result
    shaped = tensor.cast(ir.RankedTensorType.get(wanted.type.shape, made.type.element_type), made)
    return _with_element(shaped, wanted.type.element_type)


def _require_type(call: Any, declared: Parameter, value: Any) -> None:
    """Checks all that is known of an array's type. Integers may be signed or unsigned."""
    if not (
        is_tensor(value)
        and str(value.type.element_type).removeprefix("u") == declared.element
        and value.type.rank == len(declared.shape)
        and all(own < 0 or known in (None, own) for own, known in zip(value.type.shape, declared.shape, strict=True))
    ):
        raise SourceError(f"in @{call_target(call)}, {declared.name} must be {declared.type}, not {value.type}", call)


def _with_element(value: Any, element: Any) -> Any:
    if value.type.element_type == element:
        return value
    converted = ir.RankedTensorType.get(value.type.shape, element)
    return ir.Operation.create("stablehlo.convert", [converted], [value]).result


def _scalar(call: Any, wanted: Parameter, value: Any) -> Any:
    elements = _SCALAR_ELEMENTS[wanted.element]
    if not (is_tensor(value) and value.type.rank == 0 and str(value.type.element_type) in elements):
        raise SourceError(
            f"in @{call_target(call)}, {wanted.name} must be an attribute or a tensor<{elements[0]}>, not {value.type}",
            call,
        )
    scalar = tensor.extract(value, [])
    return arith.index_cast(ir.IndexType.get(), scalar) if wanted.element == "index" else scalar


def _constant(call: Any, wanted: Parameter, attribute: Any) -> Any:
    match wanted.element, getattr(attribute, "value", None):
        case "i1", bool(flag):
            return arith.constant(ir.IntegerType.get_signless(1), int(flag))
        case "index", int(number):
            return index(number)
        case "f32", int(number) | float(number):
            return arith.constant(ir.F32Type.get(), float(number))
    kind = {"i1": "true or false", "index": "an integer", "f32": "a number"}[wanted.element]
    raise SourceError(f"in @{call_target(call)}, {wanted.name} must be {kind}, not {attribute}", call)
