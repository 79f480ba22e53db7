"""MiMo-V2.5's vision tower: grouped queries, and in most layers a window along the rows or the columns.

Its makers' two implementations differ. As in the one for SGLang, a sink is one more score, and the last norm is an
RMSNorm. The code beside the checkpoint adds the sink to the first patch's score, and then misreads areas of one colour.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ktiree.checkpoints.fields import Count, Flag, HeadDim, LayerCount, Positive, Size
from ktiree.checkpoints.vision import GELU, Mmproj, Vision, found_at
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    Activate,
    Linear,
    Merge,
    Norm,
    Normalize,
    PatchWindow,
    VisionLayer,
    VisionTower,
)
from ktiree.utils.arguments import require

from . import qwen3_vl

FULL, BY_COLUMNS = -1, 1  # Otherwise a layer's window goes by rows.


class Config(qwen3_vl.PatchesConfig):
    hidden_size: Size = 1280
    intermediate_size: Size = 4608
    num_hidden_layers: LayerCount = found_at("depth", default=28)
    num_attention_heads: Size = found_at("num_heads", default=32)
    num_key_value_heads: Size | None = None
    qk_channels: HeadDim = 64
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    fullatt_block_indexes: list[Count] = found_at("fullatt_block_indexes", default=[])
    vit_window_attn_types: list[Literal[-1, 0, 1]] | None = None
    visual_token_window_size: Annotated[int, Field(ge=1, le=2**16)] = 64
    use_sink: Flag = False

    @property
    def head_size(self) -> int:
        return self.qk_channels


def windows(c: Config) -> tuple[PatchWindow | None, ...]:
    kinds = c.vit_window_attn_types or [0] * c.num_hidden_layers
    require(len(kinds) == c.num_hidden_layers, "vit_window_attn_types must have an entry for each layer")
    return tuple(
        None
        if layer in c.fullatt_block_indexes
        else PatchWindow(radius=c.visual_token_window_size, by_columns=kind == BY_COLUMNS, sinks=c.use_sink)
        for layer, kind in enumerate(kinds)
    )


def tower(c: Config, model: ModelSpec) -> VisionTower:
    merge, mlp, rope = Merge(c.spatial_merge_size**2), c.mlp(gated=True, bias=True), qwen3_vl.rows_then_columns(c)
    heads: dict[str, Any] = {
        "num_heads": c.num_attention_heads,
        "num_kv_heads": c.num_key_value_heads or 0,
        "head_dim": c.head_size,
    }
    return c.tower(
        resize=c.resize,
        merge_size=c.spatial_merge_size,
        patch_bias=False,
        layer=VisionLayer(**heads, norm=Norm(eps=c.rms_norm_eps), mlp=mlp, rope=rope, attention_bias=True),
        windows=windows(c),
        projector=(
            Normalize("final_norm", Norm(eps=1e-6)),
            merge,
            Linear("projector_up", merge.count * c.hidden_size, bias=False),
            Activate(GELU),
            Linear("projector_down", model.hidden_size, bias=False),
        ),
        markers=qwen3_vl.MARKERS,
    )


def tensors(c: Config) -> TensorMap:
    return TensorMap(NAMES, "visual.blocks.", patch_frames=c.temporal_patch_size)


def gguf_values(file: Mmproj) -> dict[str, Any]:
    values = file.values(**qwen3_vl.GGUF_KEYS, rms_norm_eps="attention.layer_norm_epsilon")
    values |= file.values(num_key_value_heads="attention.head_count_kv", visual_token_window_size="window_size")
    kinds = np.atleast_1d(file.keys.get("clip.vision.wa_pattern_mode", [])).tolist()
    values |= {"vit_window_attn_types": kinds, "use_sink": any(".attn_sinks" in name for name in file.stored)}
    if isinstance(heads := file.keys.get("clip.vision.attention.head_count"), int) and (
        output := file.stored.get("v.blk.0.attn_out.weight")
    ):
        values["qk_channels"] = output.value_shape[-1] // max(heads, 1)
    return values | {"fullatt_block_indexes": [layer for layer, kind in enumerate(kinds) if kind == FULL]}


NAMES = {
    "patches": "visual.patch_embed.proj",
    "attention_norm": ".norm1",
    "query_key_value": ".attn.qkv",
    **{role: f".attn.{role[0]}_proj" for role in ("query", "key", "value")},
    "sinks": ".attn.sinks",
    "output": ".attn.proj",
    "ffn_norm": ".norm2",
    **{role: f".mlp.{role}_proj" for role in ("gate", "up", "down")},
    "final_norm": "visual.merger.ln_q",
    "projector_up": "visual.merger.mlp.0",
    "projector_down": "visual.merger.mlp.2",
}
GGUF_TENSORS = TensorMap({"second_frame": "v.patch_embd.weight.1", "sinks": ".attn_sinks", "projector_up": "mm.0"})
VISION = Vision(["mimo_v2"], Config, tower, tensors, "mimovl", ["mimo2"], gguf_values, lambda _: GGUF_TENSORS)
