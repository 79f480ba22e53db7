"""Kimi-K2.5's vision tower, MoonViT. The published configs name most keys otherwise than transformers does."""

from typing import Annotated, Any

from pydantic import Field

from ktiree.checkpoints.fields import LayerCount, Positive, Size, SmallSize
from ktiree.checkpoints.vision import (
    GELU,
    HALVES,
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
    InterpolatedTable,
    Linear,
    Merge,
    Norm,
    Normalize,
    ShrinkAndPad,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW
from ktiree.utils.arguments import require

PUBLISHED = "processor.media_proc_cfg"


class Config(VisionConfig):
    hidden_size: Size = found_at("vt_hidden_size", default=1152)
    intermediate_size: Size = found_at("vt_intermediate_size", default=4304)
    num_hidden_layers: LayerCount = found_at("vt_num_hidden_layers", default=27)
    num_attention_heads: Size = found_at("vt_num_attention_heads", default=16)
    patch_size: SmallSize = 14
    pos_emb_height: Size = found_at("init_pos_emb_height", default=64)
    merge_kernel_size: Annotated[list[SmallSize], Field(min_length=1)] = found_at("merge_kernel_size", default=[2, 2])
    projector_ln_eps: Positive = found_at("projector_ln_eps", "model.projection_layer_norm_eps", default=1e-5)
    image_mean: list[float] = found_at("processor.image_mean", f"{PUBLISHED}.image_mean", default=HALVES)
    image_std: list[float] = found_at("processor.image_std", f"{PUBLISHED}.image_std", default=HALVES)
    max_patches: Size = found_at("processor.max_patches", f"{PUBLISHED}.in_patch_limit", default=16384)
    max_side: Size = found_at("processor.size.max_height", f"{PUBLISHED}.patch_limit_on_one_side", default=512)


def tower(c: Config, model: ModelSpec) -> VisionTower:
    require(len(set(c.merge_kernel_size)) == 1, "merge_kernel_size must be square")
    norm, merge = Norm(eps=1e-5, is_layer_norm=True), c.merge_kernel_size[0]
    rope = AxialRope.of([(axis, frequency) for frequency in c.frequencies() for axis in (COLUMN, ROW)])
    return c.tower(
        resize=ShrinkAndPad(
            patch_size=c.patch_size, max_patches=c.max_patches, max_side=c.max_side, resample=c.resample
        ),
        merge_size=merge,
        position_table=InterpolatedTable(side=c.pos_emb_height, is_bicubic=True, align_corners=False),
        layer=VisionLayer(**c.heads, norm=norm, mlp=c.mlp(gated=False, bias=True), rope=rope, attention_bias=True),
        projector=(
            Normalize("final_norm", norm),
            Normalize("projector_norm", Norm(eps=c.projector_ln_eps, is_layer_norm=True)),
            Merge(merge**2),
            Linear("projector_up", merge**2 * c.hidden_size),
            Activate(GELU),
            Linear("projector_down", model.hidden_size),
        ),
        markers=ImageMarkers(
            placeholder="<|media_pad|>",
            template_begin="<|media_begin|>image<|media_content|>",
            template_end="<|media_end|>\n",
        ),
    )


def tensors(c: Config) -> TensorMap:
    return TensorMap(NAMES, "vision_tower.encoder.blocks.", channel_order=neighbours(c.head_size))


def gguf_values(file: Mmproj) -> dict[str, Any]:
    values = file.values(projector_ln_eps="attention.layer_norm_epsilon") | {
        "pos_emb_height": file.rows("v.position_embd")
    }
    pixels, patch_size = (file.keys.get(f"clip.vision.{key}") for key in ("image_max_pixels", "patch_size"))
    if isinstance(pixels, int) and isinstance(patch_size, int):
        values["max_patches"] = pixels // max(patch_size, 1) ** 2
    return values | {"merge_kernel_size": [file.keys.get("clip.vision.projector.scale_factor", 2)]}


def gguf_tensors(c: Config) -> TensorMap:
    """The converter gives each axis one half of a head, in which neighbours pair up."""
    half = c.head_size // 2
    order = [axis * half + at + side for side in (0, 1) for at in range(0, half, 2) for axis in (0, 1)]
    return TensorMap(channel_order=tuple(order))


NAMES = {
    "patches": "vision_tower.patch_embed.proj",
    "position_table": "vision_tower.patch_embed.pos_emb",
    "attention_norm": ".norm0",
    "query_key_value": ".wqkv",
    **{role: f".w{role[0]}" for role in ("query", "key", "value", "output")},
    "ffn_norm": ".norm1",
    "up": ".mlp.fc0",
    "down": ".mlp.fc1",
    "final_norm": "vision_tower.encoder.final_layernorm",
    "projector_norm": "mm_projector.pre_norm",
    "projector_up": "mm_projector.proj.0",
    "projector_down": "mm_projector.proj.2",
}
VISION = Vision(["kimi_k25"], Config, tower, tensors, "kimik25", ["deepseek2"], gguf_values, gguf_tensors)
