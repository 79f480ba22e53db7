"""Pixtral, the vision tower of Mistral Small 3 and 4. In the prompt, a token ends each row of the image."""

from typing import Any, Literal

from ktiree.checkpoints.fields import Flag, LayerCount, Size, SmallSize
from ktiree.checkpoints.vision import (
    CLIP_MEAN,
    CLIP_STD,
    Mmproj,
    Vision,
    VisionConfig,
    found_at,
    neighbours,
)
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
    ShrinkToEdge,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW
from ktiree.tables.activations import name_in_config, named_activation


class Config(VisionConfig):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: LayerCount = 24
    hidden_act: str = "gelu"
    image_mean: list[float] = found_at("processor.image_mean", default=CLIP_MEAN)
    image_std: list[float] = found_at("processor.image_std", default=CLIP_STD)
    longest_edge: Size = found_at("processor.size.longest_edge", default=1024)
    spatial_merge_size: SmallSize = found_at("model.spatial_merge_size", default=2)
    projector_hidden_act: str = found_at("model.projector_hidden_act", default="gelu")
    multimodal_projector_bias: Flag = found_at("model.multimodal_projector_bias", default=False)
    vision_feature_layer: Literal[-1] = found_at("model.vision_feature_layer", default=-1)


def tower(c: Config, model: ModelSpec) -> VisionTower:
    norm, frequencies = Norm(eps=1e-5), c.frequencies(c.head_size // 2)
    rope = AxialRope.of([(axis, frequency) for axis in (ROW, COLUMN) for frequency in frequencies[axis::2]])
    activation = named_activation(name_in_config("projector_hidden_act", c.projector_hidden_act), gated=False)
    return c.tower(
        resize=ShrinkToEdge(longest_edge=c.longest_edge, resample=c.resample),
        merge_size=c.spatial_merge_size,
        patch_bias=False,
        before_layers=(Normalize("embedding_norm", norm),),
        layer=VisionLayer(**c.heads, norm=norm, mlp=c.mlp(gated=True, bias=False), rope=rope),
        projector=(
            Normalize("projector_norm", Norm(eps=model.final_norm.eps)),
            Merge(c.spatial_merge_size**2, channel_first=True),
            Linear("merger", c.hidden_size, bias=False),
            Linear("projector_up", model.hidden_size, c.multimodal_projector_bias),
            Activate(activation),
            Linear("projector_down", model.hidden_size, c.multimodal_projector_bias),
        ),
        markers=ImageMarkers(placeholder="[IMG]", row_break="[IMG_BREAK]", end="[IMG_END]"),
    )


def gguf_values(file: Mmproj) -> dict[str, Any]:
    return file.values(longest_edge="image_size", spatial_merge_size="spatial_merge_size") | {
        "hidden_act": "gelu" if file.keys.get("clip.use_gelu") else "silu",
        "multimodal_projector_bias": "mm.1.bias" in file.stored,
    }


def gguf_tensors(c: Config) -> TensorMap:
    return TensorMap(channel_order=neighbours(c.head_size))


NAMES = {
    "patches": "vision_tower.patch_conv",
    "embedding_norm": "vision_tower.ln_pre",
    "attention_norm": ".attention_norm",
    **{role: f".attention.{role[0]}_proj" for role in ("query", "key", "value", "output")},
    "ffn_norm": ".ffn_norm",
    **{role: f".feed_forward.{role}_proj" for role in ("gate", "up", "down")},
    "projector_norm": "multi_modal_projector.norm",
    "merger": "multi_modal_projector.patch_merger.merging_layer",
    "projector_up": "multi_modal_projector.linear_1",
    "projector_down": "multi_modal_projector.linear_2",
}
TENSORS, ARCHITECTURES = TensorMap(NAMES, "vision_tower.transformer.layers."), ["llama", "mistral3", "mistral4"]
VISION = Vision(["mistral3"], Config, tower, lambda _: TENSORS, "pixtral", ARCHITECTURES, gguf_values, gguf_tensors)
