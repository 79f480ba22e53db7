"""MiniMax-M3's vision tower: CLIP's layers on Qwen's patches, with an MLP before and another after they are merged."""

from typing import Any

from ktiree.checkpoints.fields import LayerCount, Positive, Size, SmallSize
from ktiree.checkpoints.vision import GELU, Mmproj, Pixels, Vision, found_at, in_blocks
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    Activate,
    AxialRope,
    ImageMarkers,
    Linear,
    Merge,
    Norm,
    Normalize,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW

from . import idefics3, qwen3_vl


class Config(qwen3_vl.PatchesConfig):
    hidden_size: Size = 1280
    intermediate_size: Size = 5120
    num_hidden_layers: LayerCount = 32
    patch_size: SmallSize = 14
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    projector_hidden_size: Size = found_at("model.projector_hidden_size", default=6144)
    shortest_edge: Pixels = found_at("processor.size.shortest_edge", default=56**2)
    longest_edge: Pixels = found_at("processor.size.longest_edge", default=672**2)

    @property
    def pairs_per_axis(self) -> int:
        return self.head_size // 3 // 2


def tower(c: Config, model: ModelSpec) -> VisionTower:
    norm, frequencies, inner = (
        Norm(eps=c.layer_norm_eps, is_layer_norm=True),
        c.frequencies(c.pairs_per_axis),
        c.projector_hidden_size,
    )
    # The first pairs follow time, which stands still in an image, and the last do not rotate either.
    pairs = [(ROW, 0.0)] * c.pairs_per_axis + [(axis, each) for axis in (ROW, COLUMN) for each in frequencies]
    rope = AxialRope.of(pairs + [(ROW, 0.0)] * (c.head_size // 2 - len(pairs)))
    return c.tower(
        resize=c.resize,
        merge_size=c.spatial_merge_size,
        patch_bias=False,
        before_layers=(Normalize("embedding_norm", norm),),
        layer=VisionLayer(**c.heads, norm=norm, mlp=c.mlp(gated=False, bias=True), rope=rope, attention_bias=True),
        projector=(
            *(Linear("projector_up", inner), Activate(GELU), Linear("projector_down", model.hidden_size)),
            Merge(c.spatial_merge_size**2),
            *(Linear("merged_up", inner), Activate(GELU), Linear("merged_down", model.hidden_size)),
        ),
        markers=ImageMarkers(placeholder="]<]image[>[", begin="]<]start of image[>[", end="]<]end of image[>["),
    )


def tensors(c: Config) -> TensorMap:
    order = in_blocks(1, 3 * c.pairs_per_axis, c.head_size)
    return TensorMap(
        NAMES, "vision_tower.vision_model.encoder.layers.", channel_order=order, patch_frames=c.temporal_patch_size
    )


def gguf_values(file: Mmproj) -> dict[str, Any]:
    values = file.values(**qwen3_vl.GGUF_KEYS, layer_norm_eps="attention.layer_norm_epsilon")
    return values | {"projector_hidden_size": file.rows("mm.1")}


def gguf_tensors(c: Config) -> TensorMap:
    names = {"second_frame": "v.patch_embd.weight.1", "merged_up": "mm.merger.fc1", "merged_down": "mm.merger.fc2"}
    return TensorMap(names, channel_order=in_blocks(3, c.pairs_per_axis, c.head_size))


NAMES = idefics3.LAYER_NAMES | {
    "patches": "vision_tower.vision_model.embeddings.patch_embedding",
    "embedding_norm": "vision_tower.vision_model.pre_layrnorm",
    "projector_up": "multi_modal_projector.linear_1",
    "projector_down": "multi_modal_projector.linear_2",
    "merged_up": "patch_merge_mlp.linear_1",
    "merged_down": "patch_merge_mlp.linear_2",
}
VISION = Vision(["minimax_m3_vl"], Config, tower, tensors, "minimax_m3", ["minimax-m3"], gguf_values, gguf_tensors)
