"""GLM-4.5 and later: DeepSeek's routing, with ordinary attention whose heads rotate only in part."""

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Count, Flag, Positive, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Attention
from ktiree.modeling.spec import DraftHead, ModelSpec

from . import deepseek_v3


class Config(deepseek_v3.ExpertsConfig):
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive | None = 0.5
    attention_bias: Flag = False
    use_qk_norm: Flag = False
    first_k_dense_replace: Count = 1
    norm_topk_prob: Flag = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0


def attention(c: Config) -> Attention:
    qk_norm = c.norm if c.use_qk_norm else None
    return Attention(**c.heads, rope=c.build_rope(partial=True), qkv_bias=c.attention_bias, qk_norm=qk_norm)


def spec(c: Config) -> ModelSpec:
    mixer = attention(c)
    return c.model(c.layer(mixer, deepseek_v3.feed_forward(c, layer)) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c), deepseek_v3.experts(c))


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, use_qk_norm=bool(m.layers_with("attn_q_norm.weight")))


FAMILY = Family(["glm4_moe"], Config, spec, gguf=Gguf("glm4moe", config_from_gguf), mtp=Mtp(draft_head))
