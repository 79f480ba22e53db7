"""LFM2-MoE: gated short convolutions in most layers, attention in the others, and sigmoid routing."""

from typing import Literal

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, Off, Positive, Size, SmallSize, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention, MoE, ShortConv, SigmoidRouter
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import Layer, ModelSpec


class Config(DecoderConfig):
    layer_types: list[Literal["conv", "full_attention"]]
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = named("rms_norm_eps", "norm_eps", default=1e-5)
    rope_theta: Theta | None = 1e6
    tie_word_embeddings: Flag = named("tie_embedding", "tie_word_embeddings", default=True)
    conv_kernel_size: SmallSize = named("conv_kernel_size", "conv_L_cache", default=3)
    conv_bias: Off = False
    num_dense_layers: Count = 2
    num_experts: ExpertCount
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    use_expert_bias: Literal[True] = True
    norm_topk_prob: Flag = True
    routed_scaling_factor: Positive = 1.0


def layer(c: Config, index: int) -> Layer:
    top_k, scale = c.num_experts_per_tok, c.routed_scaling_factor
    router = SigmoidRouter(num_experts=c.num_experts, top_k=top_k, renormalize=c.norm_topk_prob, scale=scale)
    ffn = c.mlp() if index < c.num_dense_layers else MoE(router=router, expert=c.mlp(c.moe_intermediate_size))
    if c.layer_types[index] == "conv":
        return c.layer(ShortConv(kernel_size=c.conv_kernel_size), ffn)
    return c.layer(Attention(**c.heads, rope=c.build_rope(), qk_norm=c.norm), ffn)


def spec(c: Config) -> ModelSpec:
    return c.model(layer(c, index) for index in c.layer_indices)


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("expert_weights_norm", True)
    return m.config(
        Config,
        layer_types=["full_attention" if each else "conv" for each in m.per_layer("attention.head_count_kv")],
        num_key_value_heads=m.where_used("attention.head_count_kv"),
        conv_kernel_size=m.get("shortconv.l_cache"),
        num_dense_layers=m.get("leading_dense_block_count", 0),
    )


NAMES: TensorNames = {
    "final_norm": "model.embedding_norm",
    "attention_norm": ".operator_norm",
    **{f"{role}_norm": f".self_attn.{role[0]}_layernorm" for role in ("query", "key")},
    "input": ".conv.in_proj",
    "convolution": ".conv.conv",
    "output": [".self_attn.out_proj", ".conv.out_proj"],
    "ffn_norm": ".ffn_norm",
    "router": ".feed_forward.gate",
    "route_bias": ".feed_forward.expert_bias",
    **{role: f".feed_forward.w{number}" for number, role in enumerate(("gate", "down", "up"), 1)},
}
GGUF_NAMES: TensorNames = {
    "final_norm": ["token_embd_norm", "output_norm"],
    "input": ".shortconv.in_proj",
    "convolution": ".shortconv.conv",
    "output": [".attn_output", ".shortconv.out_proj"],
}
FAMILY = Family(["lfm2_moe"], Config, spec, TensorMap(NAMES), Gguf("lfm2moe", config_from_gguf, TensorMap(GGUF_NAMES)))
