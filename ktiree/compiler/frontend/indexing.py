"""Bounds-checks the operations whose indices come from data. IREE trusts most such indices."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import tensor

from ktiree.compiler.frontend.formulas import Number, where
from ktiree.compiler.frontend.mlir import (
    SourceError,
    dimension_numbers,
    enclosing_kernel,
    is_tensor,
    name_of,
    require,
    rewrite,
)
from ktiree.compiler.frontend.tensors import (
    Size,
    as_index,
    as_indices,
    as_type,
    converted,
    element_at,
    empty,
    generated,
    is_unsigned,
    mapped,
    reshaped,
    signless,
    sizes_of,
    to_index,
)

_MAX_SCATTER_ROWS = 2**31 - 2  # IREE narrows a scatter's indices to i32.


def guard_elements(module: Any) -> None:
    """Guards the user's own reads and writes of single elements. Call it before other rewrites add theirs."""
    rewrite(module.operation, dict.fromkeys(["tensor.extract", "tensor.insert"], _guard_element))


def rewrite_all(module: Any) -> None:
    rewrites = {
        "stablehlo.gather": _gather,
        "stablehlo.dynamic_gather": _gather,
        "stablehlo.scatter": _scatter,
        "stablehlo.dynamic_slice": _saturate_starts,
        "stablehlo.dynamic_update_slice": _saturate_starts,
    }
    rewrite(module.operation, rewrites)


class _Starts:
    """The indices of a gather or a scatter: for each batch position, where its window starts in the operand."""

    def __init__(self, indices: Any, vector_axis: int, operand_axes: list[int], batch_axes: dict[int, int]) -> None:
        """`batch_axes` maps each batching axis of the operand to the matching axis of the indices."""
        self._indices, self._is_unsigned = signless(indices), is_unsigned(indices)
        self._vector_axis, self._operand_axes, self._batch_axes = vector_axis, operand_axes, batch_axes
        self._sizes = sizes_of(self._indices)
        self.batch_sizes = [each for axis, each in enumerate(self._sizes) if axis != vector_axis]

    def require_fit(self, operand_sizes: Sequence[Size]) -> None:
        if self._vector_axis < len(self._sizes):
            _require_equal(self._sizes[self._vector_axis], len(self._operand_axes))
        for operand_axis, own_axis in self._batch_axes.items():
            _require_equal(operand_sizes[operand_axis], self._sizes[own_axis])

    def at(self, batch: Sequence[Number]) -> dict[int, Number]:
        """Returns the start along each of the operand's axes that has one."""
        starts = {axis: batch[own - (own > self._vector_axis)] for axis, own in self._batch_axes.items()}
        for component, axis in enumerate(self._operand_axes):
            position = list(batch)
            if self._vector_axis < len(self._sizes):
                position.insert(self._vector_axis, as_index(component))
            starts[axis] = to_index(element_at(self._indices, position), unsigned=self._is_unsigned)
        return starts


def _gather(operation: Any) -> Any:
    """Clamps each window into the operand, which IREE's lowering omits for a lookup of whole rows."""
    source, numbers = signless(operation.operands[0]), dimension_numbers(operation.attributes["dimension_numbers"])
    batch_axes = dict(zip(numbers["operand_batching_dims"], numbers["start_indices_batching_dims"], strict=True))
    starts = _Starts(operation.operands[1], numbers["index_vector_dim"], numbers["start_index_map"], batch_axes)
    source_sizes, rank = sizes_of(source), source.type.rank
    starts.require_fit(source_sizes)

    is_static = name_of(operation) == "stablehlo.gather"
    given = list(operation.attributes["slice_sizes"]) if is_static else as_indices(operation.operands[2])
    kept = [axis for axis in range(rank) if axis not in [*numbers["collapsed_slice_dims"], *batch_axes]]
    window_axes = dict(zip(kept, numbers["offset_dims"], strict=True))  # From operand axes to result axes.
    lengths: list[Size] = [given[axis] if axis in kept else 1 for axis in range(rank)]
    sizes = list(starts.batch_sizes)
    for axis, result_axis in window_axes.items():
        require((as_index(lengths[axis]) >= 0).value, "a gather's slice size is negative")
        sizes.insert(result_axis, lengths[axis])
    is_empty = as_index(math.prod(sizes)).equals(0)
    for length, whole in zip(lengths, source_sizes, strict=True):
        require((is_empty | (as_index(length) <= whole)).value, "a gather's slice is larger than its operand")

    def gathered(position: list[Number]) -> Number:
        start = starts.at([each for axis, each in enumerate(position) if axis not in window_axes.values()])
        read = []
        for axis in range(rank):
            first = start[axis].clamped(0, source_sizes[axis] - lengths[axis]) if axis in start else as_index(0)
            read.append(first + position[window_axes[axis]] if axis in window_axes else first)
        return element_at(source, read)

    return as_type(generated(sizes, source.type.element_type, gathered), operation.result.type)


