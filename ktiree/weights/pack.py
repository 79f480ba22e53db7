"""Packs matrices from any source, a few megabytes at a time."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.errors import ArgumentError, warn
from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array, Buffer, empty, reserve
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.process import is_held_here
from ktiree.tables.layouts import FORMATS, LAYOUTS, PADDING, PANEL, SUPERBLOCK, Layout
from ktiree.utils import arguments
from ktiree.utils.files import size_text
from ktiree.utils.threads import results_in_order, thread_pool
from ktiree.weights.decode import dequantize_panels, dequantized, leading_floats
from ktiree.weights.matrix import InOrder, Matrix, Reader
from ktiree.weights.packing import Packing
from ktiree.weights.repack import Repacker, field_panels, repacker_in_order

_CHUNK_BYTES = 2**22  # A chunk of this size stays in the CPU cache between passes.
_MAX_READERS = 8
_MAX_VALUE = 1e37  # The quantizer needs each value's reciprocal to be a normal number.

_Chunk = list[tuple[str, Array]]  # What comes next in each of a weight's arrays.


@dataclass(frozen=True)
class Plan:
    """Matrices of one shape, and the packing to convert them to."""

    matrices: Sequence[Matrix]
    packing: Packing


def plan_as(matrices: Sequence[Matrix], stack: tuple[int, ...], format: str, group_size: int | None = None) -> Plan:
    """Plans to quantize or convert the matrices to `format`, whatever their source format."""
    layout = FORMATS[arguments.choice("format", format, FORMATS)]
    name, shape = matrices[0].name, (*stack, *matrices[0].shape)
    if not layout.group_sizes:
        if group_size is not None:
            raise ArgumentError(f"{format} has no groups; leave group_size out")
        return Plan(matrices, Packing(layout, shape, None))
    size = layout.group_sizes[0] if group_size is None else arguments.integer("group_size", group_size, 1)
    if size not in layout.group_sizes:
        raise ArgumentError(f"group_size must be one of {', '.join(map(str, layout.group_sizes))}, not {size}")
    if shape[-1] % size:
        raise ArgumentError(
            f"{name} has {shape[-1]} inputs, which {format} cannot split into groups of {size}; bf16 takes any size"
        )
    return Plan(matrices, Packing(layout, shape, size))


def plan_import(matrices: Sequence[Matrix], stack: tuple[int, ...], format: str | None = None) -> Plan:
    """Plans to keep the matrices' format, unless `format` is given. Requantizes only to save bits or time."""
    first = matrices[0]
    kind = first.layout, first.group_size
    other = next((each for each in matrices if (each.layout, each.group_size) != kind), None)
    if format is not None and first.shape[1] % SUPERBLOCK:
        format = without_rotation(format)
    if format is None:
        if other is not None:
            kinds = (f"{each.name} is {each.layout.name} in groups of {each.group_size}" for each in (first, other))
            raise ArgumentError(f"{', but '.join(kinds)}; choose one format with weights=")
        if first.widened_from:
            return plan_as(matrices, stack, "int8")
    elif other or not _is_no_wider(first.layout, FORMATS[format]):
        return plan_as(matrices, stack, format)
    reordered = any(matrix.columns is not None for matrix in matrices)
    return Plan(matrices, Packing(first.layout, (*stack, *first.shape), first.group_size, reordered))


def _is_no_wider(held: Layout, wanted: Layout) -> bool:
    return bool(held.scale and wanted.scale) and held.bits <= wanted.bits and not wanted.is_rotated


def without_rotation(format: str) -> str:
    return FORMATS[arguments.choice("format", format, FORMATS)].unrotated or format


def warn_of_widening(plans: Iterable[Plan]) -> None:
    widened = [plan for plan in plans if plan.matrices[0].widened_from]
    sources = [matrix.widened_from for plan in widened for matrix in plan.matrices if matrix.widened_from]
    if sources:
        types = ", ".join(sorted({name for name, _ in sources}))
        formats = ", ".join(sorted({plan.packing.layout.name for plan in widened}))
        before, after = sum(size for _, size in sources), sum(sum(plan.packing.sizes.values()) for plan in widened)
        cost = f"{size_text(after)} of memory instead of {size_text(before)}"
        warn(f"ktiree has no kernels for {types}; widening to {formats} takes {cost}")


def packed_arrays(plan: Plan, execution: ExecutionContext) -> dict[str, Array]:
    arrays = {name: reserve(shape, dtype, huge_pages=True) for name, (shape, dtype) in plan.packing.arrays.items()}

    def fill(index: int) -> None:
        filled = dict.fromkeys(arrays, 0)
        for name, piece in (
            each for task in _chunk_tasks(plan.matrices[index], plan.packing, execution) for each in task()
        ):
            arrays[name][index].reshape(-1)[filled[name] : filled[name] + piece.size] = piece.reshape(-1)
            filled[name] += piece.size

    num_chunks = 1 + arrays["codes"].nbytes // _CHUNK_BYTES
    threads = min(_local_readers(execution), len(plan.matrices), num_chunks)
    with thread_pool(threads) as pool:
        list((pool.map if threads > 1 else map)(fill, range(len(plan.matrices))))
    return arrays


