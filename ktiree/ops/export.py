"""Unpacks experts to their checkpoint's format, split for tensor-parallel GPUs."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.gated import GatedMLP
from ktiree.runtime.buffers import FLOAT_TYPES, Array, Buffer, aligned, empty
from ktiree.weights.packing import Packing
from ktiree.weights.slicing import has_row_scales
from ktiree.weights.weight import arrays_of

# Returns each rank's contiguous memory for the array of this name, shape and type.
Destinations = Callable[[str, tuple[int, int], np.dtype[Any]], Sequence[Array]]

_CODE_TYPES = {
    **dict.fromkeys(["int4", "mxfp4"], np.dtype(np.uint8)),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    **FLOAT_TYPES,
}
_MX_GROUP = 32
_DOWN = 2  # The projections are gate, up and down.


class ExpertExport:
    """One expert's export. The workers write its codes, and any scales that need no conversion, where they belong.

    Attributes:
        is_mx: Whether FP8 is exported as MXFP8. Block FP8 packs alike, and is tried first unless `as_mx` is given.
    """

    def __init__(self, gated: GatedMLP, expert: int, ranks: int, *, as_mx: bool = False) -> None:
        _require_exportable(gated, ranks)
        self._gated, self._expert, self._ranks, self.is_mx = gated, expert, ranks, as_mx
        self._layout = gated.packings[0].layout
        self.converted_scales = self._convert_scales()  # For each projection, or none.

    def write(self, destinations: Destinations) -> None:
        """Asks for all the memory first, so that a refusal leaves everything as it was."""
        arrays = {"": "codes"} | ({"_scale": "scales"} if self._gated.packings[0].group_size else {})
        targets: dict[tuple[int, str], Sequence[Array]] = {}
        for suffix, array in arrays.items():
            (rows, columns), dtype = self._rank_shape(0, array)
            both = destinations(f"w13{suffix}", (2 * rows, columns), dtype)
            targets[0, array], targets[1, array] = [each[:rows] for each in both], [each[rows:] for each in both]
            targets[_DOWN, array] = destinations(f"w2{suffix}", *self._rank_shape(_DOWN, array))
        for (projection, array), own in targets.items():
            if array == "codes" or not self.converted_scales:
                self._unpack(projection, array, own)
                continue
            parts = np.split(self.converted_scales[projection], self._ranks, axis=int(projection == _DOWN))
            for target, part in zip(own, parts, strict=True):
                target[...] = part

    def _whole_shape(self, projection: int, array: str) -> tuple[tuple[int, int], np.dtype[Any]]:
        packing = self._gated.packings[projection]
        _, outputs, inputs = packing.shape
        if array == "codes":
            dtype = _CODE_TYPES[self._layout.name]
            return (outputs, inputs * self._layout.bits // (8 * dtype.itemsize)), dtype
        dtype = FLOAT_TYPES[str(self._layout.scale)]
        return (outputs, 2 * packing.scales_shape[2] // dtype.itemsize), dtype

    def _rank_shape(self, projection: int, array: str) -> tuple[tuple[int, int], np.dtype[Any]]:
        (rows, columns), dtype = self._whole_shape(projection, array)
        if array == "scales" and self.converted_scales:
            (rows, columns), dtype = self.converted_scales[projection].shape, self.converted_scales[projection].dtype
        if projection != _DOWN:
            return (rows // self._ranks, columns), dtype
        return (rows, columns if self._is_repeated(projection, array) else columns // self._ranks), dtype

    def _is_repeated(self, projection: int, array: str) -> bool:
        """Tells whether all ranks get the whole array, as they do down's scales if there is one for each row."""
        return array == "scales" and projection == _DOWN and has_row_scales(self._gated.packings[_DOWN])

    def _unpack(self, projection: int, array: str, targets: Sequence[Array]) -> None:
        gated, rank_rows, rank_bytes = self._gated, len(targets[0]), targets[0].nbytes // len(targets[0])
        stack = arrays_of(gated.weights[projection])[array]
        source = Buffer(stack.reshape(*stack.shape[:2], -1).view(np.uint8)), gated.weight_shards, self._expert
        items = stack.itemsize, int(array == "codes" and self._layout.bits == 4)
        step = 0 if self._is_repeated(projection, array) else rank_bytes
        sizes = gated.packings[projection].shape[1], rank_rows, rank_bytes, step
        addresses = Buffer(aligned(np.array([each.ctypes.data for each in targets], np.int64)))
        gated.execution.call("packing", "export", *source, *items, *sizes, addresses)

    def _convert_scales(self) -> list[Array]:
        packings, name = self._gated.packings, self._layout.name
        if name not in ("mxfp4", "fp8") or (name == "fp8" and not self.is_mx and all(map(has_row_scales, packings))):
            return []
        scales = [empty(*self._whole_shape(projection, "scales")) for projection in range(3)]
        for projection, whole in enumerate(scales):
            self._unpack(projection, "scales", [whole])
        if name == "mxfp4":  # The layout's levels are doubled.
            scales = [2 * whole.astype(np.float64) for whole in scales]
        elif not self.is_mx:
            side = min(each.group_size or 0 for each in packings)
            if all(each.group_size == side for each in packings) and all(_is_square(each, side) for each in scales):
                return [whole[::side] for whole in scales]
            self.is_mx = True
        return [_exponents(whole, packing) for whole, packing in zip(scales, packings, strict=True)]


