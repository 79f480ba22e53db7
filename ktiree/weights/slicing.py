"""Slices and stacks packed weights without changing any value."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import reserve
from ktiree.runtime.topology import shares
from ktiree.tables.layouts import PADDING, PANEL
from ktiree.weights.packing import Packing, padded
from ktiree.weights.weight import Weight, arrays_of


def intermediate_ranges(down: Packing, proportions: Sequence[int]) -> list[range]:
    """Splits an MLP's intermediate dimension in `proportions`, at group boundaries of `down`. A range may be empty."""
    size = down.shape[-1]
    unit = PADDING if down.group_size is None or has_row_scales(down) else down.group_size
    ends = list(itertools.accumulate(unit * count for count in shares(-(-size // unit), proportions)))
    return [range(min(start, size), min(end, size)) for start, end in zip([0, *ends], ends, strict=False)]


def slice_outputs(weight: Weight, outputs: range) -> Weight:
    packing, arrays = weight._packing, arrays_of(weight)
    for name in ("codes", "scales") if packing.group_size else ("codes",):
        arrays[name] = arrays[name][:, outputs.start // PANEL : padded(outputs.stop) // PANEL]
    return Weight(dataclasses.replace(packing, shape=(*packing.shape[:-2], len(outputs), packing.shape[-1])), **arrays)


def slice_inputs(weight: Weight, inputs: range) -> Weight:
    packing, arrays, size = weight._packing, arrays_of(weight), weight.group_size
    start, end, layout = inputs.start, padded(inputs.stop), packing.layout
    arrays["codes"] = arrays["codes"][:, :, start * layout.bits // 32 : end * layout.bits // 32]
    if has_row_scales(packing):
        size = end - start
    elif size:
        fields = layout.fields(size)
        arrays["scales"] = arrays["scales"][:, :, start // size * fields : end // size * fields]
    return Weight(dataclasses.replace(packing, shape=(*packing.shape[:-1], len(inputs)), group_size=size), **arrays)


def select_matrices(weight: Weight, indices: Sequence[int]) -> Weight:
    """Returns a stack of the matrices at `indices`, without reading the others."""
    packing, arrays = dataclasses.replace(weight._packing, shape=weight.shape[1:]), arrays_of(weight)
    per_matrix = [name for name in arrays if name != "scales" or weight.group_size]
    if list(indices) == list(range(weight.shape[0])):
        return weight
    return stacked(
        "", [Weight(packing, **arrays | {name: arrays[name][i : i + 1] for name in per_matrix}) for i in indices]
    )


def stacked(name: str, matrices: Sequence[Weight]) -> Weight:
    first = matrices[0]
    if other := next((each for each in matrices if each._packing != first._packing or len(each.shape) != 2), None):
        raise ArgumentError(f"{name} must list matrices of one shape and format, but has {first} and {other}")
    packing = dataclasses.replace(first._packing, shape=(len(matrices), *first.shape))
    arrays = {array: reserve(shape, dtype, huge_pages=True) for array, (shape, dtype) in packing.arrays.items()}
    for array, stack in arrays.items():
        if array != "scales" or packing.group_size:
            np.concatenate([arrays_of(matrix)[array] for matrix in matrices], out=stack)
    return Weight(packing, **arrays)


def has_row_scales(packing: Packing) -> bool:
    layout = packing.layout
    return packing.group_size == padded(packing.shape[-1]) and not (layout.multipliers or layout.is_rotated)
