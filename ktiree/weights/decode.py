"""Dequantizes packed weights in NumPy."""

import ml_dtypes
import numpy as np

from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import ROTATION_SIGNS, Bits, Layout
from ktiree.tables.lookup_tables import levels_by_key, multipliers_by_bits
from ktiree.weights.packing import Packing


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
    words = by_output(codes)
    if scales is None or group_size is None:
        return words.view(FLOAT_TYPES[layout.element]).astype(np.float32)
    fields = by_output(scales).reshape(len(words), -1, layout.fields(group_size))
    floats = leading_floats(layout, fields).astype(np.float32)
    scale, minimum = floats[..., :1], floats[..., -1:]
    if layout.shares_loops:
        return _dequantize_by_tables(layout, words, fields, scale, minimum)
    if layout.minimum == "zero":
        minimum = -minimum * scale
    if layout.multipliers:
        multipliers = fields[..., layout.leading_fields :].view(np.int8)
        scale = scale * (multipliers if layout.multipliers == 16 else multipliers[..., ::2])
        minimum = minimum * multipliers[..., 1::2]
    values = _levels(layout, words).reshape(*scale.shape, -1) * scale[..., None]
    if layout.minimum:
        values = values + minimum[..., None]
    if layout.is_rotated:
        values = values.reshape(-1, len(ROTATION_SIGNS)) @ _inverse_rotation()
    return np.asarray(values).reshape(len(words), -1)


def leading_floats(layout: Layout, fields: Array) -> Array:
    """Returns each group's scale and any minimum. The group's fields are along the last axis."""
    return fields[..., : layout.leading_fields].view(FLOAT_TYPES[str(layout.scale)])


def _dequantize_by_tables(layout: Layout, words: Array, fields: Array, scale: Array, minimum: Array) -> Array:
    """Dequantizes a layout with `shares_loops`. `fields`, `scale` and `minimum` are [outputs, groups, ...]."""
    shape = *fields.shape[:2], words.shape[1] // layout.bits // fields.shape[1]
    extra = np.zeros((*shape, 4), np.uint8)
    stored = fields[..., layout.leading_fields :].view(np.uint8)
    extra[..., : layout.extra_bytes] = stored.reshape(*shape, layout.extra_bytes)
    planes = np.moveaxis(np.concatenate([words.reshape(*shape, -1), extra.view(np.uint32)], axis=-1), -1, 0).copy()

    def bit_field(bits: Bits) -> Array:
        return np.asarray(planes[bits.start // 32] >> bits.start % 32 & 2**bits.width - 1)

    values, levels, factors = np.empty((32, *shape), np.float32), levels_by_key(layout), multipliers_by_bits(layout)
    for column in range(32):
        (low, high, sign), places = layout.key_bits(column), layout.multiplier_places(column)
        key = bit_field(low) | (bit_field(high) | bit_field(sign) << high.width) << low.width
        values[column] = levels[:, column % layout.entry].take(key) * (scale * factors.take(bit_field(places[0])))
        if layout.minimum:
            values[column] += minimum * factors.take(bit_field(places[1]))
    return np.moveaxis(values, 0, -1).reshape(len(words), -1)


def _inverse_rotation() -> Array:
    size = len(ROTATION_SIGNS)
    hadamard = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return np.asarray(np.array(hadamard) * ROTATION_SIGNS / size**0.5, np.float32)


def _levels(layout: Layout, words: Array) -> Array:
    if layout.bits == 8:
        return words.view(np.int8) if layout.is_integer else words.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    quads = words.view(np.uint8).reshape(-1, layout.bits, 1, 4)
    codes = (quads[:, :4] >> np.array([[0], [4]], np.uint8) & 15).reshape(-1, 32)
    if high_bits := layout.bits - 4:
        shifts = np.arange(0, 8, high_bits, dtype=np.uint8)[:, None]
        codes |= (quads[:, 4:] >> shifts & (2**high_bits - 1)).reshape(-1, 32) << 4
    return np.asarray(np.array(layout.levels, np.int8)[codes] if layout.levels else codes.view(np.int8) - layout.offset)


def by_output(panels: Array) -> Array:
    return np.ascontiguousarray(panels.transpose(0, 2, 1)).reshape(-1, panels.shape[1])
