"""Dense Qwen3.5 and 3.6: a gated delta net in three layers of four, and gated attention in the fourth."""

from typing import Any, Literal

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Flag, HeadDim, Off, Positive, Size, SmallSize
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    Attention,
    GatedDeltaNet,
    Indexer,
    Op,
)
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.utils.arguments import require


class Config(DecoderConfig):
    head_dim: HeadDim = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # It is also that of the delta net's convolution.
    partial_rotary_factor: Positive | None = 0.25
    layer_types: list[Literal["full_attention", "linear_attention", "indexed_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_key_head_dim: HeadDim = 128
    linear_num_value_heads: Size = 32
    linear_value_head_dim: HeadDim = 128
    linear_conv_kernel_dim: SmallSize = 4
    tiled_value_heads: Flag = False  # llama.cpp's converter reorders them.
    attention_bias: Off = False
    attn_output_gate: Literal[True] = True
    use_sliding_window: Off = False


def attention(c: Config, indexer: Indexer | None = None) -> Attention:
    return Attention(**c.heads, rope=c.build_rope(partial=True), qk_norm=c.norm, output_gate=True, indexer=indexer)


def mixer(c: Config, layer: int, indexer: Indexer | None = None, sigmoid_gate: bool = False) -> Op:
    is_linear = c.layer_types[layer] == "linear_attention" if c.layer_types else (layer + 1) % c.full_attention_interval
    if not is_linear:
        require(indexer or "indexed_attention" not in (c.layer_types or []), "this family has no indexed_attention")
        return attention(c, indexer)
    return GatedDeltaNet(
        num_key_heads=c.linear_num_key_heads,
        key_head_dim=c.linear_key_head_dim,
        num_value_heads=c.linear_num_value_heads,
        value_head_dim=c.linear_value_head_dim,
        conv_kernel_size=c.linear_conv_kernel_dim,
        norm=c.norm,
        sigmoid_gate=sigmoid_gate,
        tiled_value_heads=c.tiled_value_heads,
    )


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(mixer(c, layer), c.mlp()) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c), c.mlp())


def gguf_values(m: Metadata) -> dict[str, Any]:
    m.get("rope.dimension_sections", None)  # For text, all sections of M-RoPE have the same position.
    period = m.size("full_attention_interval", 4)
    return {
        "layer_types": m.layer_types("attention.recurrent_layers", "linear_attention", period),
        "linear_num_key_heads": m.get("ssm.group_count"),
        "linear_key_head_dim": m.get("ssm.state_size"),
        "linear_num_value_heads": m.get("ssm.time_step_rank"),
        "linear_value_head_dim": m.size("ssm.inner_size") // max(m.size("ssm.time_step_rank"), 1),
        "linear_conv_kernel_dim": m.get("ssm.conv_kernel"),
        "num_key_value_heads": m.where_used("attention.head_count_kv"),
        "tiled_value_heads": m.get("ssm.v_head_reordered", True),
    }


NAMES: TensorNames = {
    "mixed": ".linear_attn.in_proj_qkv",
    "output_gate": ".linear_attn.in_proj_z",
    "beta": ".linear_attn.in_proj_b",
    "step": ".linear_attn.in_proj_a",
    "convolution": ".linear_attn.conv1d",
    "decay_rate": ".linear_attn.A_log",
    "step_offset": ".linear_attn.dt_bias",
    "output_norm": ".linear_attn.norm",
    "output": [".self_attn.o_proj", ".linear_attn.out_proj"],
}
MTP_NAMES = {
    "draft_embedding_norm": "mtp.pre_fc_norm_embedding",
    "draft_hidden_norm": "mtp.pre_fc_norm_hidden",
    "draft_projection": "mtp.fc",
    "final_norm": "mtp.norm",
}
MTP = Mtp(draft_head, MTP_NAMES, "mtp.layers.")
GGUF = Gguf("qwen35", lambda m: m.config(Config, **gguf_values(m)))
FAMILY = Family(["qwen3_5", "qwen3_5_text"], Config, spec, TensorMap(NAMES, norms_add_one=True), GGUF, mtp=MTP)
