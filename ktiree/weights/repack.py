"""Moves the bits of rows into panels, with one compiled function for every source format."""

import functools

import numpy as np

from ktiree.runtime.buffers import Array, Buffer, empty
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import PANEL, Layout
from ktiree.weights.matrix import Position
from ktiree.weights.packing import padded


class Repacker:
    """Repacks rows whose bits are where `position` says. Packed column j is source column `columns[j]`."""

    def __init__(self, layout: Layout, position: Position, columns: Array) -> None:
        packed_columns = np.arange(len(columns))
        pairs = [
            np.broadcast_arrays(position(columns, bit), layout.position(packed_columns, bit))
            for bit in range(layout.bits)
        ]
        source, target = (np.concatenate([pair[side][pair[0] >= 0] for pair in pairs]) for side in (0, 1))
        self._source_words, self._steps = int(source.max()) // 32 + 1, padded(len(columns)) * layout.bits // 32

        # Bits that move between the same two words by the same distance need only one rotate and mask.
        space = self._steps, self._source_words, 32
        keys = np.ravel_multi_index((target // 32, source // 32, (target - source) % 32), space)
        moves, move_of_bit = np.unique(keys, return_inverse=True)
        steps, source_words, rotations = np.unravel_index(moves, space)
        masks = np.bincount(move_of_bit, 2.0 ** (target % 32))
        turns = np.arange(len(moves)) - np.searchsorted(steps, steps)
        tables = np.zeros((3, self._steps, turns.max() + 1), np.uint32)
        tables[:, steps, turns] = source_words, rotations, masks
        self._tables = [Buffer(table) for table in tables]

    def __call__(self, rows: Array, execution: ExecutionContext) -> Array:
        """Returns the codes [panels, steps, 16] of `rows`, padded with zeros."""
        data = np.ascontiguousarray(rows).view(np.uint8)
        missing_rows, missing_bytes = padded(len(data)) - len(data), -data.shape[1] % 4
        if missing_rows or missing_bytes:
            data = np.pad(data, [(0, missing_rows), (0, missing_bytes)])
        codes = Buffer(empty((len(data) // PANEL, self._steps, PANEL), np.uint32))
        words = Buffer(data.view(np.uint32).reshape(len(codes.array), PANEL, -1))
        execution.call("packing", "repack", words, *self._tables, codes)
        return codes.array


@functools.lru_cache(16)
def repacker_in_order(layout: Layout, position: Position, inputs: int) -> Repacker:
    return Repacker(layout, position, np.arange(inputs))


def field_panels(fields: Array) -> Array:
    """Returns the scales [panels, fields, 16] for rows of fields, padded with zeros."""
    if missing := padded(len(fields)) - len(fields):
        fields = np.pad(fields, [(0, missing), (0, 0)])
    return np.ascontiguousarray(fields.reshape(-1, PANEL, fields.shape[1]).transpose(0, 2, 1))