def _scatter(operation: Any) -> Any:
    """Drops each update that is out of range, by sending it to a spare row.

    The operand is viewed as a matrix. Its rows span the last axes, as far as every window covers them whole.
    """
    if len(operation.results) != 1:
        raise SourceError("stablehlo.scatter can have only one operand to update; write a scatter for each", operation)
    element = operation.result.type.element_type
    source, updates = (converted(operation.operands[at], element) for at in (0, 2))
    numbers = dimension_numbers(operation.attributes["scatter_dimension_numbers"])
    batch_axes = dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"], strict=True))
    indexed = numbers["scatter_dims_to_operand_dims"]
    starts = _Starts(operation.operands[1], numbers["index_vector_dim"], indexed, batch_axes)
    source, updates = signless(source), signless(updates)
    source_sizes, update_sizes = sizes_of(source), sizes_of(updates)
    starts.require_fit(source_sizes)

    kept = [axis for axis in range(source.type.rank) if axis not in [*numbers["inserted_window_dims"], *batch_axes]]
    window_axes = dict(zip(kept, numbers["update_window_dims"], strict=True))  # From operand axes to update axes.
    update_batch = [axis for axis in range(updates.type.rank) if axis not in window_axes.values()]
    for axis, size in zip(update_batch, starts.batch_sizes, strict=True):
        _require_equal(update_sizes[axis], size)
    if 0 in update_sizes:  # IREE's compiler would divide by it.
        return as_type(source, operation.result.type)
    outer, update_outer = source.type.rank, updates.type.rank
    while outer - 1 not in indexed and window_axes.get(outer - 1) == update_outer - 1:
        whole, length = source_sizes[outer - 1], update_sizes[update_outer - 1]
        if not (isinstance(whole, int) and whole == length):
            break
        outer, update_outer = outer - 1, update_outer - 1
    rows, width = math.prod(source_sizes[:outer]), math.prod(source_sizes[outer:])
    require((as_index(rows) <= _MAX_SCATTER_ROWS).value, "a scatter's operand has 2**31 rows or more")

    def row_of(position: list[Number]) -> Number:
        start = starts.at([position[axis] for axis in update_batch])
        row, fits = as_index(0), as_index(0).equals(0)
        for axis in range(outer):
            place = start.get(axis, as_index(0)) + (position[window_axes[axis]] if axis in window_axes else 0)
            row, fits = row * source_sizes[axis] + place, fits & place.is_below_unsigned(source_sizes[axis])
        return where(fits, row, rows).apply("arith.index_cast", to="i32")

    count = math.prod(update_sizes[:update_outer])
    targets = generated(update_sizes[:update_outer], ir.IntegerType.get_signless(32), row_of)
    matrix = reshaped(source, [rows, width])
    padded = tensor.insert_slice(matrix, empty([rows + 1, width], matrix.type.element_type), *_leading(rows, width))
    scattered = _scatter_rows(operation, padded, reshaped(targets, [count, 1]), reshaped(updates, [count, width]))
    result = tensor.extract_slice(matrix.type, scattered, *_leading(rows, width))
    return as_type(reshaped(result, source_sizes), operation.result.type)


def _scatter_rows(original: Any, matrix: Any, targets: Any, updates: Any) -> Any:
    """Emits the one form of scatter that IREE lowers as it is, with the original's update computation."""
    element = original.result.type.element_type
    operands = [converted(matrix, element), targets, converted(updates, element)]
    numbers = ir.Attribute.parse(
        "#stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>"
    )
    attributes = {"scatter_dimension_numbers": numbers}
    scatter = ir.Operation.create("stablehlo.scatter", [operands[0].type], operands, attributes, regions=1)
    original.regions[0].blocks[0].append_to(scatter.regions[0])
    return signless(scatter.result)


def _leading(*sizes: Size) -> tuple[list[Any], ...]:
    """Returns the offsets, sizes and strides of a slice from a tensor's first element, dynamic and then static."""
    dynamic = [each.value for each in sizes if isinstance(each, Number)]
    static = [ir.ShapedType.get_dynamic_size() if isinstance(each, Number) else each for each in sizes]
    return [], dynamic, [], [0] * len(sizes), static, [1] * len(sizes)


def _saturate_starts(operation: Any) -> None:
    """Saturates unsigned start indices. IREE clamps a slice's start, but reads a large unsigned one as negative."""
    first = 1 if name_of(operation) == "stablehlo.dynamic_slice" else 2
    wide = ir.IntegerType.get_signless(64)
    for at in range(first, len(operation.operands)):
        if is_unsigned(start := operation.operands[at]):
            operation.operands[at] = mapped([converted(start, wide)], wide, lambda x: x.apply("arith.minui", 2**62))


def _guard_element(operation: Any) -> None:
    """Checks an index on the host. A kernel cannot fail, so there it clamps the index as a gather does."""
    first = 1 if name_of(operation) == "tensor.extract" else 2
    source, kernel = operation.operands[first - 1], enclosing_kernel(operation)
    for at, size in enumerate(sizes_of(source), first):
        place = Number(operation.operands[at])
        if kernel is None:
            require(place.is_below_unsigned(size).value, f"an index of {name_of(operation)} is out of range")
        else:
            operation.operands[at] = place.clamped(0, size - 1).value
    if kernel is not None and not _is_defined_in(source, kernel):
        with ir.InsertionPoint(kernel):
            tensors = filter(is_tensor, kernel.operands)
            is_empty = [as_index(math.prod(sizes_of(each))).equals(0) for each in tensors]
            has_elements = as_index(math.prod(sizes_of(source))) > 0
            require(functools.reduce(Number.__or__, is_empty, has_elements).value, "it reads from an empty tensor")


def _is_defined_in(value: Any, kernel: Any) -> bool:
    owner = value.owner.owner if isinstance(value.owner, ir.Block) else value.owner
    return bool(kernel == (enclosing_kernel(owner) or owner))


def _require_equal(left: Size, right: Size) -> None:
    require(as_index(left).equals(right).value, "sizes that must agree do not")
