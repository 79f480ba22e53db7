"""Emits operations on whole tensors, with static or dynamic sizes."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from ktiree.compiler.frontend.formulas import Number, constant
from ktiree.compiler.frontend.mlir import size

Size = int | Number


def sizes_of(value: Any) -> list[Size]:
    return [known if known >= 0 else Number(size(value, axis)) for axis, known in enumerate(value.type.shape)]


def as_index(size: Size) -> Number:
    return size if isinstance(size, Number) else constant(ir.IndexType.get(), size)


def is_unsigned(value: Any) -> bool:
    return str(value.type.element_type).startswith("ui")


def signless(value: Any) -> Any:
    """Returns a tensor's bits in a type that linalg and `arith` take. They have no unsigned types."""
    element = value.type.element_type
    return converted(value, ir.IntegerType.get_signless(element.width)) if is_unsigned(value) else value


def as_type(value: Any, type: Any) -> Any:
    """Undoes `signless`, and casts between static and dynamic sizes."""
    if value.type.shape != type.shape:
        value = tensor.cast(ir.RankedTensorType.get(type.shape, value.type.element_type), value)
    return converted(value, type.element_type)


def converted(value: Any, element: Any) -> Any:
    if value.type.element_type == element:
        return value
    type = ir.RankedTensorType.get(value.type.shape, element)
    return ir.Operation.create("stablehlo.convert", [type], [value]).result


def empty(sizes: Sequence[Size], element: Any) -> Any:
    return tensor.empty([each.value if isinstance(each, Number) else each for each in sizes], element)


def filled(sizes: Sequence[Size], value: Number) -> Any:
    return linalg.fill(value.value, outs=[empty(sizes, value.type)])


def reshaped(value: Any, sizes: Sequence[Size]) -> Any:
    shape = [ir.ShapedType.get_dynamic_size() if isinstance(each, Number) else each for each in sizes]
    type = ir.RankedTensorType.get(shape, value.type.element_type)
    if type.has_static_shape and value.type.has_static_shape:
        return ir.Operation.create("stablehlo.reshape", [type], [value]).result
    listed = ir.RankedTensorType.get([len(sizes)], ir.IndexType.get())
    return tensor.reshape(type, value, tensor.from_elements(listed, [as_index(each).value for each in sizes]))


def element_at(value: Any, position: Sequence[Number]) -> Number:
    return Number(tensor.extract(value, [each.value for each in position]))


def to_index(number: Number, *, unsigned: bool) -> Number:
    """Converts an integer to an index. It saturates far past any size, so that adding an offset cannot wrap."""
    if isinstance(number.type, ir.IndexType):
        return number
    if number.width == 64:
        largest = 2**62
        number = number.apply("arith.minui", largest) if unsigned else number.clamped(-largest, largest)
    return number.apply("arith.index_castui" if unsigned else "arith.index_cast", to="index")


def as_indices(numbers: Any) -> list[Number]:
    """Returns the elements of a vector of integers, as indices."""
    plain = signless(numbers)
    return [
        to_index(element_at(plain, [as_index(at)]), unsigned=is_unsigned(numbers))
        for at in range(numbers.type.shape[0])
    ]


def generated(sizes: Sequence[Size], element: Any, formula: Callable[[list[Number]], Number]) -> Any:
    """Returns a tensor whose elements are a formula of their positions."""
    return _generic(
        [], sizes, element, lambda: formula([Number(linalg.IndexOp(axis).result) for axis in range(len(sizes))])
    )


def mapped(inputs: Sequence[Any], element: Any, formula: Callable[..., Number]) -> Any:
    """Applies a formula to the elements of tensors of one shape."""
    return _generic(inputs, sizes_of(inputs[0]), element, formula)


def _generic(inputs: Sequence[Any], sizes: Sequence[Size], element: Any, formula: Callable[..., Number]) -> Any:
    output = empty(sizes, element)
    maps = [ir.AffineMap.get_identity(len(sizes))] * (len(inputs) + 1)
    loops = ir.ArrayAttr.get([ir.Attribute.parse("#linalg.iterator_type<parallel>")] * len(sizes))
    operation = linalg.GenericOp([output.type], inputs, [output], maps, loops)
    body = operation.regions[0].blocks.append(*(each.type.element_type for each in operation.operands))
    with ir.InsertionPoint(body):
        linalg.YieldOp([formula(*map(Number, list(body.arguments)[:-1])).value])
    return operation.result
