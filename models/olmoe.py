"""OLMoE: queries and keys are normalized across all heads."""

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, Flag, Off, Positive, Size, named
from ktiree.modeling.layers import Attention, MoE, SoftmaxRouter
from ktiree.modeling.spec import ModelSpec


class Config(DecoderConfig):
    attention_bias: Flag = False
    clip_qkv: Off = None
    num_experts: ExpertCount = named("num_experts", "num_local_experts")
    num_experts_per_tok: Size
    norm_topk_prob: Flag = False
    rms_norm_eps: Positive = 1e-5


def spec(c: Config) -> ModelSpec:
    bias = c.attention_bias
    attention = Attention(**c.heads, rope=c.build_rope(), qkv_bias=bias, output_bias=bias, full_qk_norm=c.norm)
    router = SoftmaxRouter(num_experts=c.num_experts, top_k=c.num_experts_per_tok, renormalize=c.norm_topk_prob)
    return c.model([c.layer(attention, MoE(router=router, expert=c.mlp()))] * c.num_hidden_layers)


FAMILY = Family(["olmoe"], Config, spec, gguf=Gguf("olmoe", lambda m: m.config(Config)))
