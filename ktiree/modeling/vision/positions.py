"""Learned position embeddings. Each patch adds a weighted sum of a few rows of a table."""

import abc
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.loader import WeightLoader
from ktiree.runtime.buffers import Array
from ktiree.utils.arguments import require

_CUBIC = -0.75  # torch's constant for bicubic interpolation.


class PositionTable(abc.ABC):
    """Subclasses are frozen dataclasses."""

    @abc.abstractmethod
    def read(self, w: WeightLoader) -> Array:
        """Returns the table's rows."""

    @abc.abstractmethod
    def look_up(self, places: Array, grid: tuple[int, int]) -> tuple[Array, Array]:
        """Returns the table's rows and their weights for each patch, given its row and column in the `grid`."""


@dataclass(frozen=True, kw_only=True)
class InterpolatedTable(PositionTable):
    """A square table that is stretched over the image, bilinearly or bicubically."""

    side: int
    is_bicubic: bool = False
    align_corners: bool = True  # As in torch's `interpolate`.

    def read(self, w: WeightLoader) -> Array:
        return w.reshaped("position_table", self.side**2, w.hidden_size)

    def look_up(self, places: Array, grid: tuple[int, int]) -> tuple[Array, Array]:
        (rows, row_weights), (columns, column_weights) = map(self._taps, places.T, grid)
        indices = rows[:, :, None] * self.side + columns[:, None]
        weights = row_weights[:, :, None] * column_weights[:, None]
        return indices.reshape(len(places), -1), weights.reshape(len(places), -1)

    def _taps(self, places: Array, count: int) -> tuple[Array, Array]:
        if self.align_corners:
            centres = places * (self.side - 1) / max(count - 1, 1)
        else:
            centres = (places + 0.5) * self.side / count - 0.5
        taps = np.floor(centres)[:, None] + (np.arange(-1, 3) if self.is_bicubic else np.arange(2))
        distance = np.abs(centres[:, None] - taps)
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.where(distance <= 1, near, far) if self.is_bicubic else 1 - distance
        return taps.clip(0, self.side - 1).astype(np.int64), weights


@dataclass(frozen=True, kw_only=True)
class TableForEachAxis(PositionTable):
    """Gemma's: one table for the column, and then one for the row."""

    stored: int  # The rows of each in the file.
    used: int  # No image has more patches on a side.

    def read(self, w: WeightLoader) -> Array:
        return w.reshaped("position_table", 2, self.stored, w.hidden_size)[:, : self.used]

    def look_up(self, places: Array, grid: tuple[int, int]) -> tuple[Array, Array]:
        require(
            max(grid) <= self.used, f"the image has over {self.used} patches on a side, and the tower no more positions"
        )
        return places[:, ::-1] + [0, self.used], np.ones(places.shape)