def as_floats(matrix: Matrix, execution: ExecutionContext, *, transposed: bool = False) -> Matrix:
    """Returns a small matrix that is dequantized when opened. It keeps its float type, or is f16 if quantized."""
    layout = LAYOUTS["f16"] if matrix.layout.scale else matrix.layout

    def open_values() -> Reader:
        plan = plan_as([matrix], (), "f32")
        values = dequantized(plan.packing, **packed_arrays(plan, execution))
        return lambda rows: ((values.T if transposed else values)[rows], None)

    outputs, inputs = reversed(matrix.shape) if transposed else matrix.shape
    return Matrix(matrix.name, (outputs, inputs), layout, None, InOrder(layout.bits), open_values)


def pieces(plan: Plan, execution: ExecutionContext, readers: int = 1) -> Iterator[tuple[str, Array]]:
    """Packs the plan's matrices chunk by chunk, and yields each chunk with the name of the array that it extends.

    At least so many chunks as there are `readers` are read at once.
    """
    if plan.packing.group_size is None:
        yield "scales", np.zeros(plan.packing.scales_shape, np.uint16)
    tasks = (task for matrix in plan.matrices for task in _chunk_tasks(matrix, plan.packing, execution))
    # If the caller holds the workers' lock, as an `ExpertGroup` does while it loads, other threads would wait for ever.
    threads = max(readers, _local_readers(execution))
    for chunk in (task() for task in tasks) if is_held_here(execution.lock) else results_in_order(tasks, threads):
        yield from chunk


def _local_readers(execution: ExecutionContext) -> int:
    """Reading and copying take longer than the kernels, so several threads do that."""
    return min(len(execution.whole.masks), _MAX_READERS)


def _chunk_tasks(matrix: Matrix, packing: Packing, execution: ExecutionContext) -> Iterator[Callable[[], _Chunk]]:
    """Yields the functions that pack a matrix, each a few rows. They may run at once."""
    outputs, inputs = packing.shape[-2:]
    kept = (matrix.layout, matrix.group_size) == (packing.layout, packing.group_size)
    bits = packing.layout.bits if kept else 32
    rows_per_chunk = PADDING * max(1, _CHUNK_BYTES * 8 // (PADDING * inputs * bits))
    opened, lock = functools.cache(matrix.open), threading.Lock()
    repacker = _repacker(matrix) if matrix.layout.scale else None

    def packed(start: int) -> _Chunk:
        with lock:
            read = opened()
        rows, fields = read(slice(start, min(start + rows_per_chunk, outputs)))
        if repacker is None or fields is None:
            return _from_floats(matrix.name, rows, packing, execution)
        _require_finite_block(matrix, rows, fields)
        codes, scales = repacker(rows, execution), field_panels(fields)
        if kept:
            return [("codes", codes), ("scales", scales)]
        values = dequantize_panels(matrix.layout, matrix.group_size, codes, scales)[: len(rows), :inputs]
        values = values if matrix.columns is None else values[:, np.argsort(matrix.columns)]
        return _from_floats(matrix.name, values, packing, execution)

    if packing.reordered:
        yield lambda: [("columns", (np.arange(inputs) if matrix.columns is None else matrix.columns).astype(np.uint32))]
    yield from (functools.partial(packed, start) for start in range(0, outputs, rows_per_chunk))


def require_finite(name: str, values: Array, problem: str = "holds NaN or infinity, or a value above 1e37") -> None:
    # NumPy is slow on narrow floats, so compare their bits, which sort by magnitude with NaN highest.
    bits = values.view(f"u{values.itemsize}")
    largest = (bits & (np.iinfo(bits.dtype).max >> 1)).max().view(values.dtype)
    if not float(largest) <= _MAX_VALUE:
        raise ArgumentError(f"{name} {problem}")


def _repacker(matrix: Matrix) -> Repacker:
    if matrix.columns is None:
        return repacker_in_order(matrix.layout, matrix.position, matrix.shape[1])
    return Repacker(matrix.layout, matrix.position, matrix.columns)


def _require_finite_block(matrix: Matrix, rows: Array, fields: Array) -> None:
    groups = fields.reshape(len(fields), -1, matrix.layout.fields(matrix.group_size or 0))
    require_finite(matrix.name, leading_floats(matrix.layout, groups), "has a scale that is NaN, infinite or too large")
    if not matrix.layout.is_integer:
        require_finite(matrix.name, rows, "holds NaN")


def _from_floats(name: str, rows: Array, packing: Packing, execution: ExecutionContext) -> _Chunk:
    layout = packing.layout
    require_finite(name, rows)
    if packing.group_size is None:
        if rows.dtype != FLOAT_TYPES[layout.element]:
            with np.errstate(over="ignore"):
                rows = rows.astype(FLOAT_TYPES[layout.element])
            require_finite(name, rows, f"holds values too large for {layout.element}")
        return [("codes", repacker_in_order(layout, InOrder(layout.bits), rows.shape[1])(rows, execution))]

    if any(size % PADDING for size in rows.shape):
        rows = np.pad(rows, [(0, -size % PADDING) for size in rows.shape])
    groups = rows.size // PANEL // packing.group_size
    codes = Buffer(empty((groups, packing.group_size * layout.bits // 32, PANEL), np.uint32))
    field_type = np.uint16 if layout.multipliers else FLOAT_TYPES["bf16"]
    scales = Buffer(empty((groups * layout.fields(packing.group_size), PANEL), field_type))
    function = f"quantize_{layout.name}_{FLOAT_NAMES[rows.dtype]}"
    panels = Buffer(rows.reshape(-1, PANEL, rows.shape[1]))
    execution.call("packing", function, panels, packing.group_size, codes, scales)
    return [("codes", codes.array), ("scales", scales.array.view(np.uint16))]
