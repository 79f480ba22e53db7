"""Selects and stacks packed matrices without changing any value."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import reserve
from ktiree.weights.packing import Packing, padded
from ktiree.weights.weight import Weight, arrays_of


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
