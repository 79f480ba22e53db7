"""The vision tower of Qwen3-VL and of Qwen3.5 to Qwen4. Its tokens have rows and columns in the text's RoPE too."""

import math
from typing import Any

from ktiree.checkpoints.fields import Count, Size, SmallSize
from ktiree.checkpoints.vision import CLIP_MEAN, CLIP_STD, GELU, Mmproj, Pixels, Vision, VisionConfig, found_at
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
    RoundWithinArea,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW

MARKERS = ImageMarkers(placeholder="<|image_pad|>", template_begin="<|vision_start|>", template_end="<|vision_end|>")


class PatchesConfig(VisionConfig):
    """The keys of Qwen's image processor, which MiniMax-M3 and MiMo have too."""

    spatial_merge_size: SmallSize = 2
    temporal_patch_size: SmallSize = 2
    image_mean: list[float] = found_at("processor.image_mean", default=CLIP_MEAN)
    image_std: list[float] = found_at("processor.image_std", default=CLIP_STD)
    # The processor's "edges" are areas. GGUF files give neither, so the defaults are those of the published models.
    shortest_edge: Pixels = found_at("processor.size.shortest_edge", default=256**2)
    longest_edge: Pixels = found_at("processor.size.longest_edge", default=4096**2)
    min_pixels: Pixels | None = found_at("processor.min_pixels", default=None)
    max_pixels: Pixels | None = found_at("processor.max_pixels", default=None)

    @property
    def resize(self) -> RoundWithinArea:
        smallest, largest = self.min_pixels or self.shortest_edge, self.max_pixels or self.longest_edge
        return RoundWithinArea(min_pixels=smallest, max_pixels=largest, resample=self.resample)


class Config(PatchesConfig):
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: list[Count] = found_at("deepstack_visual_indexes", default=[])
    mrope_section: list[Count] | None = found_at(
        "model.text_config.rope_parameters.mrope_section", "model.text_config.rope_scaling.mrope_section", default=None
    )


def rows_then_columns(c: VisionConfig) -> AxialRope:
    return AxialRope.of([(axis, frequency) for axis in (ROW, COLUMN) for frequency in c.frequencies()])


def tower(c: Config, model: ModelSpec) -> VisionTower:
    norm, merge = Norm(eps=1e-6, is_layer_norm=True), Merge(c.spatial_merge_size**2)
    mlp = (
        Linear("projector_up", merge.count * c.hidden_size),
        Activate(GELU),
        Linear("projector_down", model.hidden_size),
    )
    usual_sections = [24, 20, 20] if c.deepstack_visual_indexes else [11, 11, 10]
    return c.tower(
        resize=c.resize,
        merge_size=c.spatial_merge_size,
        position_table=InterpolatedTable(side=math.isqrt(c.num_position_embeddings)),
        layer=VisionLayer(
            **c.heads, norm=norm, mlp=c.mlp(gated=False, bias=True), rope=rows_then_columns(c), attention_bias=True
        ),
        projector=(Normalize("final_norm", norm), merge, *mlp),
        deepstack_layers=tuple(c.deepstack_visual_indexes),
        deepstack_projector=(merge, Normalize("final_norm", norm), *mlp) if c.deepstack_visual_indexes else (),
        markers=MARKERS,
        rope_sections=tuple(c.mrope_section or usual_sections),
    )


def merger_names(prefix: str, stem: str, parts: tuple[str, ...]) -> dict[str, str]:
    roles = "final_norm", "projector_up", "projector_down"
    return {prefix + role: f"{stem}.{part}" for role, part in zip(roles, parts, strict=True)}


def tensors(c: Config) -> TensorMap:
    parts = "norm", "linear_fc1", "linear_fc2"
    names = NAMES | merger_names("", "visual.merger", parts)
    for index in range(len(c.deepstack_visual_indexes)):
        names |= merger_names(f"deepstack{index}_", f"visual.deepstack_merger_list.{index}", parts)
    return TensorMap(names, "visual.blocks.", patch_frames=c.temporal_patch_size)


def gguf_values(file: Mmproj) -> dict[str, Any]:
    flags, sections = file.keys.get("clip.vision.is_deepstack_layers"), file.text_keys.get("rope.dimension_sections")
    return file.values(**GGUF_KEYS) | {
        "num_position_embeddings": file.rows("v.position_embd"),
        "deepstack_visual_indexes": [at for at, flag in enumerate(flags) if flag] if isinstance(flags, list) else [],
        "mrope_section": sections[:3] if isinstance(sections, list) else None,
    }


def gguf_tensors(c: Config) -> TensorMap:
    names = {"second_frame": "v.patch_embd.weight.1", "projector_up": "mm.0"}
    for index, layer in enumerate(c.deepstack_visual_indexes):
        names |= merger_names(f"deepstack{index}_", f"v.deepstack.{layer}", ("norm", "fc1", "fc2"))
    return TensorMap(names)


NAMES = {
    "patches": "visual.patch_embed.proj",
    "position_table": "visual.pos_embed",
    "attention_norm": ".norm1",
    "query_key_value": ".attn.qkv",
    **{role: f".attn.{role[0]}" for role in ("query", "key", "value")},
    "output": ".attn.proj",
    "ffn_norm": ".norm2",
    "up": ".mlp.linear_fc1",
    "down": ".mlp.linear_fc2",
}
GGUF_KEYS = {
    "spatial_merge_size": "spatial_merge_size",
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
}
MODEL_TYPES = ["qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"]
ARCHITECTURES = ["qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"]
VISION = Vision(MODEL_TYPES, Config, tower, tensors, "qwen3vl_merger", ARCHITECTURES, gguf_values, gguf_tensors)
