"""Kimi Linear: Kimi delta attention in three layers of four, and latent attention without RoPE in the fourth."""

from typing import Annotated, Literal

from pydantic import Field

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, HeadDim, Length, Positive, Size, SmallSize, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Op, Rope
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import ModelSpec
from ktiree.utils.arguments import multiple

from . import deepseek_v3, glm5_next


class LinearAttentionConfig(glm5_next.LinearAttentionConfig):
    kda_layers: list[int] | None = None  # Counted from 1.
    gate_lower_bound: None = None


class Config(deepseek_v3.LatentConfig):
    hidden_act: Literal["silu", "swish"] = "silu"  # It is also that of the convolution.
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Annotated[Length, Field(ge=1)] = named(
        "max_position_embeddings", "model_max_length", default=2048
    )
    q_lora_rank: Count | None = None
    mla_use_nope: Literal[True] = True
    n_routed_experts: ExpertCount = named("n_routed_experts", "num_experts", "num_local_experts")
    num_experts_per_tok: Size = named("num_experts_per_tok", "num_experts_per_token")
    n_shared_experts: Count = named("n_shared_experts", "num_shared_experts", default=1)
    norm_topk_prob: Flag = named("norm_topk_prob", "moe_renormalize", default=True)
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    n_group: Size = named("n_group", "num_expert_group", default=1)
    topk_group: Size = 1
    routed_scaling_factor: Positive = 2.446
    first_k_dense_replace: Count = 1
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    linear_attn_config: LinearAttentionConfig = LinearAttentionConfig()
    linear_num_heads: Size = 32
    linear_head_dim: HeadDim = 128
    linear_conv_kernel_dim: SmallSize = 4

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        listed = self.linear_attn_config.kda_layers
        return layer % 4 > 0 or layer == 0 if listed is None else layer + 1 in listed


def mixer(c: Config, layer: int) -> Op:
    if c.is_linear(layer):
        usual = c.linear_num_heads, c.linear_head_dim, c.linear_conv_kernel_dim
        return c.linear_attn_config.mixer(*usual, None, c.norm)
    multiple("qk_rope_head_dim", c.qk_rope_head_dim, 2)
    return deepseek_v3.attention(c, Rope(inv_freq=(0.0,) * (c.qk_rope_head_dim // 2)), 1.0)  # They never rotate.


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(mixer(c, layer), deepseek_v3.feed_forward(c, layer)) for layer in c.layer_indices)


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("expert_weights_norm", True)
    return m.config(Config, **deepseek_v3.gguf_values(m), **glm5_next.gguf_values(m))


NAMES: TensorNames = {
    **deepseek_v3.NAMES,
    **glm5_next.LINEAR_NAMES,
    "router": [".block_sparse_moe.gate", ".mlp.gate"],
    "route_bias": [f".{block}.gate.e_score_correction_bias" for block in ("block_sparse_moe", "mlp")],
    **{
        prefix + role: [f".{block}.{module}{role}_proj" for block in ("mlp", "block_sparse_moe")]
        for prefix, module in [("", ""), ("shared_", "shared_experts.")]
        for role in ("gate", "up", "down")
    },
}
GGUF = Gguf("kimi-linear", config_from_gguf, TensorMap(glm5_next.GGUF_NAMES))
FAMILY = Family(["kimi_linear"], Config, spec, TensorMap(NAMES), GGUF)
