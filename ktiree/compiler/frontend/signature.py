"""Describes a function's arguments and results."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from ktiree.compiler.frontend.mlir import SourceError, is_tensor, name_of, producer, public_functions, run_passes, size

_ELEMENTS = ["f32", "f16", "bf16", "f64", "i1", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_SCALARS = ["f32", "i1", "i32", "i64", "index"]


def described(function: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns descriptions of the arguments and the results. A scalar has no shape, and a dynamic size is None."""
    if not function.type.results:
        raise SourceError("the function returns nothing", function)
    arguments = [_described(each, function) for each in function.type.inputs]
    return arguments, [_described(each, function) for each in function.type.results]


def result_sizes(module: Any) -> list[list[tuple[int, int] | None]]:
    """Returns, for each axis of each result, the (argument, axis) that it is known to equal, or None."""
    probe = ir.Module.parse(module.operation.get_asm())
    (function,) = public_functions(probe)
    ending = list(list(function.body)[-1])[-1]
    ranks = [each.type.rank if is_tensor(each) else 0 for each in ending.operands]
    with ir.InsertionPoint(ending):
        sizes = [size(each, axis) for each, rank in zip(ending.operands, ranks, strict=True) for axis in range(rank)]
        func.ReturnOp(sizes)
    ending.erase()
    function.function_type = ir.TypeAttr.get(ir.FunctionType.get(function.type.inputs, [each.type for each in sizes]))
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
    run_passes(probe, "resolve-ranked-shaped-type-result-dims", "resolve-shaped-type-result-dims", "canonicalize")
    origins = (_origin(each, function) for each in list(list(function.body)[-1])[-1].operands)
    return [[next(origins) for _ in range(rank)] for rank in ranks]


def _origin(value: Any, function: Any) -> tuple[int, int] | None:
    """Returns the (argument, axis) that a size comes from. The axis is -1 if the argument is the size itself."""
    while (made := producer(value)) is not None and name_of(made) == "arith.index_cast":
        value = made.operands[0]
    arguments = list(function.arguments)
    if value in arguments:
        return arguments.index(value), -1
    if made is None or name_of(made) != "tensor.dim" or made.operands[0] not in arguments:
        return None
    axis = producer(made.operands[1])
    is_constant = axis is not None and name_of(axis) == "arith.constant"
    return (arguments.index(made.operands[0]), int(axis.value)) if is_constant else None


def _described(type: Any, function: Any) -> dict[str, Any]:
    if str(type) in _SCALARS:
        return {"element": str(type), "shape": None}
    if not isinstance(type, ir.RankedTensorType) or str(type.element_type) not in _ELEMENTS:
        raise SourceError(
            f"an operator cannot take or give {type}, only ranked tensors of {', '.join(_ELEMENTS)}, "
            f"and single {', '.join(_SCALARS)}",
            function,
        )
    return {"element": str(type.element_type), "shape": [each if each >= 0 else None for each in type.shape]}
