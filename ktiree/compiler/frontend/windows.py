"""Rewrites the reductions over sliding windows that IREE computes wrongly."""

import math
from typing import Any

from iree.compiler import ir

from ktiree.compiler.frontend.mlir import SourceError, rewrite
from ktiree.compiler.frontend.tensors import converted, reshaped

_WINDOW_ATTRIBUTES = ("window_dimensions", "window_strides", "padding")


def rewrite_all(module: Any) -> None:
    rewrites = {"stablehlo.reduce_window": _reduce_window, "stablehlo.select_and_scatter": _select_and_scatter}
    rewrite(module.operation, rewrites)


def _reduce_window(operation: Any) -> Any:
    """Restores the initial value, which IREE drops when it treats a full-length window as a cumulative reduction."""
    if len(operation.results) != 1 or "padding" not in operation.attributes:
        return None
    (source, initial), type = operation.operands, operation.result.type
    windows = zip(operation.attributes["window_dimensions"], source.type.shape, strict=True)
    spans_axis = [length == size for length, size in windows if length > 1]
    if spans_axis != [True] or type != source.type or not type.has_static_shape:
        return None
    operands = [_repeated(initial, type.shape), operation.clone().result]
    axes = {"dimensions": ir.DenseI64ArrayAttr.get(list(range(type.rank)))}
    combined = ir.Operation.create("stablehlo.map", [type], operands, axes, regions=1)
    operation.regions[0].blocks[0].append_to(combined.regions[0])
    return combined.result


def _select_and_scatter(operation: Any) -> Any:
    """Finds the place that each window selects, and scatters there. IREE's own lowering breaks ties wrongly."""
    operand, source, initial = operation.operands
    if not (operand.type.has_static_shape and source.type.has_static_shape):
        raise SourceError("stablehlo.select_and_scatter needs static shapes", operation)
    count, updates = math.prod(operand.type.shape), math.prod(source.type.shape)
    i32, element = ir.IntegerType.get_signless(32), operation.result.type.element_type
    places = _emit("iota", ir.RankedTensorType.get([count], i32), iota_dimension=ir.Attribute.parse("0 : i64"))
    selected = ir.Operation.create(
        "stablehlo.reduce_window",
        [source.type, ir.RankedTensorType.get(source.type.shape, i32)],
        [operand, reshaped(places, operand.type.shape), initial, _integer(-1)],
        {name: operation.attributes[name] for name in _WINDOW_ATTRIBUTES if name in operation.attributes},
        regions=1,
    )
    operation.regions[0].blocks[0].append_to(selected.regions[0])
    _select_with_places(selected.regions[0].blocks[0])

    background = _repeated(converted(initial, element), [count])
    numbers = "#stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>"
    scatter = ir.Operation.create(
        "stablehlo.scatter",
        [background.type],
        [background, reshaped(selected.results[1], [updates]), reshaped(source, [updates])],
        {"scatter_dimension_numbers": ir.Attribute.parse(numbers)},
        regions=1,
    )
    operation.regions[1].blocks[0].append_to(scatter.regions[0])
    return reshaped(scatter.result, operand.type.shape)


def _select_with_places(body: Any) -> None:
    """Turns a predicate on two values into a reduction of (value, place) pairs. Padding has the place -1."""
    (first, second), ending = body.arguments, list(body)[-1]
    place_type = ir.Type.parse("tensor<i32>")
    a, b = ([body.add_argument(each, ending.location) for each in (first.type, place_type)] for _ in range(2))
    with ir.InsertionPoint.at_block_begin(body):
        is_in_order = _is_less(a[1], b[1])
        earlier, later = _chosen(is_in_order, a, b), _chosen(is_in_order, b, a)
    first.replace_all_uses_with(earlier[0])
    second.replace_all_uses_with(later[0])
    with ir.InsertionPoint(ending):
        keeps_earlier = _emit("and", is_in_order.type, ending.operands[0], _is_less(_integer(-1), earlier[1]))
        ir.Operation.create("stablehlo.return", [], _chosen(keeps_earlier, earlier, later))
    ending.erase()
    body.erase_argument(0)
    body.erase_argument(0)


def _chosen(condition: Any, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    return [_emit("select", a.type, condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def _is_less(left: Any, right: Any) -> Any:
    direction = ir.Attribute.parse("#stablehlo<comparison_direction LT>")
    return _emit("compare", ir.Type.parse("tensor<i1>"), left, right, comparison_direction=direction)


def _integer(number: int) -> Any:
    return _emit("constant", ir.Type.parse("tensor<i32>"), value=ir.Attribute.parse(f"dense<{number}> : tensor<i32>"))


def _repeated(value: Any, shape: list[int]) -> Any:
    type = ir.RankedTensorType.get(shape, value.type.element_type)
    return _emit("broadcast_in_dim", type, value, broadcast_dimensions=ir.DenseI64ArrayAttr.get([]))


def _emit(name: str, type: Any, *operands: Any, **attributes: Any) -> Any:
    return ir.Operation.create(f"stablehlo.{name}", [type], list(operands), attributes).result
