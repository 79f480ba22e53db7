"""Step-3.7's vision tower, a Perception Encoder. Two convolutions then halve each side of its grid of patches."""

from typing import Any, Literal

from ktiree.checkpoints.fields import Flag, HeadDim, LayerCount, Off, Positive, Size, SmallSize
from ktiree.checkpoints.vision import CLIP_MEAN, CLIP_STD, Mmproj, Vision, VisionConfig, found_at, neighbours
from ktiree.images.resizing import BILINEAR, Resample
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    AxialRope,
    CropMarkers,
    CutIntoCrops,
    InterpolatedTable,
    Linear,
    Norm,
    Normalize,
    Unfold,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW
from ktiree.utils.arguments import multiple, require

TILE_PATCHES = 36  # On a side. Neither the published configs nor an mmproj file give it.


class Config(VisionConfig):
    hidden_size: Size = found_at("width", default=1536)
    num_hidden_layers: LayerCount = found_at("layers", default=47)
    num_attention_heads: Size = found_at("heads", default=16)
    intermediate_size: Size | None = None  # type: ignore[assignment]
    mlp_ratio: Positive = 8960 / 1536
    patch_size: SmallSize = 14
    image_size: HeadDim = 728
    hidden_act: str = "quick_gelu"
    layer_norm_eps: Positive = 1e-5
    use_cls_token: Off = False
    use_ln_post: Off = False
    use_ln_pre: Literal[True] = True
    use_abs_posemb: Literal[True] = True
    use_rope2d: Literal[True] = True
    projector_bias: Flag = found_at("model.projector_bias", default=False)
    projector_stride: Literal[2] = found_at("model.understand_projector_stride", default=2)
    image_mean: list[float] = found_at("processor.image_mean", default=CLIP_MEAN)
    image_std: list[float] = found_at("processor.image_std", default=CLIP_STD)
    resample: Resample = found_at("processor.resample", default=BILINEAR)
    longest_edge: Size = found_at("processor.max_image_size", default=3024)
    tile_size: HeadDim | None = found_at("processor.patch_size", default=None)
    whole_tile_size: Size | None = found_at("processor.size.height", default=None)


def tower(c: Config, model: ModelSpec) -> VisionTower:
    tile_size, halving = c.tile_size or TILE_PATCHES * c.patch_size, Unfold(size=3, stride=2, padding=1)
    multiple("the tower's image_size", c.image_size, 4 * c.patch_size)
    multiple("the processor's patch_size", tile_size, 4 * c.patch_size)
    require(c.whole_tile_size in (None, c.image_size), "the processor's size must be the tower's image_size")
    norm = Norm(eps=c.layer_norm_eps, is_layer_norm=True)
    mlp = c.mlp(gated=False, bias=True, size=c.intermediate_size or round(c.hidden_size * c.mlp_ratio))
    rope = AxialRope.of([(axis, frequency) for axis in (COLUMN, ROW) for frequency in c.frequencies()])
    return c.tower(
        resize=CutIntoCrops(
            longest_edge=c.longest_edge, tile_size=tile_size, whole_tile_size=c.image_size, resample=c.resample
        ),
        merge_size=1,
        patch_bias=False,
        position_table=InterpolatedTable(side=c.image_size // c.patch_size, align_corners=False),
        before_layers=(Normalize("embedding_norm", norm),),
        layer=VisionLayer(**c.heads, norm=norm, mlp=mlp, rope=rope, attention_bias=True, layer_scales=True),
        projector=(
            *(halving, Linear("merger", 2 * c.hidden_size)),
            *(halving, Linear("projector_up", 4 * c.hidden_size)),
            Linear("projector_down", model.hidden_size, c.projector_bias),
        ),
        markers=CropMarkers(placeholder="<im_patch>", begin="<im_start>", end="<im_end>", row_break="<patch_newline>"),
    )


def tensors(c: Config) -> TensorMap:
    return TensorMap(NAMES, "vision_model.transformer.resblocks.", channel_order=neighbours(c.head_size))


def gguf_values(file: Mmproj) -> dict[str, Any]:
    return file.values(
        image_size="image_size", longest_edge="preproc_image_size", layer_norm_eps="attention.layer_norm_epsilon"
    )


def gguf_tensors(c: Config) -> TensorMap:
    names = {"attention_scale": ".ls1", "ffn_scale": ".ls2", "merger": "mm.0", "projector_down": "mm.model.fc"}
    return TensorMap(names, channel_order=neighbours(c.head_size))


NAMES = {
    "patches": "vision_model.conv1",
    "position_table": "vision_model.positional_embedding",
    "embedding_norm": "vision_model.ln_pre",
    "attention_norm": ".ln_1",
    "query_key_value": ".attn.in_proj",
    **{role: f".attn.{role[0]}_proj" for role in ("query", "key", "value")},
    "output": ".attn.out_proj",
    "attention_scale": ".ls_1.gamma",
    "ffn_norm": ".ln_2",
    "up": ".mlp.c_fc",
    "down": ".mlp.c_proj",
    "ffn_scale": ".ls_2.gamma",
    "merger": "vision_model.vit_downsampler1",
    "projector_up": "vision_model.vit_downsampler2",
    "projector_down": "vit_large_projector",
}
VISION = Vision(
    ["step3p7"], Config, tower, tensors, "step3vl", ["step35"], gguf_values, gguf_tensors, needs_processor=False
)
