"""MiniMax-M2: queries and keys are normalized across all heads and rotate in part, and routing is by sigmoid."""

from typing import Literal

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, HeadDim, Off, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention, MoE, SigmoidRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec


class Config(DecoderConfig):
    head_dim: HeadDim = 128
    rotary_dim: HeadDim | None = None
    rope_theta: Theta | None = 5e6
    num_local_experts: ExpertCount = named("num_local_experts", "num_experts")
    num_experts_per_tok: Size
    scoring_func: Literal["sigmoid"] | None = None
    use_routing_bias: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] | None = None
    shared_intermediate_size: Off = 0
    sliding_window: Off = None


def spec(c: Config) -> ModelSpec:
    rope = c.build_rope(c.rope.replace(rotary_dim=c.rotary_dim or c.rope.rotary_dim), partial=True)
    attention = Attention(**c.heads, rope=rope, full_qk_norm=c.norm)
    router = SigmoidRouter(num_experts=c.num_local_experts, top_k=c.num_experts_per_tok, renormalize=True)
    return c.model([c.layer(attention, MoE(router=router, expert=c.mlp()))] * c.num_hidden_layers)


def config_from_gguf(m: Metadata) -> Config:
    m.get("feed_forward_length", None)
    return m.config(Config, intermediate_size=m.get("expert_feed_forward_length"))


NAMES = {
    "router": [".block_sparse_moe.gate", ".mlp.gate"],
    "route_bias": [".block_sparse_moe.e_score_correction_bias", ".mlp.e_score_correction_bias"],
}
FAMILY = Family(["minimax_m2"], Config, spec, TensorMap(NAMES), Gguf("minimax-m2", config_from_gguf))