def export_experts(gated: GatedMLP, experts: Sequence[int], ranks: int) -> list[dict[str, Array]]:
    """Returns each rank's arrays, with a leading axis for the experts."""
    exports = [ExpertExport(gated, expert, ranks) for expert in experts]
    if len({each.is_mx for each in exports}) > 1:
        exports = [ExpertExport(gated, expert, ranks, as_mx=True) for expert in experts]
    stacks: dict[str, list[Array]] = {}
    for index, export in enumerate(exports):

        def destinations(name: str, shape: tuple[int, int], dtype: np.dtype[Any], index: int = index) -> list[Array]:
            stacks[name] = stacks.get(name) or [empty((len(experts), *shape), dtype) for _ in range(ranks)]
            return [stack[index] for stack in stacks[name]]

        export.write(destinations)
    return [{name: own[rank] for name, own in stacks.items()} for rank in range(ranks)]


def _require_exportable(gated: GatedMLP, ranks: int) -> None:
    gate, _, down = gated.packings
    intermediate = gate.shape[1]
    if gated.expert.biases or not gated.expert.activation.gated:
        raise ArgumentError("only experts with a gate and without biases can be exported")
    if len({packing.layout for packing in gated.packings}) > 1 or gate.layout.name not in _CODE_TYPES or gate.reordered:
        formats = ", ".join(packing.layout.name for packing in gated.packings)
        if gate.reordered:
            formats += " in act-order"
        raise ArgumentError(f"only experts all in one of {', '.join(_CODE_TYPES)} can be exported, not {formats}")
    if gate.group_size != gated.packings[1].group_size:
        raise ArgumentError("only experts whose gate and up have the same group size can be exported")
    unit = 2 if has_row_scales(down) or not down.group_size else down.group_size
    if intermediate % (ranks * unit):
        raise ArgumentError(
            f"{ranks} ranks cannot each take a multiple of {unit} of the {intermediate} intermediate rows"
        )


def _is_square(scales: Array, side: int) -> bool:
    return len(scales) % side == 0 and bool((scales == scales[::side].repeat(side, 0)).all())


def _exponents(scales: Array, packing: Packing) -> Array:
    """Returns the scales as E8M0 bytes."""
    exponents = scales.astype(ml_dtypes.float8_e8m0fnu)
    if packing.group_size != _MX_GROUP or not np.array_equal(exponents.astype(scales.dtype), scales, equal_nan=True):
        raise ArgumentError(
            "FP8 can only be exported with a scale for each row, for each whole square block, or as MXFP8"
        )
    return exponents.view(np.uint8)
