"""GLM-5.3-Flash's vision tower: Qwen's patches and RoPE, with RMS norms and a clamped SwiGLU."""

from typing import Any

from ktiree.checkpoints.fields import Flag, LayerCount, NonNegative, Positive, Size, SmallSize
from ktiree.checkpoints.vision import (
    CLIP_MEAN,
    CLIP_STD,
    GELU,
    Mmproj,
    Vision,
    VisionConfig,
    found_at,
)
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    Activate,
    FeedForward,
    FitCanvas,
    ImageMarkers,
    Linear,
    Merge,
    Norm,
    Normalize,
    VisionLayer,
    VisionTower,
)

from . import qwen3_vl


class Config(VisionConfig):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: LayerCount = found_at("depth", default=24)
    patch_size: SmallSize = 14
    hidden_act: str = "silu"
    attention_bias: Flag = True
    rms_norm_eps: Positive = 1e-5
    spatial_merge_size: SmallSize = 2
    temporal_patch_size: SmallSize = 2
    projection_intermediate_size: Size = 10240
    swiglu_limit: NonNegative = 10.0
    image_mean: list[float] = found_at("processor.image_mean", default=CLIP_MEAN)
    image_std: list[float] = found_at("processor.image_std", default=CLIP_STD)
    min_image_tokens: Size = found_at("processor.min_image_tokens", default=16)
    max_image_tokens: Size = found_at("processor.max_image_tokens", default=8000)


def tower(c: Config, model: ModelSpec) -> VisionTower:
    norm, mlp = Norm(eps=c.rms_norm_eps), c.mlp(gated=True, bias=c.attention_bias, limit=c.swiglu_limit)
    rope = qwen3_vl.rows_then_columns(c)
    return c.tower(
        resize=FitCanvas(min_tokens=c.min_image_tokens, max_tokens=c.max_image_tokens, resample=c.resample),
        merge_size=c.spatial_merge_size,
        layer=VisionLayer(**c.heads, norm=norm, mlp=mlp, rope=rope, attention_bias=c.attention_bias, qk_norm=True),
        projector=(
            Normalize("final_norm", norm),
            Merge(c.spatial_merge_size**2, channel_first=True),
            Linear("merger", model.hidden_size),
            Linear("merged_up", model.hidden_size, bias=False),
            Normalize("projector_norm", Norm(eps=1e-5, is_layer_norm=True)),
            Activate(GELU),
            FeedForward(c.mlp(gated=True, bias=False, size=c.projection_intermediate_size, limit=c.swiglu_limit)),
        ),
        markers=ImageMarkers(
            placeholder="<|image|>", template_begin="<|begin_of_image|>", template_end="<|end_of_image|>"
        ),
    )


def tensors(c: Config) -> TensorMap:
    return TensorMap(NAMES, "visual.blocks.", patch_frames=c.temporal_patch_size)


def gguf_values(file: Mmproj) -> dict[str, Any]:
    values = file.values(rms_norm_eps="attention.layer_norm_epsilon", swiglu_limit="swiglu_clamp")
    values |= file.values(spatial_merge_size="spatial_merge_size")
    values |= {
        "projection_intermediate_size": file.rows("mm.up"),
        "attention_bias": "v.blk.0.attn_qkv.bias" in file.stored,
    }
    merge, size = values.get("spatial_merge_size", 2), file.keys.get("clip.vision.patch_size")
    for field, pixels in file.values(min_image_tokens="image_min_pixels", max_image_tokens="image_max_pixels").items():
        if isinstance(pixels, int) and isinstance(merge, int) and isinstance(size, int):
            values[field] = pixels // max(merge * size, 1) ** 2
    return values


NAMES = qwen3_vl.NAMES | {
    **{f"{role}_norm": f".attn.{role[0]}_norm" for role in ("query", "key")},
    **{role: f".mlp.{role}_proj" for role in ("gate", "up", "down")},
    "final_norm": "visual.post_layernorm",
    "merger": "visual.downsample",
    "merged_up": "visual.merger.proj",
    "projector_norm": "visual.merger.post_projection_norm",
    **{f"projector_{role}": f"visual.merger.{role}_proj" for role in ("gate", "up", "down")},
}
GGUF_NAMES = {"second_frame": "v.patch_embd.weight.1", "merged_up": "mm.model.fc", "projector_norm": "mm.post_norm"}
GGUF_TENSORS = TensorMap(GGUF_NAMES | {f"projector_{role}": f"mm.{role}" for role in ("gate", "up", "down")})
VISION = Vision(["glm5_next"], Config, tower, tensors, "glm5v", ["glm5-next"], gguf_values, lambda _: GGUF_TENSORS)
