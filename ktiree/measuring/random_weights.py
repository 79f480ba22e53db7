"""Creates random weights in any packed layout, without a checkpoint."""

import dataclasses

import numpy as np

import ktiree
from ktiree.runtime.buffers import FLOAT_TYPES, Array, reserve
from ktiree.tables.layouts import FORMATS, LAYOUTS, SUPERBLOCK
from ktiree.tables.lookup_tables import TRELLIS_MIDDLE, multipliers_by_bits
from ktiree.weights.packing import Packing
from ktiree.weights.weight import arrays_of, packing_of

_random = np.random.default_rng(0)


def normal(*shape: int) -> Array:
    return _random.standard_normal(shape, np.float32)


def random_stack(format: str, runtime: "ktiree.Runtime", count: int, outputs: int, inputs: int) -> "ktiree.Weight":
    """Returns `count` copies of one random matrix, scaled to keep activations near 1."""
    if format in FORMATS:
        values = normal(outputs, inputs) * inputs**-0.5
        matrix = ktiree.quantize(values, format, runtime=runtime)
    else:
        matrix = _random_codes(format, outputs, inputs)
    packing = dataclasses.replace(packing_of(matrix), shape=(count, outputs, inputs))
    arrays = {name: reserve(shape, dtype, huge_pages=True) for name, (shape, dtype) in packing.arrays.items()}
    for name, array in arrays_of(matrix).items():
        arrays[name][...] = array
    return ktiree.Weight(packing, **arrays)


def _random_codes(format: str, outputs: int, inputs: int) -> "ktiree.Weight":
    layout = LAYOUTS[format]
    group_size = SUPERBLOCK if layout.multipliers else 32 if layout.is_integer else 128
    packing = Packing(layout, (outputs, inputs), group_size)
    codes = _random.integers(0, 2**32, packing.codes_shape, np.uint32)
    if not layout.is_integer:
        codes &= 0xBFBFBFBF  # No FP8 value is then NaN, or above 2.
    largest_level = (max(layout.levels) if layout.levels else 2 ** (layout.bits - 1)) if layout.is_integer else 1
    if layout.is_trellis:
        largest_level = TRELLIS_MIDDLE
    groups = outputs * inputs // group_size
    multiplier = multipliers_by_bits(layout)[2 ** (layout.multiplier_bits - 1) // 2]
    scales = _random.uniform(1, 2, (groups, 1)) * inputs**-0.5 / largest_level / multiplier
    # The minima centre the quantization levels on zero.
    minima = {"value": [-largest_level * scales], "zero": [np.full_like(scales, largest_level)]}
    fields = np.hstack([scales, *minima.get(layout.minimum or "", [])])
    fields = fields.astype(FLOAT_TYPES[str(layout.scale)]).view(np.uint16)
    extra = _random.integers(0, 2**16, (groups, layout.fields(group_size) - layout.leading_fields), np.uint16)
    # 8-bit multipliers are kept positive and near the middle of their range.
    fields = np.hstack([fields, extra & 0x0F0F | 0x4040 if layout.multiplier_bits == 8 else extra])
    _, panels, count, lanes = packing.scales_shape
    return ktiree.Weight(packing, codes, fields.reshape(1, panels, lanes, count).swapaxes(2, 3).copy())
