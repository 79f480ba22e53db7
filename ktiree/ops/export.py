"""Unpacks experts to their checkpoint's format, split for tensor-parallel GPUs."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.gated import GatedMLP
from ktiree.runtime.buffers import FLOAT_TYPES, Array, Buffer, empty
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import PANEL
from ktiree.weights.decode import by_output
from ktiree.weights.packing import Packing
from ktiree.weights.slicing import has_row_scales
from ktiree.weights.weight import Weight, arrays_of, packing_of

_CODE_TYPES = {
    **dict.fromkeys(["int4", "mxfp4"], np.dtype(np.uint8)),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    **FLOAT_TYPES,
}
_MX_GROUP = 32


class _NotSquareError(Exception):
    """The FP8 scales differ between the rows of a block, so they are not square-block scales."""


def export_experts(
    gated: GatedMLP, experts: Sequence[int], ranks: int, *, as_mx: bool = False
) -> list[dict[str, Array]]:
    """Returns each rank's arrays. Block FP8 and MXFP8 pack alike, so it tries square blocks first, unless `as_mx`."""
    gate, _, down = gated.packings
    intermediate = gate.shape[1]
    if gated.expert.biases or not gated.expert.activation.gated:
        raise ArgumentError("only experts with a gate and without biases can be exported")
    if len({packing.layout for packing in gated.packings}) > 1 or gate.layout.name not in _CODE_TYPES or gate.reordered:
        formats = ", ".join(packing.layout.name for packing in gated.packings)
        if gate.reordered:
            formats += " in act-order"
        raise ArgumentError(f"only experts all in one of {', '.join(_CODE_TYPES)} can be exported, not {formats}")
    unit = 2 if has_row_scales(down) or not down.group_size else down.group_size
    if intermediate % (ranks * unit):
        raise ArgumentError(
            f"{ranks} ranks cannot each take a multiple of {unit} of the {intermediate} intermediate rows"
        )

    pieces: list[dict[str, list[Array]]] = [{} for _ in range(ranks)]
    for expert in experts:
        try:
            gates, ups, downs = (_source_arrays(gated, projection, expert, as_mx) for projection in range(3))
        except _NotSquareError:
            return export_experts(gated, experts, ranks, as_mx=True)
        for suffix, whole in downs.items():
            columns = [whole] * ranks if suffix and has_row_scales(down) else np.split(whole, ranks, axis=1)
            for own, *rows, part in zip(
                pieces, np.split(gates[suffix], ranks), np.split(ups[suffix], ranks), columns, strict=True
            ):
                own.setdefault(f"w13{suffix}", []).append(np.concatenate(rows))
                own.setdefault(f"w2{suffix}", []).append(np.ascontiguousarray(part))
    return [{name: each[0][None] if len(each) == 1 else np.stack(each) for name, each in own.items()} for own in pieces]


def _source_arrays(gated: GatedMLP, projection: int, expert: int, as_mx: bool) -> dict[str, Array]:
    """Returns the codes and any scales of one projection, joined from all its slices."""
    packing, axis = gated.packings[projection], int(projection == 2)
    weights = [each.weights[projection] for each in gated.slices]
    arrays = {"": _joined([_codes(weight, expert, gated.execution) for weight in weights], axis)}
    if packing.group_size:
        scales = [_scales(weight, expert) for weight in weights]
        arrays["_scale"] = whole = scales[0] if axis and has_row_scales(packing) else _joined(scales, axis)
        if packing.layout.name == "mxfp4":
            arrays["_scale"] = _exponents(2 * whole.astype(np.float64), packing)  # The layout's levels are doubled.
        elif packing.layout.name == "fp8" and as_mx:
            arrays["_scale"] = _exponents(whole, packing)
        elif packing.layout.name == "fp8" and not all(map(has_row_scales, gated.packings)):
            side = min(each.group_size or 0 for each in gated.packings)
            arrays["_scale"] = whole[::side]
            if packing.group_size != side or len(whole) % side or (whole != whole[::side].repeat(side, 0)).any():
                raise _NotSquareError
    return arrays


def _exponents(scales: Array, packing: Packing) -> Array:
    """Returns the scales as E8M0 bytes."""
    exponents = scales.astype(ml_dtypes.float8_e8m0fnu)
    if packing.group_size != _MX_GROUP or not np.array_equal(exponents.astype(scales.dtype), scales, equal_nan=True):
        raise ArgumentError(
            "FP8 can only be exported with a scale for each row, for each whole square block, or as MXFP8"
        )
    return exponents.view(np.uint8)


def _codes(weight: Weight, expert: int, execution: ExecutionContext) -> Array:
    panels, layout = arrays_of(weight)["codes"][expert], packing_of(weight).layout
    rows = Buffer(empty((len(panels), PANEL, panels.shape[1]), np.uint32))
    execution.call("packing", "unpack", Buffer(panels), int(layout.bits == 4), rows)
    values: Array = rows.array.reshape(len(panels) * PANEL, -1).view(_CODE_TYPES[layout.name])
    return values[: weight.shape[1], : weight.shape[2] * layout.bits // (8 * values.itemsize)]


def _scales(weight: Weight, expert: int) -> Array:
    scale_type = FLOAT_TYPES[str(packing_of(weight).layout.scale)]
    return by_output(arrays_of(weight)["scales"][expert]).view(scale_type)[: weight.shape[1]]


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
