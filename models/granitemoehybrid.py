"""Granite 4.0-H: Granite with Mamba-2 in most layers, attention without RoPE in the others, and a shared expert."""

import dataclasses
from typing import Literal

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, Flag, HeadDim, Off, Size, SmallSize
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import MLP, Mamba2, MoE, Op, Rope
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import ModelSpec

from . import granite, granitemoe, llama, nemotron_h


class Config(granitemoe.Config):
    layer_types: list[Literal["linear_attention", "mamba", "full_attention", "attention"]]
    position_embedding_type: Literal["rope", "nope"] | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_d_head: HeadDim | Literal["auto"] = "auto"
    mamba_expand: SmallSize = 2
    mamba_d_state: HeadDim = 256
    mamba_n_groups: Size = 1
    mamba_d_conv: SmallSize = 4
    mamba_conv_bias: Flag = True
    mamba_proj_bias: Off = False
    time_step_limit: nemotron_h.TimeStepLimit | None = None


def mixer(c: Config, kind: str) -> Op:
    if kind in ("full_attention", "attention"):
        attention = llama.attention(c, c.attention_multiplier)
        return attention if c.position_embedding_type == "rope" else dataclasses.replace(attention, rope=Rope())
    return Mamba2(
        num_heads=c.mamba_n_heads,
        head_dim=c.mamba_expand * c.hidden_size // c.mamba_n_heads if c.mamba_d_head == "auto" else c.mamba_d_head,
        state_size=c.mamba_d_state,
        n_groups=c.mamba_n_groups,
        conv_kernel_size=c.mamba_d_conv,
        conv_bias=c.mamba_conv_bias,
        norm=c.norm,
        time_step_limit=nemotron_h.time_step_limit(c.time_step_limit),
    )


def feed_forward(c: Config) -> MLP | MoE:
    shared = c.mlp(c.shared_intermediate_size)
    return dataclasses.replace(granitemoe.experts(c), shared_expert=shared) if c.num_local_experts else shared


def spec(c: Config) -> ModelSpec:
    return granite.model(c, [c.layer(mixer(c, kind), feed_forward(c)) for kind in c.layer_types])


def config_from_gguf(m: Metadata) -> Config:
    for key in ("expert_count", "expert_used_count") if not m.has_experts else ():
        m.setdefault(key, 0)
    fields = "mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv", "mamba_conv_bias"
    return m.config(
        Config,
        **granite.gguf_values(m),
        **dict(zip(fields, nemotron_h.mamba_sizes(m), strict=True)),
        layer_types=["attention" if each else "mamba" for each in m.per_layer("attention.head_count_kv")],
        num_key_value_heads=m.where_used("attention.head_count_kv"),
        position_embedding_type="rope" if m.get("rope.scaling.finetuned", True) else "nope",
        shared_intermediate_size=m.get("expert_shared_feed_forward_length"),
    )


NAMES: TensorNames = {
    **granitemoe.TENSORS.names,
    **nemotron_h.mamba_names(".mamba"),
    "output": [".self_attn.o_proj", ".mamba.out_proj"],
    **dict.fromkeys(("gate_and_up", "shared_gate_and_shared_up"), ".shared_mlp.input_linear"),
    **dict.fromkeys(("down", "shared_down"), ".shared_mlp.output_linear"),
}
GGUF = Gguf("granitehybrid", config_from_gguf, llama.GGUF_TENSORS, pre_tokenizers=granite.PRE_TOKENIZERS)
FAMILY = Family(["granitemoehybrid"], Config, spec, TensorMap(NAMES), GGUF)
