"""GLM-5.3-Flash: Kimi delta attention, GLM-5's attention without RoPE in every fourth layer, and hyper-connections."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import HeadDim, Section, Size, SmallSize
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Indexer, KimiDeltaAttention, Op, RMSNorm, Rope
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.utils.arguments import require

from . import deepseek_v3, deepseek_v4, deepseek_v32, glm_moe_dsa

LowerBound = Annotated[float, Field(ge=-1e30, le=0)]


class LinearAttentionConfig(Section):
    """The published config has this in place of the keys that start with `linear_`."""

    num_heads: Size | None = None
    head_dim: HeadDim | None = None
    short_conv_kernel_size: SmallSize | None = None
    gate_lower_bound: LowerBound | None = None
    safe_gate: Literal[True] = True

    def mixer(self, heads: int, head_dim: int, taps: int, lower_bound: float | None, norm: RMSNorm) -> Op:
        """Takes the values of the other keys, which hold where this section is silent."""
        heads, head_dim = self.num_heads or heads, self.head_dim or head_dim
        return KimiDeltaAttention(
            num_key_heads=heads,
            key_head_dim=head_dim,
            num_value_heads=heads,
            value_head_dim=head_dim,
            conv_kernel_size=self.short_conv_kernel_size or taps,
            norm=norm,
            sigmoid_gate=True,
            gate_lower_bound=(lower_bound if self.gate_lower_bound is None else self.gate_lower_bound) or 0.0,
        )


class Config(glm_moe_dsa.SharingConfig, deepseek_v4.StreamsConfig):
    hidden_act: Literal["silu", "swish"] = "silu"  # It is also that of the convolution.
    q_lora_rank: Size = 1536
    qk_rope_head_dim: Literal[0] = 0
    layer_types: list[deepseek_v32.IndexedType | Literal["linear_attention"]] | None = None
    index_kpool: Size = 16
    index_kpool_always_select_tail: Literal[True] = True
    mhc: Literal[True] = True
    linear_attn_config: LinearAttentionConfig | None = None
    linear_num_heads: Size = 64
    linear_head_dim: HeadDim = 128
    linear_conv_kernel_dim: SmallSize = 4
    linear_lower_bound: LowerBound | None = -5.0


def attention(c: Config, indexer: Indexer) -> Op:
    require(c.index_topk % c.index_kpool == 0, "index_topk must be a multiple of index_kpool")
    pooling = dataclasses.replace(indexer, top_k=c.index_topk // c.index_kpool, pool_size=c.index_kpool)
    return dataclasses.replace(deepseek_v3.attention(c, Rope(), 1.0, pooling), norm=c.norm)


def mixer(c: Config, layer: int) -> Op:
    is_linear = c.layer_types[layer] == "linear_attention" if c.layer_types else (layer + 1) % 4 > 0
    if not is_linear:
        return attention(c, c.indexer(layer))
    usual = c.linear_num_heads, c.linear_head_dim, c.linear_conv_kernel_dim, c.linear_lower_bound
    return (c.linear_attn_config or LinearAttentionConfig()).mixer(*usual, c.norm)


def spec(c: Config) -> ModelSpec:
    layers = (c.layer(mixer(c, layer), deepseek_v3.feed_forward(c, layer)) for layer in c.layer_indices)
    return c.model(layers, connection=dataclasses.replace(c.connection, ends_with_mean=True))


def draft_head(c: Config) -> DraftHead:
    """The head has a plain residual, with no streams."""
    return c.mtp_head(attention(c, c.own_indexer), deepseek_v3.experts(c))


def gguf_values(m: Metadata) -> dict[str, Any]:
    return {
        "num_key_value_heads": None,
        "layer_types": [
            "full_attention" if each else "linear_attention" for each in m.per_layer("attention.head_count_kv")
        ],
        "linear_num_heads": m.get("attention.head_count"),
        "linear_head_dim": m.get("kda.head_dim"),
        "linear_conv_kernel_dim": m.get("ssm.conv_kernel"),
    }


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("rope.dimension_count", 0)
    m.expect("attention.indexer.kpool_select_tail", True)
    m.expect("kda.safe_gate", True)
    m.expect("swiglu_clamp_shexp", m.get("swiglu_clamp_exp", 0))
    return m.config(
        Config,
        **glm_moe_dsa.gguf_values(m),
        **gguf_values(m),
        index_kpool=m.get("attention.indexer.kpool"),
        linear_lower_bound=m.get("kda.gate_lower_bound", 0),
        swiglu_limit=m.get("swiglu_clamp_exp", 0),
    )


PARTS = {"query": "q", "key": "k", "value": "v"}
LINEAR_NAMES: TensorNames = {
    **{f"mixed_{part}": f".self_attn.{letter}_proj" for part, letter in PARTS.items()},
    **{f"{part}_convolution": f".self_attn.{letter}_conv1d" for part, letter in PARTS.items()},
    "convolution": ".self_attn.conv1d",
    "beta": ".self_attn.b_proj",
    "step_latent": [".self_attn.f_a_proj", ".self_attn.forget_gate.f_a_proj"],
    "step": [".self_attn.f_b_proj", ".self_attn.forget_gate.f_b_proj"],
    "step_offset": [".self_attn.dt_bias", ".self_attn.forget_gate.dt_bias"],
    "decay_rate": [".self_attn.A_log", ".self_attn.forget_gate.A_log"],
    "output_gate_latent": ".self_attn.g_a_proj",
    "output_gate": ".self_attn.g_b_proj",
    "output_norm": ".self_attn.o_norm",
}
NAMES: TensorNames = {
    **deepseek_v32.NAMES,
    **deepseek_v4.STREAM_NAMES,
    **LINEAR_NAMES,
    "index_gate": ".self_attn.indexer.index_kpool_compress_gate",
    "index_pool_biases": ".self_attn.indexer.index_kpool_compress_ape",
}
GGUF_NAMES = {
    **{f"mixed_{part}": f".attn_{letter}" for part, letter in PARTS.items()},
    **{f"{part}_convolution": f".ssm_conv1d_{letter}" for part, letter in PARTS.items()},
    "step_latent": ".ssm_f_a",
    "step": ".ssm_f_b",
    "output_gate_latent": ".ssm_g_a",
    "output_gate": ".ssm_g_b",
}
GGUF = Gguf("glm5-next", config_from_gguf, TensorMap(GGUF_NAMES))
FAMILY = Family(["glm5_next", "glm5_next_text"], Config, spec, TensorMap(NAMES), GGUF, mtp=Mtp(draft_head))
