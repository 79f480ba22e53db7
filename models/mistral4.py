"""Mistral Small 4: latent attention whose queries grow with the position, and softmax routing."""

import dataclasses
from typing import ClassVar, Literal

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, HeadDim, Positive, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    SoftmaxRouter,
)
from ktiree.modeling.spec import ModelSpec
from ktiree.utils.arguments import require

from . import deepseek_v3


class Config(deepseek_v3.LatentConfig):
    default_rope: ClassVar = {"type": "yarn", "factor": 128, "original_max_position_embeddings": 8192}
    default_rope |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}

    kv_lora_rank: HeadDim = 256
    q_lora_rank: Count | None = 1024
    first_k_dense_replace: Count = 0
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0
    scoring_func: Literal["softmax"] | None = None
    topk_method: Literal["greedy"] | None = None


def spec(c: Config) -> ModelSpec:
    require(c.n_group == c.topk_group, "softmax routing cannot choose among n_group groups")
    rope = c.rope.replace(partial_rotary_factor=None)  # It only repeats qk_rope_head_dim.
    # Mistral's params.json has `apply_scale: false`, which its config.json writes as mscale = mscale_all_dim = 1.
    # transformers and llama.cpp read that as DeepSeek means it, and make the attention scale 2.2 times too large.
    factor = rope.softmax_factor if rope.apply_yarn_scaling else 1.0
    attention = deepseek_v3.attention(c, c.build_rope(rope, c.qk_rope_head_dim), factor)
    if beta := rope.llama_4_scaling_beta:
        length = int(rope.original_max_position_embeddings or 0)
        attention = dataclasses.replace(attention, temperature_scale=beta, temperature_length=length)
    top_k, renormalize, scale = c.num_experts_per_tok, bool(c.norm_topk_prob), c.routed_scaling_factor
    router = SoftmaxRouter(num_experts=c.n_routed_experts, top_k=top_k, renormalize=renormalize, scale=scale)
    return c.model(c.layer(attention, deepseek_v3.feed_forward(c, layer, router)) for layer in c.layer_indices)


def config_from_gguf(m: Metadata) -> Config:
    sizes = {"block_count": 36, "embedding_length": 4096, "attention.kv_lora_rank": 256}
    # llama.cpp's converter leaves this key out.
    m.assume("Mistral Small 4", sizes | {"expert_feed_forward_length": 2048}, {"attention.temperature_scale": 0.1})
    m.setdefault("rope.scaling.original_context_length", m.get("context_length"))
    m.expect("attention.temperature_length", m.get("rope.scaling.original_context_length"))
    rope = m.rope_parameters() | {"llama_4_scaling_beta": m.get("attention.temperature_scale", 0)}
    return m.config(Config, rope_parameters=rope, **deepseek_v3.gguf_values(m))


GGUF = Gguf("mistral4", config_from_gguf, deepseek_v3.GGUF_TENSORS)
FAMILY = Family(["mistral4"], Config, spec, deepseek_v3.tensors, GGUF)
