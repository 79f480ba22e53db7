"""Rewrites the StableHLO on dynamic shapes that IREE cannot lower, or lowers where its sizes cannot be checked."""

import json
import re
from collections.abc import Callable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ktiree.compiler.frontend.mlir import compare, index, name_of, operations_in, require, run_passes, size

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")


def rewrite_all(module: Any, function: Any) -> None:
    for operation in operations_in(function):
        if rewrite := _REWRITES.get(name_of(operation)):
            with ir.InsertionPoint(operation), operation.location:
                replacement = rewrite(operation)
            if replacement is not None:
                operation.result.replace_all_uses_with(replacement)
                operation.erase()
    if any(name_of(each).startswith("chlo.broadcast_") for each in operations_in(function)):
        # The size checks stand in for their constraints.
        run_passes(module, "func.func(chlo-legalize-to-stablehlo,remove-shape-constraints)", "canonicalize")


def _reshape(operation: Any) -> Any:
    shape = tensor.from_elements(
        ir.RankedTensorType.get(operation.operands[1].type.shape, ir.IndexType.get()), _listed(operation.operands[1])
    )
    return tensor.reshape(operation.result.type, operation.operands[0], shape)


def _concatenate(operation: Any) -> Any:
    """IREE's own lowering stays, and only gets a check."""
    first, *others = operation.operands
    for other in others:
        for axis in set(range(first.type.rank)) - {int(operation.attributes["dimension"])}:
            require(compare(size(first, axis), "eq", size(other, axis)), "sizes that must agree do not")


def _pad(operation: Any) -> Any:
    source, filling, *amounts = operation.operands
    before, after, between = map(_listed, amounts)
    ones, rank = index(1), source.type.rank
    for amount in (*before, *after, *between):
        require(compare(amount, "sge", index(0)), "dynamic padding must not be negative")
    sizes, strides = [size(source, axis) for axis in range(rank)], [arith.addi(each, ones) for each in between]
    spans = [
        arith.maxsi(arith.subi(arith.muli(n, s), gap), index(0))
        for n, s, gap in zip(sizes, strides, between, strict=True)
    ]
    totals = [arith.addi(arith.addi(low, span), high) for low, span, high in zip(before, spans, after, strict=True)]
    dynamic = [ir.ShapedType.get_dynamic_size()] * rank
    whole = ir.RankedTensorType.get(dynamic, source.type.element_type)
    filled = tensor.splat(whole, tensor.extract(filling, []), totals)
    padded = tensor.insert_slice(tensor.cast(whole, source), filled, before, sizes, strides, dynamic, dynamic, dynamic)
    return tensor.cast(operation.result.type, padded)


def _gather(operation: Any) -> Any:
    """JAX writes a slice as a gather from one place. Other gathers are left as they are."""
    source, starts, lengths = operation.operands
    numbers = str(operation.attributes["dimension_numbers"])
    axes = {name: json.loads(listed) for name, listed in re.findall(r"(\w+) = (\[.*?\])", numbers)}
    if len(axes.get("offset_dims", [])) != operation.result.type.rank or starts.type.rank != 1:
        return None
    rank, dropped = source.type.rank, axes.get("collapsed_slice_dims", [])
    offsets, sizes = [index(0)] * rank, _listed(lengths)
    for axis, start in zip(axes.get("start_index_map", []), _listed(starts), strict=True):
        offsets[axis] = arith.maxsi(arith.minsi(start, arith.subi(size(source, axis), sizes[axis])), index(0))
    dynamic = ir.ShapedType.get_dynamic_size()
    static = [1 if axis in dropped else dynamic for axis in range(rank)]
    kept = [each for axis, each in enumerate(sizes) if axis not in dropped]
    type = ir.RankedTensorType.get([dynamic] * len(kept), source.type.element_type)
    part = tensor.extract_slice(type, source, offsets, kept, [], [dynamic] * rank, static, [1] * rank)
    return tensor.cast(operation.result.type, part)


def _with_a_number(operation: Any) -> Any:
    """IREE would broadcast the other operand as well, value by value, to the size that it has."""
    result = operation.result.type
    if sorted(each.type.rank for each in operation.operands) != [0, result.rank] or result.has_static_shape:
        return None
    number, other = sorted(operation.operands, key=lambda each: each.type.rank)
    if not isinstance(result.element_type, ir.FloatType) or other.type != result:
        return None
    sizes = [known if known >= 0 else size(other, axis) for axis, known in enumerate(result.shape)]
    filled = linalg.fill(tensor.extract(number, []), outs=[tensor.empty(sizes, result.element_type)])
    operands = [filled if each == number else each for each in operation.operands]
    return ir.Operation.create(name_of(operation).replace("chlo.broadcast_", "stablehlo."), [result], operands).result


def _listed(numbers: Any) -> list[Any]:
    """The entries of a tensor of integers, as indices."""
    entries = [tensor.extract(numbers, [index(at)]) for at in range(numbers.type.shape[0])]
    return [
        each if isinstance(each.type, ir.IndexType) else arith.index_cast(ir.IndexType.get(), each) for each in entries
    ]


_REWRITES: dict[str, Callable[[Any], Any]] = {
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.concatenate": _concatenate,
    "stablehlo.dynamic_gather": _gather,
    "stablehlo.dynamic_pad": _pad,
    **{f"chlo.broadcast_{name}": _with_a_number for name in _ARITHMETIC},
}
