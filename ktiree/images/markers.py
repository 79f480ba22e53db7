"""The special tokens that stand for an image in a prompt. Bundles store these classes by name and field."""

import math
from dataclasses import dataclass

from ktiree.images.resizing import Tiles


@dataclass(frozen=True, kw_only=True)
class ImageMarkers:
    """A template writes one `placeholder` for an image, which becomes one for each of the tower's rows."""

    placeholder: str
    template_begin: str = ""  # What the family's template writes around it.
    template_end: str = ""
    begin: str = ""  # What is added around the placeholders.
    end: str = ""
    row_break: str = ""

    @property
    def in_template(self) -> str:
        return self.template_begin + self.placeholder + self.template_end

    def spell(self, tiles: Tiles, unit: int) -> str:
        """Returns the text that replaces the template's placeholder."""
        rows, columns = (math.ceil(side / unit) for side in tiles.pixels[0].shape[:2])
        return self.begin + self.row_break.join([self.placeholder * columns] * rows) + self.end


@dataclass(frozen=True, kw_only=True)
class TileMarkers(ImageMarkers):
    """SmolVLM's: each tile is introduced by `begin` and by its place in the image."""

    def spell(self, tiles: Tiles, unit: int) -> str:
        tile, text = self.placeholder * (len(tiles.pixels[0]) // unit) ** 2, ""
        for index in range(len(tiles.pixels) - 1):
            row, column = divmod(index, tiles.per_row)
            text += f"{self.begin}<row_{row + 1}_col_{column + 1}>{tile}"
            if column + 1 == tiles.per_row:
                text += "\n"
        return (text and f"{text}\n") + f"{self.begin}<global-img>{tile}{self.end}"


@dataclass(frozen=True, kw_only=True)
class CropMarkers(ImageMarkers):
    """Step's: each tile has markers of its own, and `begin` and `end` are around the whole image that follows them."""

    def spell(self, tiles: Tiles, unit: int) -> str:
        *parts, whole = (self.placeholder * (len(pixels) // unit) ** 2 for pixels in tiles.pixels)
        rows = (parts[at : at + tiles.per_row] for at in range(0, len(parts), tiles.per_row or 1))
        text = self.row_break.join("".join(f"<patch_start>{part}<patch_end>" for part in row) for row in rows)
        return text + self.begin + whole + self.end
