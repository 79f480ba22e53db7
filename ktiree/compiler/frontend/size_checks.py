"""Adds checks of dynamic sizes. IREE assumes that they agree, and reads out of bounds if they do not."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ktiree.compiler.frontend.mlir import (
    broadcast_loop,
    call_target,
    compare,
    index,
    is_tensor,
    name_of,
    operations_in,
    producer,
    require,
    run_passes,
    size,
)

_DISAGREE = "sizes that must agree do not"
_MAX_ELEMENTS = 2**48


def keep_shape_assertions(function: Any) -> None:
    """Turns the shape assertions that JAX exports into checks, because IREE would drop them."""
    for operation in operations_in(function):
        if call_target(operation) == "shape_assertion":
            given = operation.attributes["error_message"].value if "error_message" in operation.attributes else ""
            message = re.sub(r" \(= \{\d+\}\)|\.? Obtained dimension.*|\.? Please see.*", "", given)
            with ir.InsertionPoint(operation), operation.location:
                require(tensor.extract(operation.operands[0], []), message or _DISAGREE)
            operation.erase()


def add_all(module: Any, function: Any) -> None:
    """Adds the checks to a function that has been lowered to linalg."""
    for operation in list(operations_in(function)):
        name = name_of(operation)
        is_structured = name.startswith("linalg.") and linalg.get_indexing_maps(operation.operation) is not None
        check = _loops if is_structured else _CHECKS.get(name)
        has_dynamic_offsets = check is _slice and not all(map(is_tensor, operation.operands))
        if check and (has_dynamic_offsets or any(map(_is_dynamic, [*operation.operands, *operation.results]))):
            place = ir.InsertionPoint.after(operation) if check is _reshape else ir.InsertionPoint(operation)
            with place, operation.location:
                check(operation)
    run_passes(module, "resolve-shaped-type-result-dims", "cse")
    _move_checks_first(function.entry_block)


def _is_dynamic(value: Any) -> bool:
    return is_tensor(value) and not value.type.has_static_shape


def _loops(operation: Any) -> None:
    maps = [each.value for each in linalg.get_indexing_maps(operation.operation)]
    axes = [
        (expression, size(operand, axis))
        for operand, indexing in zip(operation.operands, maps, strict=True)
        for axis, expression in enumerate(indexing.results)
    ]
    lengths: dict[int, Any] = {}
    for expression, length in axes:
        if isinstance(expression, ir.AffineDimExpr):
            require(compare(lengths.setdefault(expression.position, length), "eq", length), _DISAGREE)
    for expression, length in axes:
        # For example, a convolution's window.
        if not isinstance(expression, ir.AffineDimExpr) and (last := _last_index(expression, lengths)) is not None:
            require(compare(last, "slt", length), "an operand is too small")
    for source, axis, loop, is_repeated in _broadcast_axes(operation):
        require(arith.ori(is_repeated, compare(size(source, axis), "eq", lengths[loop])), "sizes do not broadcast")


def _last_index(expression: Any, lengths: dict[int, Any]) -> Any:
    """Evaluates an index expression at the end of each loop. Returns None if that need not be its maximum."""
    if isinstance(expression, ir.AffineDimExpr):
        return arith.subi(lengths[expression.position], index(1))
    if isinstance(expression, ir.AffineConstantExpr):
        return index(expression.value)
    if not isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr):
        return None
    left, right = (_last_index(each, lengths) for each in (expression.lhs, expression.rhs))
    if left is None or right is None:
        return None
    return (arith.addi if isinstance(expression, ir.AffineAddExpr) else arith.muli)(left, right)


def _broadcast_axes(operation: Any) -> Iterator[tuple[Any, int, int, Any]]:
    """Yields each dynamic broadcast's source, axis and loop, and whether it repeats a single value."""
    for body in (block for region in operation.regions for block in region):
        inside = [*body.arguments, *(result for each in body for result in each.results)]
        for source, *places in (each.operands for each in body if name_of(each) == "tensor.extract"):
            for axis, place in enumerate(places):
                if (loop := broadcast_loop(place)) is not None and producer(place).condition not in inside:
                    yield source, axis, loop, producer(place).condition


