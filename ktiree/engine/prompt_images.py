"""The images in a request's prompt: where their tokens are, and the ids and positions that those have."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ktiree.images.resizing import Tiles
from ktiree.modeling.vision import VisionTower
from ktiree.runtime.buffers import Array

# Images are encoded before a step once they are this near, so that no step is cut short for them.
_LOOKAHEAD_TOKENS = 16384


@dataclass(frozen=True, eq=False)
class Image:
    """An image as the tower takes it."""

    key: str  # Hashes its pixels and the tower.
    tiles: Tiles
    tokens: list[int]  # Its placeholders, with the markers around and between them.


@dataclass(frozen=True, eq=False)
class PlacedImage:
    image: Image
    places: Array  # The position in the prompt of each of its rows, in ascending order.

    @property
    def start(self) -> int:
        return int(self.places[0])

    @property
    def end(self) -> int:
        return int(self.places[-1]) + 1


class PromptImages:
    """Belongs to one request.

    Attributes:
        rows: The tower's results, for the images that the request is about to read. The engine's thread fills it.
    """

    def __init__(self, placed: Sequence[PlacedImage], tower: VisionTower) -> None:
        self.placed, self._tower = placed, tower
        self.rows: dict[PlacedImage, Array] = {}

    def cache_ids(self, tokens: list[int]) -> list[int]:
        """Returns the tokens with negative ids in place of the placeholders, which only the same image has."""
        ids = np.array(tokens)
        for each in self.placed:
            hashed = np.frombuffer(hashlib.shake_256(each.image.key.encode()).digest(4 * len(each.places)), "<u4")
            ids[each.places] = -1 - (hashed >> 1).astype(np.int64)
        return list(ids.tolist())

    def within(self, start: int, end: int) -> Iterator[PlacedImage]:
        return (each for each in self.placed if each.start < end and start < each.end)

    def next_to_encode(self, cached: int) -> PlacedImage | None:
        """Returns the first image that the request needs soon, and that has no rows yet."""
        return next((each for each in self.within(cached, cached + _LOOKAHEAD_TOKENS) if each not in self.rows), None)

    def computable_until(self, cached: int, length: int) -> int:
        """Returns up to where a step can compute, with the images that have been encoded."""
        if self.next_to_encode(cached):
            return cached
        return next((each.start for each in self.within(cached, length) if each not in self.rows), length)

    def forget_before(self, cached: int) -> None:
        self.rows = {each: rows for each, rows in self.rows.items() if each.end > cached}

    def step_end(self, start: int, end: int) -> int:
        """Moves a step's end out of an image whose tokens see each other: before it if possible, and else after it."""
        for each in self.within(end - 1, end) if self._tower.is_bidirectional else ():
            if end < each.end:
                return each.start if each.start > start else each.end
        return end

    def rope_positions(self, positions: Array) -> Array:
        """Returns M-RoPE's time, row and column for each position. The text after an image follows its longer side."""
        result, skipped = np.repeat(positions[:, None], 3, axis=1), 0
        for each in self.placed:
            rows, columns = (side // self._tower.unit for side in each.image.tiles.pixels[0].shape[:2])
            inside = (each.start <= positions) & (positions < each.end)
            row, column = np.divmod(positions[inside] - each.start, columns)
            result[inside] = each.start - skipped + np.stack([np.zeros_like(row), row, column], axis=1)
            result[positions >= each.end] -= (own := rows * columns - max(rows, columns))
            skipped += own
        return result
