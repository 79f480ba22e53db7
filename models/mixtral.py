"""Mixtral: Mistral's attention, and a softmax over the chosen experts."""

from pydantic import AliasChoices, Field

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, Length, Positive, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention, MoE, SoftmaxRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec

from . import llama


class Config(DecoderConfig):
    num_local_experts: ExpertCount = Field(8, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Size = 2
    sliding_window: Length | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 1e6


def spec(c: Config) -> ModelSpec:
    attention = Attention(**c.heads, rope=c.build_rope(), sliding_window=c.sliding_window or 0)
    router = SoftmaxRouter(num_experts=c.num_local_experts, top_k=c.num_experts_per_tok, renormalize=True)
    return c.model([c.layer(attention, MoE(router=router, expert=c.mlp()))] * c.num_hidden_layers)


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, sliding_window=m.get("attention.sliding_window", 0))


TENSORS = TensorMap({"router": [".block_sparse_moe.gate", ".mlp.gate"]})
GGUF = Gguf("llama", config_from_gguf, llama.GGUF_TENSORS, has_experts=True)
FAMILY = Family(["mixtral"], Config, spec, TENSORS, GGUF)
