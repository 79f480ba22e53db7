"""Rewrites the StableHLO on dynamic shapes that IREE cannot lower, or lowers where its sizes cannot be checked."""

from collections.abc import Callable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ktiree.compiler.frontend.formulas import Number
from ktiree.compiler.frontend.mlir import (
    compare,
    dimension_numbers,
    index,
    name_of,
    operations_in,
    require,
    rewrite,
    run_passes,
    size,
)
from ktiree.compiler.frontend.tensors import as_index, as_indices, as_type, element_at, filled, signless, sizes_of

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")


def rewrite_all(module: Any, function: Any) -> None:
    rewrite(function, _REWRITES)
    if any(name_of(each).startswith("chlo.broadcast_") for each in operations_in(function)):
        # The size checks stand in for their constraints.
        run_passes(module, "func.func(chlo-legalize-to-stablehlo,remove-shape-constraints)", "canonicalize")


def _reshape(operation: Any) -> Any:
    sizes = operation.operands[1]
    shape = tensor.from_elements(ir.RankedTensorType.get(sizes.type.shape, ir.IndexType.get()), _listed(sizes))
    return tensor.reshape(operation.result.type, operation.operands[0], shape)


def _concatenate(operation: Any) -> Any:
    """Adds a size check, and keeps IREE's own lowering."""
    first, *others = operation.operands
    for other in others:
        for axis in set(range(first.type.rank)) - {int(operation.attributes["dimension"])}:
            require(compare(size(first, axis), "eq", size(other, axis)), "sizes that must agree do not")


def _pad(operation: Any) -> Any:
    """Pads by the amounts that are positive, and then cuts off those that are negative."""
    source, filling = map(signless, operation.operands[:2])
    before, after, between = map(as_indices, operation.operands[2:])
    sizes, rank = [as_index(each) for each in sizes_of(source)], source.type.rank
    totals, kept = [], []
    for length, low, high, gap in zip(sizes, before, after, between, strict=True):
        require(gap.is_below_unsigned(2**31).value, "interior padding is negative or too large")
        span = _at_least_zero(length * (gap + 1) - gap)
        totals.append(_at_least_zero(low) + span + _at_least_zero(high))
        kept.append(low + span + high)

    def place(offsets: list[Number], lengths: list[Number], strides: list[Number]) -> list[list[Any]]:
        return [[each.value for each in part] for part in (offsets, lengths, strides)] + [dynamic] * 3

    dynamic = [ir.ShapedType.get_dynamic_size()] * rank
    whole = ir.RankedTensorType.get(dynamic, source.type.element_type)
    inserted = place([_at_least_zero(low) for low in before], sizes, [gap + 1 for gap in between])
    padded = tensor.insert_slice(tensor.cast(whole, source), filled(totals, element_at(filling, [])), *inserted)
    extracted = place([_at_least_zero(-low) for low in before], kept, [as_index(1)] * rank)
    return as_type(tensor.extract_slice(whole, padded, *extracted), operation.result.type)


def _at_least_zero(number: Number) -> Number:
    return number.apply("arith.maxsi", 0)


def _gather(operation: Any) -> Any:
    """Rewrites a gather from a single start index, which is how JAX writes a slice. Other gathers are kept."""
    source, starts, lengths = operation.operands
    axes = dimension_numbers(operation.attributes["dimension_numbers"])
    if len(axes["offset_dims"]) != operation.result.type.rank or starts.type.rank != 1:
        return None
    rank, dropped = source.type.rank, axes["collapsed_slice_dims"]
    offsets, sizes = [index(0)] * rank, _listed(lengths)
    for axis, start in zip(axes["start_index_map"], _listed(starts), strict=True):
        offsets[axis] = arith.maxsi(arith.minsi(start, arith.subi(size(source, axis), sizes[axis])), index(0))
    dynamic = ir.ShapedType.get_dynamic_size()
    static = [1 if axis in dropped else dynamic for axis in range(rank)]
    kept = [each for axis, each in enumerate(sizes) if axis not in dropped]
    type = ir.RankedTensorType.get([dynamic] * len(kept), source.type.element_type)
    part = tensor.extract_slice(type, source, offsets, kept, [], [dynamic] * rank, static, [1] * rank)
    return tensor.cast(operation.result.type, part)


def _splat_scalar(operation: Any) -> Any:
    """Splats a scalar operand. IREE would also broadcast the tensor operand to its own size, element by element."""
    result = operation.result.type
    if sorted(each.type.rank for each in operation.operands) != [0, result.rank] or result.has_static_shape:
        return None
    number, other = sorted(operation.operands, key=lambda each: each.type.rank)
    if not isinstance(result.element_type, ir.FloatType) or other.type != result:
        return None
    repeated = filled(sizes_of(other), Number(tensor.extract(number, [])))
    operands = [repeated if each == number else each for each in operation.operands]
    return ir.Operation.create(name_of(operation).replace("chlo.broadcast_", "stablehlo."), [result], operands).result


def _listed(numbers: Any) -> list[Any]:
    return [each.value for each in as_indices(numbers)]


_REWRITES: dict[str, Callable[[Any], Any]] = {
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.concatenate": _concatenate,
    "stablehlo.dynamic_gather": _gather,
    "stablehlo.dynamic_pad": _pad,
    **{f"chlo.broadcast_{name}": _splat_scalar for name in _ARITHMETIC},
}
