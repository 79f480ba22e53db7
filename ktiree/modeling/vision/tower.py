"""Describes a vision tower, and how its rows enter the text model."""

import math
from dataclasses import dataclass

import numpy as np

from ktiree.images.markers import ImageMarkers
from ktiree.images.resizing import FillTokens, Resize, Tiles
from ktiree.kvcache.manager import SMALL_STEP_TOKENS
from ktiree.modeling.arguments import ImageInputs
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.vision.layer import PatchWindow, VisionLayer
from ktiree.modeling.vision.positions import PositionTable
from ktiree.modeling.vision.stages import Section, Stage, Unfold, split_into_sections
from ktiree.runtime.buffers import Array
from ktiree.utils.arguments import require
from ktiree.weights.matrix import float_matrix
from ktiree.weights.pack import plan_as

CHANNELS = 3
LEARNED_MARKERS = ("image_begin", "image_row_end", "image_end")
# An image whose tokens see each other must fit any step, together with a token that is computed again.
MAX_BIDIRECTIONAL_TOKENS = SMALL_STEP_TOKENS - 1


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """Patches go through it by squares of `merge_size`, row by row, which a projector then joins into tokens."""

    resize: Resize
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    patch_size: int
    merge_size: int
    hidden_size: int
    patch_bias: bool = True
    position_table: PositionTable | None = None
    before_layers: tuple[Stage, ...] = ()
    num_layers: int
    layer: VisionLayer
    windows: tuple[PatchWindow | None, ...] = ()  # For each layer, if any has one.
    projector: tuple[Stage, ...]
    # Qwen3-VL's "deepstack": the results of these layers are projected too, and added after the first text layers.
    deepstack_layers: tuple[int, ...] = ()
    deepstack_projector: tuple[Stage, ...] = ()
    markers: ImageMarkers
    has_marker_rows: bool = False  # Its weights have a row for each of `LEARNED_MARKERS`, which are placeholders too.
    rope_sections: tuple[int, ...] = ()  # For M-RoPE: how many of the text's pairs follow time, rows and columns.
    is_bidirectional: bool = False  # In the text's sliding layers, an image's tokens all see each other.

    def __post_init__(self) -> None:
        has_colours = len(self.image_mean) == len(self.image_std) == CHANNELS
        require(has_colours and min(self.image_std) > 0, "image_mean and image_std must have three positive numbers")
        require(len(self.rope_sections) in (0, 3), "mrope_section must have three numbers")
        in_order = list(self.deepstack_layers) == sorted(set(self.deepstack_layers) & set(range(self.num_layers)))
        require(in_order, "deepstack_visual_indexes must list layers of the tower, in order")
        fits_a_step = isinstance(self.resize, FillTokens) and self.resize.max_tokens <= MAX_BIDIRECTIONAL_TOKENS
        require(
            fits_a_step or not self.is_bidirectional, f"an image may have {MAX_BIDIRECTIONAL_TOKENS} tokens at most"
        )
        merged = [(self.before_layers, 1), *((stages, self.merge_size**2) for stages in self.projectors.values())]
        fits = all(math.prod(stage.merged_rows for stage in stages) == count for stages, count in merged)
        require(fits, "the projector must merge each square of patches once")
        require(len(self.windows) in (0, self.num_layers), "the tower needs a kind of attention for each layer")
        others = *self.before_layers, *self.deepstack_projector
        can_unfold = self.merge_size == 1 and not self.deepstack_layers
        require(
            not _strides(others if can_unfold else others + self.projector), "the tower cannot have a convolution there"
        )

    @property
    def unit(self) -> int:
        """Returns the side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size * math.prod(_strides(self.projector))

    def num_rows(self, tiles: Tiles) -> int:
        """Counts the rows that it makes of an image, each of which needs a placeholder in the prompt."""
        grids = ([math.ceil(side / self.unit) for side in pixels.shape[:2]] for pixels in tiles.pixels)
        return sum(height * (width + 1) + 2 if self.has_marker_rows else height * width for height, width in grids)

    def window(self, layer: int) -> PatchWindow | None:
        return self.windows[layer] if self.windows else None

    @property
    def patch_width(self) -> int:
        return CHANNELS * self.patch_size**2

    @property
    def projectors(self) -> dict[str, tuple[Stage, ...]]:
        """Maps the prefix of each projector's roles to its stages, in the order of their columns in an image's rows."""
        others = {f"deepstack{index}_": self.deepstack_projector for index in range(len(self.deepstack_layers))}
        return {"": self.projector} | others

    def sections(self, prefix: str) -> list[Section]:
        return split_into_sections(self.projectors[prefix], f"{prefix}merge_patches", self.hidden_size)

    def inputs(self, hidden_size: int, pool_size: int) -> ImageInputs:
        lookahead = MAX_BIDIRECTIONAL_TOKENS if self.is_bidirectional else 0
        return ImageInputs(hidden_size * len(self.projectors), self.rope_sections, pool_size, lookahead)

    def kernels(self) -> Kernels:
        self.layer.mlp.add_kernels(kernels := Kernels())
        for stage in (*self.before_layers, *self.projector, *self.deepstack_projector):
            stage.add_kernels(kernels)
        return kernels

    def load_weights(self, w: WeightLoader, output_size: int) -> None:
        if self.patch_bias:
            w.add_bias("patches", self.hidden_size)
        w.plans["patches"] = plan_as([float_matrix("the tower's patch embedding", self._patch_matrix(w))], (), "f32")
        if self.position_table:
            w.add_values("position_table", self.position_table.read(w))
        for w.layer in range(self.num_layers):
            self.layer.load_weights(w, self.window(w.layer))
        w.layer = None
        if self.has_marker_rows:
            w.add_values("marker_rows", np.stack([w.values(role, output_size) for role in LEARNED_MARKERS]))
        ends = [("", self.before_layers, self.hidden_size)]
        for prefix, stages, wanted in ends + [(*each, output_size) for each in self.projectors.items()]:
            width = self.hidden_size
            for stage in stages:
                stage.load_weights(w, prefix, width)
                width = stage.output_width(width)
            require(width == wanted, f"the vision tower gives rows of {width}, and the model takes {wanted}")

    def _patch_matrix(self, w: WeightLoader) -> Array:
        """Returns it with its inputs as [channel, y, x]. An image fills all frames of a video, so theirs are added."""
        outputs, pixels = self.hidden_size, self.patch_size**2
        if w.map.patch_channels_last:
            return w.reshaped("patches", outputs, pixels, CHANNELS).swapaxes(1, 2).reshape(outputs, -1)
        matrix: Array = w.reshaped("patches", outputs, CHANNELS, w.map.patch_frames, pixels).sum(2).reshape(outputs, -1)
        if "second_frame" in w.map.names:
            matrix += w.reshaped("second_frame", *matrix.shape)
        return matrix


def _strides(stages: tuple[Stage, ...]) -> list[int]:
    return [stage.stride for stage in stages if isinstance(stage, Unfold)]
