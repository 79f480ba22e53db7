"""The lookup tables that dequantize the layouts. NumPy and C both use these."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktiree.tables.layouts import Layout

_NEGATIVE = 8  # A set sign bit adds this to a code.
TRELLIS_FACTOR, TRELLIS_OFFSET, TRELLIS_MIDDLE = 0xCBAC1FED, 4096, 126


@functools.cache
def codebook(name: str) -> NDArray[np.uint8]:
    """Returns a GGUF type's codebook, with each value replaced by its rank among the distinct values."""
    from gguf import quants

    (kind := getattr(quants, name)).init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid[0, 0]), np.uint8)


@functools.cache
def levels_by_key(layout: Layout) -> NDArray[np.int8]:
    """Returns the levels of one codebook vector, or of one input, for each value of `Layout.key_bits`."""
    if layout.is_trellis:
        return _trellis_levels(layout)
    if layout.codebook == "pairs":
        return np.array(layout.levels, np.int8).reshape(-1, 2)
    if layout.level_shift:
        return np.add.outer([0, layout.level_shift], layout.levels).astype(np.int8).reshape(-1, 1)
    codes: NDArray[Any] = np.arange(2**layout.bits)[:, None]
    if layout.codebook:
        codes = np.concatenate([codebook(layout.codebook), codebook(layout.codebook) + _NEGATIVE])
    return np.asarray(np.array(layout.levels)[codes] if layout.levels else codes - layout.offset, np.int8)


def trellis_factors() -> list[int]:
    """Returns what a trellis multiplies its seed by, for each input of an entry."""
    return [pow(TRELLIS_FACTOR, power, 2**32) for power in range(1, 9)]


def _trellis_levels(layout: Layout) -> NDArray[np.int8]:
    seeds = np.arange(2**layout.index_bits, dtype=np.uint32)[:, None] + TRELLIS_OFFSET
    products = seeds * np.array(trellis_factors()[: layout.entry], np.uint32) & 0x3F3F3F3F
    levels = products[..., None].view(np.uint8).sum(axis=-1, dtype=np.int16) - TRELLIS_MIDDLE
    return np.asarray(np.concatenate([abs(levels), -abs(levels)]) if layout.signs else levels, np.int8)


@functools.cache
def multipliers_by_bits(layout: Layout) -> NDArray[np.float32]:
    """Returns the multiplier that each byte value stands for, divided by the layout's divisor."""
    stored = np.arange(256)
    exponents, fractions = np.divmod(stored % 128, 8)
    half = 2 ** (layout.multiplier_bits - 1)
    signed = (stored + half) % (2 * half) - half
    values = {
        "signed": signed,
        "signed_odd": 2 * signed + 1,
        "level": np.resize(layout.levels, 256),
        "unsigned": stored,
        "odd": 2 * stored + 1,
        "e4m3": np.ldexp(fractions + 8 * (exponents > 0), np.maximum(exponents, 1) - 10),
    }
    return np.asarray((values[layout.multiplier] if layout.multipliers else np.ones(256)) / layout.divisor, np.float32)
