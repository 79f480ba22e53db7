"""Packs floats into the layouts, a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.errors import ArgumentError
from ktiree.layouts import LAYOUTS, PANEL
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array, Buffer, empty, reserve
from ktiree.runtime.runtime import Kernels, Runtime, kernels_of
from ktiree.weights.weight import Packing, Weight

_VALUES_PER_PIECE = 2**20  # The quantizer's passes over a piece this large stay in the cache.
_LARGEST_VALUE = 1e37  # The quantizer needs each value's reciprocal to be a normal number.


def quantize(array: Any, format: str, *, group_size: int | None = None, runtime: Runtime | None = None) -> Weight:
    """Packs floats of shape [..., N, K] for the operators.

    Args:
        format: "int4" or "int8", with a scale per group of inputs; or "bf16", "f16" or "f32".
        group_size: 32 (the default), 64 or 128, and a divisor of K. Float formats have no groups.
        runtime: Whose threads do the work. The result can be used with any runtime.
    """
    return pack_array("the array", array, format, group_size, kernels_of(runtime))


def pack_array(name: str, array: Any, format: str, group_size: int | None, kernels: Kernels) -> Weight:
    values = arrays.floats(name, array)
    packing = plan_packing(name, values.shape, format, group_size)
    codes = reserve(packing.codes_shape, np.uint32, huge_pages=True)
    scales = reserve(packing.scales_shape, FLOAT_TYPES["bf16"], huge_pages=True)
    all_codes, all_scales = codes.reshape(-1, *codes.shape[2:]), scales.reshape(-1, *scales.shape[2:])

    def read_rows(matrix: int, start: int, stop: int) -> Array:
        return np.asarray(values[np.unravel_index(matrix, values.shape[:-2])][start:stop])

    done = 0
    for piece_codes, piece_scales in pack_pieces(name, packing, read_rows, kernels):
        panels = slice(done, done := done + len(piece_codes))
        all_codes[panels] = piece_codes
        if piece_scales is not None:
            all_scales[panels] = piece_scales
    return Weight(packing, codes, scales)


def plan_packing(name: str, shape: tuple[int, ...], format: str, group_size: int | None = None) -> Packing:
    layout = LAYOUTS[arguments.choice("format", format, LAYOUTS)]
    if len(shape) < 2 or 0 in shape:
        raise ArgumentError(f"{name} must have shape [..., N, K] with no size of 0, not {list(shape)}")
    if not layout.group_sizes:
        if group_size is not None:
            raise ArgumentError(f"{format} has no groups; leave group_size out")
        return Packing(layout, shape, None)
    size = layout.group_sizes[0] if group_size is None else arguments.integer("group_size", group_size, 1)
    if size not in layout.group_sizes:
        raise ArgumentError(f"group_size must be one of {', '.join(map(str, layout.group_sizes))}, not {size}")
    if shape[-1] % size:
        raise ArgumentError(
            f"{name} has {shape[-1]} inputs, which {format} cannot split into groups of {size}; bf16 takes any size"
        )
    return Packing(layout, shape, size)


def pack_pieces(
    name: str, packing: Packing, read_rows: Callable[[int, int, int], Array], kernels: Kernels
) -> Iterator[tuple[Array, Array | None]]:
    """Yields the codes and scales of consecutive panels, given `read_rows(matrix, start, stop)`."""
    matrices, panels, steps, _ = packing.codes_shape
    outputs, inputs = packing.shape[-2], steps * 32 // packing.layout.bits
    rows_per_piece = 2 * PANEL * max(1, _VALUES_PER_PIECE // (2 * PANEL * inputs))
    for matrix in range(matrices):
        for start in range(0, outputs, rows_per_piece):
            stop = min(start + rows_per_piece, panels * PANEL)
            rows = read_rows(matrix, start, min(stop, outputs))
            require_finite(name, rows)
            if rows.shape != (stop - start, inputs):
                rows = np.pad(rows, [(0, stop - start - len(rows)), (0, inputs - rows.shape[1])])
            if packing.group_size:
                yield _quantize_panels(rows, packing.layout.name, steps, packing.group_size, kernels)
            else:
                yield _float_panels(name, rows, packing.layout.element), None


def require_finite(name: str, values: Array, problem: str = "holds NaN or infinity, or a value above 1e37") -> None:
    # On the bits, which sort as magnitudes do with NaN on top, since NumPy is slow on 16-bit floats.
    bits = values.view(f"u{values.itemsize}")
    largest = (bits & (np.iinfo(bits.dtype).max >> 1)).max().view(values.dtype)
    if not float(largest) <= _LARGEST_VALUE:
        raise ArgumentError(f"{name} {problem}")


def _quantize_panels(rows: Array, format: str, steps: int, group_size: int, kernels: Kernels) -> tuple[Array, Array]:
    panels, groups = len(rows) // PANEL, rows.shape[1] // group_size
    codes = Buffer(empty((panels * groups, steps // groups, PANEL), np.uint32))
    scales = Buffer(empty((panels * groups, PANEL), FLOAT_TYPES["bf16"]))
    function = f"quantize_{format}_{FLOAT_NAMES[rows.dtype]}"
    kernels.call("packing", function, Buffer(rows.reshape(panels, PANEL, -1)), group_size, codes, scales)
    return codes.array.reshape(panels, steps, PANEL), scales.array.reshape(panels, groups, PANEL)


def _float_panels(name: str, rows: Array, element: str) -> Array:
    if rows.dtype != FLOAT_TYPES[element]:
        with np.errstate(over="ignore"):
            rows = rows.astype(FLOAT_TYPES[element])
        require_finite(name, rows, f"holds values too large for {element}")
    words = np.ascontiguousarray(rows).view(np.uint32)
    return np.ascontiguousarray(words.reshape(-1, PANEL, words.shape[1]).transpose(0, 2, 1))
