"""No image takes more tokens than the limit, whatever its shape and whatever a processor's config allows."""

import math

import pytest
from PIL import Image

from ktiree.images import resizing

ANY = 2**30
# Each has the side of the square that becomes one token in a published model.
RESIZES = [
    (resizing.RoundWithinArea(min_pixels=256**2, max_pixels=ANY), 32),
    (resizing.FillTokens(max_tokens=ANY), 48),
    (resizing.ShrinkAndPad(patch_size=14, max_patches=ANY, max_side=512), 28),
    (resizing.FitCanvas(min_tokens=16, max_tokens=ANY), 28),
    (resizing.ShrinkToEdge(longest_edge=ANY), 28),
    (resizing.CutIntoTiles(longest_edge=ANY, tile_size=512), 64),
    (resizing.CutIntoCrops(longest_edge=3024, tile_size=504, whole_tile_size=728), 56),
    (resizing.CentreOnGrey(patch_size=14, min_pixels=544**2, max_tokens=ANY), 42),
]
# These come after the scaling, as in their makers' processors: a row and a column of padding, and the whole image.
ON_TOP = {resizing.ShrinkAndPad: 256 + 64, resizing.CutIntoTiles: 64}


@pytest.mark.parametrize(("resize", "unit"), RESIZES, ids=[type(each).__name__ for each, _ in RESIZES])
@pytest.mark.parametrize("size", [(1, 1), (200, 1), (32, 6400), (4100, 1230), (3100, 3100)], ids=str)
def test_the_tokens_stay_within_the_limit(resize, unit, size):
    tiles = resize.tiles(Image.new("RGB", size), unit).pixels
    tokens = sum(math.ceil(len(each) / unit) * math.ceil(each.shape[1] / unit) for each in tiles)
    assert 0 < tokens <= 4096 + ON_TOP.get(type(resize), 0)
