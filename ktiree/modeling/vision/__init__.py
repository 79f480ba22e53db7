"""A vision tower, which turns an image into rows that take the place of some tokens' embeddings."""

from ktiree.images.markers import ImageMarkers, TileMarkers
from ktiree.images.resizing import CutIntoTiles, FillTokens, FitCanvas, RoundWithinArea, ShrinkAndPad, ShrinkToEdge
from ktiree.modeling.vision.layer import AxialRope, VisionLayer
from ktiree.modeling.vision.positions import InterpolatedTable, TableForEachAxis
from ktiree.modeling.vision.stages import Activate, FeedForward, Linear, Merge, Norm, Normalize, Pool
from ktiree.modeling.vision.tower import VisionTower

__all__ = [
    "Activate",
    "AxialRope",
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
    "Pool",
    "RoundWithinArea",
    "ShrinkAndPad",
    "ShrinkToEdge",
    "TableForEachAxis",
    "TileMarkers",
    "VisionLayer",
    "VisionTower",
]
