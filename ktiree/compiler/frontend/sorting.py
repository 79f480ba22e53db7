"""Makes `sort` and `top_k` keep equal values in their order, which IREE's lowerings do not."""

import functools
from typing import Any

from iree.compiler import ir

from ktiree.compiler.frontend.formulas import Number, constant, where
from ktiree.compiler.frontend.mlir import name_of, operations_in, require, rewrite
from ktiree.compiler.frontend.tensors import Size, as_index, as_type, filled, is_unsigned, mapped, signless, sizes_of

_MIRRORED = {"GT": "LT", "GE": "LE"}


def rewrite_all(module: Any) -> None:
    rewrite(module.operation, {"chlo.top_k": _top_k, "stablehlo.sort": _sort})


def make_stable(module: Any) -> None:
    """Rewrites the sorts of a module in linalg, which swap two neighbours unless the comparator holds for them."""
    rewrite(module.operation, {"iree_linalg_ext.sort": _keep_ties})


def _sort(sort: Any) -> None:
    axis = int(sort.attributes["dimension"]) if "dimension" in sort.attributes else -1
    rank = sort.operands[0].type.rank
    sort.attributes["dimension"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), axis % rank)
    _mirror_comparisons(sort)


def _mirror_comparisons(sort: Any) -> None:
    """Rewrites a > b as b < a. IREE mistakes any sliced sort that begins with > for a top-k along the last axis."""
    for comparison in (each for each in operations_in(sort) if name_of(each) == "stablehlo.compare"):
        direction = str(comparison.attributes["comparison_direction"])
        for old, new in _MIRRORED.items():
            if old in direction:
                comparison.attributes["comparison_direction"] = ir.Attribute.parse(direction.replace(old, new))
                comparison.operands[0], comparison.operands[1] = comparison.operands[1], comparison.operands[0]


def _keep_ties(sort: Any) -> None:
    """Lets two neighbours swap only if the comparator puts the second strictly before the first."""
    body = sort.regions[0].blocks[0]
    *steps, ending = body
    arguments = list(body.arguments)
    swapped = {each: arguments[at ^ 1] for at, each in enumerate(arguments)}
    with ir.InsertionPoint(ending):
        for step in steps:
            copy = step.clone()
            for user in (copy, *operations_in(copy)):
                for at, operand in enumerate(user.operands):
                    user.operands[at] = swapped.get(operand, operand)
            swapped.update(zip(step.results, copy.results, strict=True))
        is_before = ending.operands[0]
        ending.operands[0] = (Number(is_before) | ~Number(swapped.get(is_before, is_before))).value


def _top_k(operation: Any) -> list[Any]:
    """Selects among signed integer keys, as IREE's top-k misplaces NaN and compares all integers as signed."""
    values, count = signless(operation.operands[0]), int(operation.attributes["k"])
    element, unsigned = values.type.element_type, is_unsigned(operation.operands[0])
    key_type = ir.IntegerType.get_signless(max(element.width, 32))
    *batch, length = sizes_of(values)
    require((as_index(length) >= count).value, f"top_k needs rows of at least {count} values")

    keys = mapped([values], key_type, functools.partial(_to_key, type=key_type, unsigned=unsigned))
    # Fused into the top-k, the keys would lie on the stack, where long rows do not fit.
    keys = _materialized(keys, [*batch, length])
    # A tie goes to the lower index, so even the lowest key replaces these.
    lowest = filled([*batch, count], constant(key_type, -(2 ** (key_type.width - 1))))
    nowhere = filled([*batch, count], constant(ir.IntegerType.get_signless(32), 2**31 - 1))
    attributes = {"dimension": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(batch))}
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1, 0, 1, 1])
    top = ir.Operation.create(
        "iree_linalg_ext.topk", [lowest.type, nowhere.type], [keys, lowest, nowhere], attributes, regions=1
    )
    body = top.regions[0].blocks.append(key_type, key_type)
    with ir.InsertionPoint(body):
        candidate, kept = map(Number, body.arguments)
        ir.Operation.create("iree_linalg_ext.yield", [], [(candidate > kept).value])
    best = mapped([top.results[0]], element, functools.partial(_from_key, type=element, unsigned=unsigned))
    return [as_type(new, old.type) for new, old in zip([best, top.results[1]], operation.results, strict=True)]


def _materialized(value: Any, sizes: list[Size]) -> Any:
    """Keeps IREE from fusing a tensor's computation into its use. The barrier hides sizes, so they are restored."""
    opaque = ir.Operation.create("util.optimization_barrier", [value.type], [value]).result
    dynamic = [each.value for each in sizes if isinstance(each, Number)]
    return ir.Operation.create("flow.tensor.tie_shape", [value.type], [opaque, *dynamic]).result


def _to_key(value: Number, *, type: Any, unsigned: bool) -> Number:
    key = _flipped(value.bits() if value.is_float else value, is_float=value.is_float, unsigned=unsigned)
    return key if key.type == type else key.apply("arith.extsi", to=type)


def _from_key(key: Number, *, type: Any, unsigned: bool) -> Number:
    is_float = isinstance(type, ir.FloatType)
    bits = key if key.width == type.width else key.apply("arith.trunci", to=f"i{type.width}")
    bits = _flipped(bits, is_float=is_float, unsigned=unsigned)
    return bits.apply("arith.bitcast", to=type) if is_float else bits


def _flipped(bits: Number, *, is_float: bool, unsigned: bool) -> Number:
    """Maps bits to a signed integer in the same order, which for floats is the total order. It is its own inverse."""
    sign = 2 ** (bits.width - 1)
    if is_float:
        return where(bits < 0, bits ^ (sign - 1), bits)
    return bits ^ -sign if unsigned or bits.width == 1 else bits
