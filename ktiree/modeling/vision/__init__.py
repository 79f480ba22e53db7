"""A vision tower, which turns an image into rows that take the place of some tokens' embeddings."""

from ktiree.images.markers import CropMarkers, ImageMarkers, TileMarkers
from ktiree.images.resizing import (
    CentreOnGrey,
    CutIntoCrops,
    CutIntoTiles,
    FillTokens,
    FitCanvas,
    RoundWithinArea,
    ShrinkAndPad,
    ShrinkToEdge,
)
from ktiree.modeling.vision.layer import AxialRope, PatchWindow, VisionLayer
from ktiree.modeling.vision.positions import InterpolatedTable, TableForEachAxis
from ktiree.modeling.vision.stages import Activate, FeedForward, Linear, Merge, Norm, Normalize, Pool, Unfold
from ktiree.modeling.vision.tower import VisionTower

__all__ = [
    "Activate",
    "AxialRope",
    "CentreOnGrey",
    "CropMarkers",
    "CutIntoCrops",
    "CutIntoTiles",
    "FeedForward",
    "FillTokens",
    "FitCanvas",
    "ImageMarkers",
    "InterpolatedTable",
    "Linear",
    "Merge",
    "Norm",
    "Normalize",
    "PatchWindow",
    "Pool",
    "RoundWithinArea",
    "ShrinkAndPad",
    "ShrinkToEdge",
    "TableForEachAxis",
    "TileMarkers",
    "Unfold",
    "VisionLayer",
    "VisionTower",
]
