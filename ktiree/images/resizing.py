"""The ways in which families fit an image to their tower. Each gives the pixels that its makers' processor does.

A `unit` is the side of the square of pixels that becomes one token. Bundles store these classes by name and field.
"""

import abc
import bisect
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ktiree.runtime.buffers import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_TOKENS = 4096  # The tower's time grows with their square, so a larger image is scaled down.
Resample = Literal[0, 1, 2, 3, 4, 5]  # Pillow's filters, by number.
LANCZOS: Resample = 1
BILINEAR: Resample = 2
BICUBIC: Resample = 3


class Tiles(NamedTuple):
    """The parts of an image that the tower encodes one by one, each uint8 [height, width, 3]."""

    pixels: list[Array]
    per_row: int = 0  # If the image was cut up. The last tile then shows all of it.


@dataclass(frozen=True, kw_only=True)
class Resize(abc.ABC):
    resample: Resample = BICUBIC

    @abc.abstractmethod
    def tiles(self, image: "Image", unit: int) -> Tiles: ...

    def _resized(self, image: "Image", height: int, width: int) -> "Image":
        return image.resize((max(width, 1), max(height, 1)), self.resample)

    def _single(self, image: "Image", size: tuple[int, int], canvas: tuple[int, int] | None = None) -> Tiles:
        """Resizes the image, and puts it in the top left corner of a black `canvas`."""
        pixels = np.asarray(self._resized(image, *size))
        height, width = canvas or pixels.shape[:2]
        return Tiles([np.pad(pixels, [(0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)])])


@dataclass(frozen=True, kw_only=True)
class RoundWithinArea(Resize):
    """Qwen's "smart resize": rounds each side to whole units, and scales only if the area is then out of bounds."""

    min_pixels: int
    max_pixels: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        sides, area = (image.height, image.width), image.height * image.width
        largest = min(self.max_pixels, MAX_IMAGE_TOKENS * unit**2)
        smallest = max(min(self.min_pixels, largest), 1)
        height, width = (round(side / unit) * unit for side in sides)
        if height * width > largest:
            height, width = (max(1, math.floor(side / math.sqrt(area / largest) / unit)) * unit for side in sides)
        elif height * width < smallest:
            height, width = (math.ceil(side * math.sqrt(smallest / area) / unit) * unit for side in sides)
        return self._single(image, (height, width))