def _cast(operation: Any) -> None:
    if is_tensor(operation.source) and is_tensor(operation.result):
        for axis, known in enumerate(operation.result.type.shape):
            if known >= 0:
                require(compare(size(operation.source, axis), "eq", index(known)), f"a size must be {known}")


def _slice(operation: Any) -> None:
    whole = operation.dest if name_of(operation) == "tensor.insert_slice" else operation.source
    offsets, sizes, strides = (
        _mixed(operation.attributes[f"static_{part}"], iter(getattr(operation, part)))
        for part in ("offsets", "sizes", "strides")
    )
    for axis, (offset, length, stride) in enumerate(zip(offsets, sizes, strides, strict=True)):
        last = arith.addi(offset, arith.muli(arith.subi(length, index(1)), stride))
        ends = (compare(each, "ult", size(whole, axis)) for each in (offset, last))
        fits = arith.andi(arith.andi(*ends), compare(length, "sgt", index(0)))
        require(arith.ori(fits, compare(length, "eq", index(0))), "a slice reaches past its tensor")
    if whole != operation.source and operation.source.type.rank == len(sizes):
        for axis, length in enumerate(sizes):
            require(compare(size(operation.source, axis), "eq", length), _DISAGREE)


def _mixed(static: Any, dynamic: Iterator[Any]) -> list[Any]:
    return [next(dynamic) if ir.ShapedType.is_dynamic_size(each) else index(each) for each in static]


def _same_sizes(operation: Any) -> None:
    """Checks that a sort's operands agree on all axes, and a concatenation's on all but one."""
    joined = int(operation.attributes["dim"]) if name_of(operation) == "tensor.concat" else None
    for first, second in itertools.pairwise(operation.operands):
        for axis in set(range(first.type.rank)) - {joined}:
            require(compare(size(first, axis), "eq", size(second, axis)), _DISAGREE)


def _scatter(operation: Any) -> None:
    updates, indices = operation.operands[0], operation.operands[1]
    require(compare(size(updates, 0), "eq", size(indices, 0)), _DISAGREE)


def _allocation(operation: Any) -> None:
    """Checks sizes that come from data, which may be negative or so large that the byte count overflows."""
    origins = [producer(each) for each in operation.operands]
    if all(each is not None and name_of(each) == "tensor.dim" for each in origins):
        return
    shape = operation.results[0].type.shape
    _require_sane(_mixed(shape, iter(operation.operands)))


def _require_sane(sizes: list[Any]) -> None:
    room = index(_MAX_ELEMENTS)
    for each in sizes:
        require(compare(each, "ule", room), "a size is negative or too large")
        room = arith.divui(room, arith.maxui(each, index(1)))


def _reshape(operation: Any) -> None:
    result = operation.results[0]
    _require_sane([size(result, axis) for axis in range(result.type.rank)])
    counts = [
        functools.reduce(arith.muli, (size(each, axis) for axis in range(each.type.rank)), index(1))
        for each in (operation.operands[0], operation.results[0])
    ]
    require(compare(counts[0], "eq", counts[1]), "a reshape changes the number of values")


def _move_checks_first(block: Any) -> None:
    """Hoists the checks that need no data. A check between two dispatches would make the host wait for the first."""
    known, first_late = set(block.arguments), None
    for operation in list(block)[:-1]:
        reads_data = any(map(is_tensor, operation.operands)) and name_of(operation) != "tensor.dim"
        is_early = not (operation.regions or reads_data or any(map(is_tensor, operation.results)))
        if is_early and known.issuperset(operation.operands):
            known.update(operation.results)
            if first_late is not None:
                operation.move_before(first_late)
        elif first_late is None:
            first_late = operation


_CHECKS: dict[str, Callable[[Any], None]] = {
    "tensor.cast": _cast,
    "tensor.empty": _allocation,
    **dict.fromkeys(["tensor.extract_slice", "tensor.insert_slice"], _slice),
    **dict.fromkeys(["tensor.concat", "iree_linalg_ext.sort"], _same_sizes),
    "iree_linalg_ext.scatter": _scatter,
    **dict.fromkeys(["tensor.reshape", "tensor.expand_shape", "flow.tensor.reshape"], _reshape),
}
