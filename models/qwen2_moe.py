"""Qwen1.5 and Qwen2 MoE: Qwen2 with routed experts, and a shared one that has a sigmoid gate."""

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    MLP,
    MoE,
    SoftmaxRouter,
)
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec

from . import qwen2


class ExpertsConfig(DecoderConfig):
    """The keys that all of Qwen's models with experts have."""

    num_experts: ExpertCount = named("num_experts", "num_local_experts")
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


class Config(qwen2.Config, ExpertsConfig):
    qkv_bias: Flag = True

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < self.max_window_layers


def feed_forward(c: ExpertsConfig, layer: int) -> MLP | MoE:
    if layer in (c.mlp_only_layers or []) or (layer + 1) % c.decoder_sparse_step:
        return c.mlp()
    return experts(c)


def experts(c: ExpertsConfig) -> MoE:
    router = SoftmaxRouter(num_experts=c.num_experts, top_k=c.num_experts_per_tok, renormalize=c.norm_topk_prob)
    shared = c.mlp(c.shared_expert_intermediate_size) if c.shared_expert_intermediate_size else None
    return MoE(
        router=router, expert=c.mlp(c.moe_intermediate_size), shared_expert=shared, shared_expert_gate=bool(shared)
    )


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(qwen2.attention(c, i, c.qkv_bias), feed_forward(c, i)) for i in c.layer_indices)


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, qkv_bias=bool(m.layers_with("attn_q.bias") or m.layers_with("attn_qkv.bias")))


NAMES = {f"shared_{role}": f".mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")}
NAMES["shared_router"] = ".mlp.shared_expert_gate"
FAMILY = Family(["qwen2_moe"], Config, spec, TensorMap(NAMES), Gguf("qwen2moe", config_from_gguf))