@dataclass(frozen=True, kw_only=True)
class FillTokens(Resize):
    """Gemma's: scales up or down to the largest size of whole units that has at most `max_tokens`."""

    max_tokens: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        sides, most = (image.height, image.width), min(self.max_tokens, MAX_IMAGE_TOKENS)
        factor = math.sqrt(most * unit**2 / math.prod(sides))
        rows, columns = (math.floor(factor * side / unit) for side in sides)
        if not (rows and columns):
            rows, columns = (min(side // min(sides), most) for side in sides)
        return self._single(image, (rows * unit, columns * unit))


@dataclass(frozen=True, kw_only=True)
class ShrinkAndPad(Resize):
    """Kimi's: only shrinks, to so many patches in all and on each side, and then pads to whole units."""

    patch_size: int
    max_patches: int
    max_side: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        sides, longest = (image.height, image.width), self.max_side * self.patch_size
        most = min(self.max_patches, MAX_IMAGE_TOKENS * (unit // self.patch_size) ** 2)
        patches = math.prod(max(1, side // self.patch_size) for side in sides)
        scale = min(1.0, math.sqrt(most / patches), longest / max(sides))
        height, width = (max(1, min(int(side * scale), longest)) for side in sides)
        return self._single(image, (height, width), (_rounded_up(height, unit), _rounded_up(width, unit)))


@dataclass(frozen=True, kw_only=True)
class FitCanvas(Resize):
    """GLM's: finds a canvas of whole units within the bounds, and fits the image into it without stretching."""

    min_tokens: int
    max_tokens: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        sides, largest = (image.height, image.width), min(self.max_tokens, MAX_IMAGE_TOKENS) * unit**2
        area, smallest = math.prod(sides), self.min_tokens * unit**2

        def canvas_for(height: int) -> tuple[int, int]:
            return _rounded_up(height, unit), _rounded_up(max(1, image.width * height // image.height), unit)

        rows, columns = canvas_for(image.height)
        if rows * columns < smallest:
            rows, columns = (_rounded_up(math.ceil(side * math.sqrt(smallest / area)), unit) for side in sides)
        if rows * columns > largest:
            heights = range(1, image.height + 1)
            fitting = bisect.bisect_right(heights, largest, key=lambda height: math.prod(canvas_for(height)))
            rows, columns = canvas_for(fitting) if fitting else (unit, unit)
        scale = min(rows / image.height, columns / image.width, 1.0 if area >= smallest else math.inf)
        size = min(rows, math.floor(image.height * scale)), min(columns, math.floor(image.width * scale))
        return self._single(image, size, (rows, columns))


@dataclass(frozen=True, kw_only=True)
class ShrinkToEdge(Resize):
    """Pixtral's: shrinks to a longest edge, and then stretches each side to whole units."""

    longest_edge: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        sides = image.height, image.width
        ratio = max(1.0, max(sides) / min(self.longest_edge, math.isqrt(MAX_IMAGE_TOKENS) * unit))
        height, width = (_rounded_up(max(1, math.floor(side / ratio)), unit) for side in sides)
        return self._single(image, (height, width))


@dataclass(frozen=True, kw_only=True)
class CutIntoTiles(Resize):
    """SmolVLM's: scales to a longest edge, cuts that into square tiles, and adds the whole image as one more."""

    longest_edge: int
    tile_size: int
    splits: bool = True  # Otherwise there is only the last tile.

    def tiles(self, image: "Image", unit: int) -> Tiles:
        def proportional(image: "Image", longer: int, step: int) -> tuple[int, int]:
            ratio = image.width / image.height
            shorter = _rounded_up(max(1, int(longer / ratio if ratio >= 1 else longer * ratio)), step)
            return (shorter, longer) if ratio >= 1 else (longer, shorter)

        size = self.tile_size
        longest = min(self.longest_edge, math.isqrt(MAX_IMAGE_TOKENS) * unit)
        image = self._resized(image, *proportional(image, longest, 2))
        if self.splits:
            image = self._resized(image, *proportional(image, _rounded_up(max(image.size), size), size))
        whole = np.asarray(self._resized(image, size, size))
        if not self.splits or max(image.size) == size:
            return Tiles([whole])
        rows, per_row = np.split(np.asarray(image), image.height // size), image.width // size
        return Tiles([*(tile for row in rows for tile in np.split(row, per_row, axis=1)), whole], per_row)


@dataclass(frozen=True, kw_only=True)
class CutIntoCrops(Resize):
    """Step's: cuts a large or a long image into square crops, each a tile, and adds the whole image as one more."""

    longest_edge: int
    tile_size: int
    whole_tile_size: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        if min(image.size) < 32 and max(image.size) > 4 * min(image.size):
            image = image.crop((0, 0, max(image.size), max(image.size)))  # This pads it with black.
        scale = min(1, self.longest_edge / max(image.size))
        sides = [max(1, int(side * scale)) for side in (image.height, image.width)]
        whole = np.asarray(self._resized(self._resized(image, *sides), self.whole_tile_size, self.whole_tile_size))
        if not (crop := self._crop_size(min(sides), max(sides))):
            return Tiles([whole])
        # A very narrow image would take too many tokens, and is squeezed into fewer crops.
        most = (MAX_IMAGE_TOKENS * unit**2 - self.whole_tile_size**2) // self.tile_size**2
        counts = [max(1, min(side // crop + (side % crop > 0.2 * crop), most)) for side in sides]
        height, width = (min(side, crop) for side in sides)
        image = self._resized(image, counts[0] * height, counts[1] * width)
        boxes = (
            (x, y, x + width, y + height) for y in range(0, image.height, height) for x in range(0, image.width, width)
        )
        tiles = (np.asarray(self._resized(image.crop(box), self.tile_size, self.tile_size)) for box in boxes)
        return Tiles([*tiles, whole], counts[1])

    def _crop_size(self, shorter: int, longer: int) -> int:
        """Returns the side of a crop, or 0 if the whole image shows enough."""
        if longer <= self.whole_tile_size:
            return shorter if longer > 1.5 * shorter else 0
        return min(shorter, self.tile_size) if longer > 4 * shorter else self.tile_size


@dataclass(frozen=True, kw_only=True)
class CentreOnGrey(Resize):
    """DeepSeek-V4.1's: fits the image into a canvas of whole patches. `max_tokens` counts its markers too."""

    patch_size: int
    min_pixels: int
    max_tokens: int

    def tiles(self, image: "Image", unit: int) -> Tiles:
        from PIL import Image, ImageOps

        height, width = self._canvas(image.height, image.width, unit)
        return Tiles([np.asarray(ImageOps.pad(image, (width, height), Image.Resampling(self.resample), (127,) * 3))])

    def _canvas(self, height: int, width: int, unit: int) -> tuple[int, int]:
        most, patch = min(self.max_tokens, MAX_IMAGE_TOKENS) - 2, self.patch_size  # Two tokens begin and end it.
        if (growth := math.sqrt(min(self.min_pixels, MAX_IMAGE_TOKENS * unit**2) / (height * width))) > 1:
            height, width = int(height * growth), int(width * growth)
        if math.ceil(height / unit) * (math.ceil(width / unit) + 1) <= most:  # One more token ends each row.
            return _rounded_up(height, patch), _rounded_up(width, patch)
        columns = math.sqrt(most / (height / width) + 0.25) - 0.5  # Solves rows * (columns + 1) = most.
        rows = columns * (height / width)
        if min(rows, columns) < 1:
            return (most // 2 * unit, unit) if columns < 1 else (unit, (most - 1) * unit)
        scale = min(math.floor(columns) * unit / width, math.floor(rows) * unit / height)
        return max(1, math.floor(height * scale / patch)) * patch, max(1, math.floor(width * scale / patch)) * patch


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
