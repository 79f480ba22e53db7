"""DeepSeek-V4.1's vision tower. Every token of an image is the placeholder, and learned rows mark its lines."""

from typing import Annotated, Any

from pydantic import Field

from ktiree.checkpoints.fields import LayerCount, Size, SmallSize
from ktiree.checkpoints.vision import GELU, Mmproj, Vision, VisionConfig
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    Activate,
    CentreOnGrey,
    ImageMarkers,
    Linear,
    Norm,
    Normalize,
    Unfold,
    VisionLayer,
    VisionTower,
)

from . import qwen3_vl

IMAGE = "<｜deepseek_image｜>"  # noqa: RUF001 (DeepSeek's bars are the full-width ones)


class Config(VisionConfig):
    hidden_size: Size = 1024
    intermediate_size: Size = 2816
    num_hidden_layers: LayerCount = 32
    patch_size: SmallSize = 14
    hidden_act: str = "silu"
    downsample_ratio: SmallSize = 3
    min_pixels: Annotated[int, Field(ge=0, le=2**40)]
    max_image_tokens: Annotated[Size, Field(ge=4)] = 1024
    max_wh_ratio: None = None


def tower(c: Config, model: ModelSpec) -> VisionTower:
    norm, mlp, rope = Norm(eps=1e-6), c.mlp(gated=True, bias=False), qwen3_vl.rows_then_columns(c)
    return c.tower(
        resize=CentreOnGrey(patch_size=c.patch_size, min_pixels=c.min_pixels, max_tokens=c.max_image_tokens),
        merge_size=1,
        layer=VisionLayer(**c.heads, norm=norm, mlp=mlp, rope=rope, attention_bias=True),
        projector=(
            Normalize("final_norm", norm),
            Unfold(size=c.downsample_ratio, stride=c.downsample_ratio),
            Linear("projector_up", model.hidden_size),
            Activate(GELU),
            Linear("projector_down", model.hidden_size),
        ),
        markers=ImageMarkers(placeholder=IMAGE, begin=IMAGE, row_break=IMAGE, end=2 * IMAGE),
        has_marker_rows=True,
    )


def gguf_values(file: Mmproj) -> dict[str, Any]:
    return file.values(downsample_ratio="projector.scale_factor", min_pixels="image_min_pixels")


NAMES = {
    "patches": "vision.patch_embed.proj",
    "attention_norm": ".norm1",
    "query_key_value": ".attn.wqkv",
    **{role: f".attn.w{role[0]}" for role in ("query", "key", "value", "output")},
    "ffn_norm": ".norm2",
    "gate_and_up": ".mlp.w1",
    "down": ".mlp.w2",
    "final_norm": "vision.norm",
    "projector_up": "aligner.w1",
    "projector_down": "aligner.w2",
    "image_begin": "image_start",
    "image_row_end": "image_newline",
    "image_end": "image_end",
}
GGUF_NAMES = {
    "image_begin": "v.token_embd.img_start",
    "image_row_end": "v.image_newline",
    "image_end": "v.token_embd.img_end",
}
VISION = Vision(
    ["deepseek_v41"],
    Config,
    tower,
    lambda _: TensorMap(NAMES, "vision.blocks."),
    "deepseek41v",
    ["deepseek41"],
    gguf_values,
    lambda _: TensorMap(GGUF_NAMES),
    needs_processor=False,
)
