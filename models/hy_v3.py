"""Tencent's Hy3: Qwen3's attention, and DeepSeek's sigmoid routing in one group, with a shared expert."""

from typing import Literal

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, HeadDim, Off, Positive, Size, named
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec

from . import deepseek_v3


class Config(deepseek_v3.ExpertsConfig):
    head_dim: HeadDim = 128
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 11158840.0
    attention_bias: Off = False
    mlp_bias: Off = False
    qk_norm: Literal[True] = True
    moe_router_use_sigmoid: Literal[True] = True
    n_routed_experts: ExpertCount = named("n_routed_experts", "num_experts", "num_local_experts")
    n_shared_experts: Count = named("n_shared_experts", "num_shared_experts", default=1)
    routed_scaling_factor: Positive = named("routed_scaling_factor", "router_scaling_factor", default=2.826)
    norm_topk_prob: Flag = named("norm_topk_prob", "route_norm", default=True)
    first_k_dense_replace: Count = 1
    n_group: Size = 1
    topk_group: Size = 1


def attention(c: Config) -> Attention:
    return Attention(**c.heads, rope=c.build_rope(), qk_norm=c.norm)


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(attention(c), deepseek_v3.feed_forward(c, layer)) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c), deepseek_v3.experts(c))


NAMES: TensorNames = {  # As Tencent publishes them, and as transformers holds them.
    "router": [".mlp.router.gate", ".mlp.gate"],
    "route_bias": [".mlp.expert_bias", ".mlp.e_score_correction_bias"],
    **{
        f"shared_{role}": [f".mlp.shared_mlp.{role}_proj", f".mlp.shared_experts.{role}_proj"]
        for role in ("gate", "up", "down")
    },
}
GGUF, MTP = Gguf("hy_v3", lambda m: m.config(Config)), Mtp(draft_head, {"final_norm": ".final_layernorm"})
FAMILY = Family(["hy_v3"], Config, spec, TensorMap(NAMES), GGUF, mtp=MTP)
