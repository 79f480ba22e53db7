"""Dequantizes packed weights in NumPy."""

import ml_dtypes
import numpy as np

from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import PANEL, ROTATION_SIGNS, Bits, Layout
from ktiree.tables.lookup_tables import levels_by_key, multipliers_by_bits
from ktiree.weights.packing import Packing

_CACHED_VALUES = 2**19  # So many are decoded at a time, which keeps the temporaries in the CPU's cache.
_FP8_LEVELS = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[:, None]


def dequantized(packing: Packing, codes: Array, scales: Array, columns: Array | None = None) -> Array:
    *_, outputs, inputs = packing.shape
    result = np.empty((len(codes), outputs, inputs), np.float32)
    for index, matrix in enumerate(result):
        own_scales = scales[index] if packing.group_size else None
        values = dequantize_panels(packing.layout, packing.group_size, codes[index], own_scales)
        matrix[:, slice(None) if columns is None else columns[index]] = values[:outputs, :inputs]
    return result.reshape(packing.shape)


def dequantize_panels(layout: Layout, group_size: int | None, codes: Array, scales: Array | None) -> Array:
    """Returns the f32 rows of `codes` [panels, steps, 16] and `scales` [panels, fields, 16]."""
    inputs = codes.shape[1] * 32 // layout.bits
    rows, each = np.empty((len(codes) * PANEL, inputs), np.float32), max(1, _CACHED_VALUES // (PANEL * inputs))
    for first in range(0, len(codes), each):
        own = slice(first, first + each)
        rows[first * PANEL :][: each * PANEL] = _decode_panels(
            layout, group_size, codes[own], None if scales is None else scales[own]
        )
    return rows


def _decode_panels(layout: Layout, group_size: int | None, codes: Array, scales: Array | None) -> Array:
    words = by_output(codes)
    if scales is None or group_size is None:
        return words.view(FLOAT_TYPES[layout.element]).astype(np.float32)
    fields = by_output(scales).reshape(len(words), -1, layout.fields(group_size))
    floats = leading_floats(layout, fields).astype(np.float32)
    scale, minimum = floats[..., :1], floats[..., -1:]
    if layout.minimum == "zero":
        minimum = -minimum * scale
    values = _decode_groups(layout, words, fields, scale, minimum)
    if layout.is_rotated:
        values = values.reshape(-1, len(ROTATION_SIGNS)) @ _inverse_rotation()
    return values.reshape(len(words), -1)


def leading_floats(layout: Layout, fields: Array) -> Array:
    """Returns each group's scale and any minimum. The group's fields are along the last axis."""
    return fields[..., : layout.leading_fields].view(FLOAT_TYPES[str(layout.scale)])


def _decode_groups(layout: Layout, words: Array, fields: Array, scale: Array, minimum: Array) -> Array:
    """Decodes as `ukernels/shared/decode.h` does. `fields`, `scale` and `minimum` are [outputs, scales, ...]."""
    shape = *fields.shape[:2], words.shape[1] // layout.bits // fields.shape[1]
    extra = np.zeros((*shape, 4), np.uint8)
    stored = fields[..., layout.leading_fields :].view(np.uint8)
    extra[..., : layout.extra_bytes] = stored.reshape(*shape, layout.extra_bytes)
    planes = np.moveaxis(np.concatenate([words.reshape(*shape, -1), extra.view(np.uint32)], axis=-1), -1, 0).copy()

    def bit_field(bits: Bits) -> Array | int:
        return np.asarray(planes[bits.start // 32] >> bits.start % 32 & 2**bits.width - 1) if bits.width else 0

    values, factors = np.empty((32, *shape), np.float32), multipliers_by_bits(layout)
    levels = (levels_by_key(layout) if layout.is_integer else _FP8_LEVELS).astype(np.float32)
    for column in range(32):
        (low, high, sign), places = layout.key_bits(column), layout.multiplier_places(column)
        if column % 16 == 0:
            own_scale = scale * factors.take(bit_field(places[0]))
            own_minimum = minimum * factors.take(bit_field(places[1]))
        key = bit_field(low) | (bit_field(high) | bit_field(sign) << high.width) << low.width
        np.multiply(levels[:, column % layout.entry].take(key), own_scale, out=values[column])
        if layout.minimum:
            values[column] += own_minimum
    return np.ascontiguousarray(np.moveaxis(values, 0, -1))


def _inverse_rotation() -> Array:
    size = len(ROTATION_SIGNS)
    hadamard = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return np.asarray(np.array(hadamard) * ROTATION_SIGNS / size**0.5, np.float32)


def by_output(panels: Array) -> Array:
    return np.ascontiguousarray(panels.transpose(0, 2, 1)).reshape(-1, panels.shape[1])
