"""Dense Qwen3: Qwen2 with a norm on each head of the queries and the keys."""

import dataclasses

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Flag, HeadDim
from ktiree.modeling.layers import Attention
from ktiree.modeling.spec import ModelSpec

from . import qwen2


class Config(qwen2.Config):
    head_dim: HeadDim = 128
    attention_bias: Flag = False


def attention(c: qwen2.Config, layer: int, bias: bool) -> Attention:
    return dataclasses.replace(qwen2.attention(c, layer, bias), output_bias=bias, qk_norm=c.norm)


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(attention(c, layer, c.attention_bias), c.mlp()) for layer in c.layer_indices)


FAMILY = Family(["qwen3"], Config, spec, gguf=Gguf("qwen3", lambda m: m.config(Config)))
