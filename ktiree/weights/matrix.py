"""`Matrix`: a weight in its source format, which importers return and packing reads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS, SUPERBLOCK, Layout
from ktiree.utils.arguments import require

# Returns a slice of rows: their codes in the source format, and their groups' 16-bit fields, if any.
Reader = Callable[[slice], tuple[Array, Array | None]]
# Maps columns and a bit of their codes to bit offsets in a source row. If the result has an extra leading axis, the
# bit is the parity of the bits along that axis, and -1 means no bit.
Position = Callable[[Array, int], Array]


class Tensor(Protocol):
    """A NumPy array, or a tensor in a file, which is read as it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class InOrder:
    """The `Position` of consecutive codes that are `bits` apart."""

    bits: int

    def __call__(self, column: Array, bit: int) -> Array:
        return np.asarray(column * self.bits + bit)


@dataclass(frozen=True)
class Matrix:
    name: str  # For error messages.
    shape: tuple[int, int]
    layout: Layout  # The layout that holds this matrix losslessly.
    group_size: int | None
    position: Position
    open: Callable[[], Reader]  # Nothing large is read until this is called.
    columns: Array | None = None  # For act-order, the source column of each packed column.
    widened_from: tuple[str, int] | None = None  # The name and bytes of a source type that has no layout.

    def rows(self, order: range | Array) -> "Matrix":
        """Returns the matrix of the rows that `order` selects."""

        def open_rows() -> Reader:
            read = self.open()
            if isinstance(order, range):
                return lambda rows: read(slice(order[rows].start, order[rows].stop))
            codes, fields = read(slice(0, self.shape[0]))
            return lambda rows: (codes[order[rows]], None if fields is None else fields[order[rows]])

        return dataclasses.replace(self, shape=(len(order), self.shape[1]), open=open_rows)


class Transposed:
    """The transpose of a `Tensor` with two axes."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.shape, self.dtype = tensor, tensor.shape[::-1], tensor.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        return np.ascontiguousarray(self._tensor[:].T[rows])


def concatenate_rows(parts: Sequence[Matrix]) -> Matrix:
    """Concatenates the rows of matrices, which may differ only in their number of rows."""
    first = parts[0]
    for part in parts:
        require(part.shape[1] == first.shape[1], f"{part.name} has {part.shape[1]} columns, and not {first.shape[1]}")
        is_alike = (part.layout, part.group_size) == (first.layout, first.group_size)
        require(is_alike, f"{part.name} is {part.layout.name}, but the first shard is {first.layout.name}")
    ends = list(itertools.accumulate(part.shape[0] for part in parts))

    def open_parts() -> Reader:
        opened = functools.lru_cache(2)(lambda index: parts[index].open())

        def read(rows: slice) -> tuple[Array, Array | None]:
            pieces = []
            for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
                if start < rows.stop and rows.start < end:
                    pieces.append(opened(index)(slice(max(rows.start, start) - start, min(rows.stop, end) - start)))
            codes, fields = zip(*pieces, strict=True)
            return np.concatenate(codes), None if fields[0] is None else np.concatenate(fields)

        return read

    return dataclasses.replace(parts[0], shape=(ends[-1], parts[0].shape[1]), open=open_parts)


def float_matrix(name: str, values: Tensor) -> Matrix:
    layout = LAYOUTS[FLOAT_NAMES[values.dtype]]
    outputs, inputs = values.shape
    position = InOrder(layout.bits)
    return Matrix(name, (outputs, inputs), layout, None, position, lambda: lambda rows: (values[rows], None))


def as_fields(values: Array, dtype: Any) -> Array:
    """Returns scales or minima as the bits of `dtype`. Overflow gives infinity, which packing rejects."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, dtype).view(np.uint16)


def nvfp4_group_size(inputs: int) -> int:
    return math.gcd(inputs, SUPERBLOCK)


def nvfp4_fields(multipliers: Array, scale: float) -> Array:
    """Returns the nvfp4 layout's fields from one E4M3 scale per 16 inputs. Each group repeats the tensor's scale."""
    pairs = np.ascontiguousarray(multipliers).view(np.uint16)
    groups = pairs.reshape(-1, nvfp4_group_size(32 * pairs.shape[1]) // 32)
    leading = np.broadcast_to(as_fields(np.array([scale]), np.float32), (len(groups), 2))
    return np.concatenate([leading, groups], axis=1).reshape(len(pairs), -1)


def e8m0_fields(exponents: Array) -> Array:
    """Returns the mxfp4 layout's fields: 2^(exponent - 128) in bf16, or NaN for 255."""
    table = np.append(np.ldexp(1.0, np.arange(255) - 128), np.nan)
    return np.asarray(as_fields(table, FLOAT_TYPES["bf16"]).take(exponents.view(np.uint8)))
