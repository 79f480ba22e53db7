"""DeepSeek-V3, R1, Kimi-K2 and K2.5: latent attention, sigmoid routing within groups, and shared experts."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, HeadDim, Off, Positive, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    MLP,
    Indexer,
    LatentAttention,
    MoE,
    RMSNorm,
    Rope,
    SigmoidRouter,
    SoftmaxRouter,
)
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.utils.arguments import require


class ExpertsConfig(DecoderConfig):
    """The keys of DeepSeek's experts, which other families have too."""

    n_routed_experts: ExpertCount = named("n_routed_experts", "num_local_experts")
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 3
    norm_topk_prob: Flag | None = True
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


class LatentConfig(ExpertsConfig):
    kv_lora_rank: HeadDim = 512
    q_lora_rank: Count | None = 1536
    qk_nope_head_dim: HeadDim
    qk_rope_head_dim: Annotated[Count, Field(le=4096)]
    v_head_dim: HeadDim
    rope_interleave: Flag | None = True
    attention_bias: Off = False
    moe_layer_freq: Literal[1] | list[Literal[1]] | None = 1


class Config(LatentConfig):
    scoring_func: Literal["sigmoid"] | None = None
    topk_method: Literal["noaux_tc"] | None = None


def attention(c: LatentConfig, rope: Rope, factor: float, indexer: Indexer | None = None) -> LatentAttention:
    return LatentAttention(
        num_heads=c.num_attention_heads,
        qk_nope_head_dim=c.qk_nope_head_dim,
        v_head_dim=c.v_head_dim,
        kv_lora_rank=c.kv_lora_rank,
        q_lora_rank=c.q_lora_rank or 0,
        norm=RMSNorm(eps=1e-6),  # transformers ignores rms_norm_eps here.
        scale=(c.qk_nope_head_dim + c.qk_rope_head_dim) ** -0.5 * factor,
        rope=rope,
        indexer=indexer,
    )


def build_rope(c: LatentConfig) -> Rope:
    require(c.qk_rope_head_dim, "qk_rope_head_dim must be positive")
    return c.build_rope(head_dim=c.qk_rope_head_dim)


def feed_forward(c: ExpertsConfig, layer: int, router: SoftmaxRouter | None = None) -> MLP | MoE:
    is_dense = c.mlp_layer_types[layer] == "dense" if c.mlp_layer_types else layer < c.first_k_dense_replace
    return c.mlp() if is_dense else experts(c, router)


def experts(c: ExpertsConfig, router: SoftmaxRouter | None = None) -> MoE:
    sigmoid = SigmoidRouter(
        num_experts=c.n_routed_experts,
        top_k=c.num_experts_per_tok,
        renormalize=bool(c.norm_topk_prob),
        scale=c.routed_scaling_factor,
        n_group=c.n_group,
        topk_group=c.topk_group,
    )
    shared = c.mlp(c.n_shared_experts * c.moe_intermediate_size) if c.n_shared_experts else None
    return MoE(router=router or sigmoid, expert=c.mlp(c.moe_intermediate_size), shared_expert=shared)


def spec(c: Config) -> ModelSpec:
    mixer = attention(c, build_rope(c), c.rope.softmax_factor)
    return c.model(c.layer(mixer, feed_forward(c, layer)) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c, build_rope(c), c.rope.softmax_factor), experts(c))


def gguf_values(m: Metadata) -> dict[str, Any]:
    # Older files give the expanded heads' sizes under the keys that now give the latents'.
    key_dim, value_dim = (
        m.size(f"{key}_mla", m.size(key, 0)) for key in ("attention.key_length", "attention.value_length")
    )
    rope_dim = m.size("rope.dimension_count")
    return {"qk_nope_head_dim": key_dim - rope_dim, "qk_rope_head_dim": rope_dim, "v_head_dim": value_dim}


def assume_groups(m: Metadata, name: str) -> None:
    """Converters wrote neither the groups nor YaRN's betas until late in 2025."""
    m.assume(name, SIZES | {"expert_count": 256}, {"expert_group_count": 8, "expert_group_used_count": 4})


def config_from_gguf(m: Metadata) -> Config:
    assume_groups(m, "DeepSeek-V3")
    yarn = {"rope.scaling.yarn_beta_fast": 1} if m.get("rope.scaling.type", None) == "yarn" else {}
    kimi = {"expert_group_count": 1, "expert_group_used_count": 1, "rope.freq_base": 50000}
    m.assume("Kimi-K2", SIZES | {"expert_count": 384}, kimi | yarn)
    return m.config(Config, **gguf_values(m))


def glm_from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    """Ollama's GLM-4.7-Flash has the sizes of the heads and of the latents the other way round."""
    head_dim = keys.get("deepseek2.attention.key_length")
    sizes = {f"deepseek2.attention.{key}": head_dim for key in ("key_length_mla", "value_length_mla", "value_length")}
    return sizes | {"tokenizer.ggml.pre": "glm4"}


def tensors(c: LatentConfig) -> TensorMap:
    return TensorMap(NAMES, rope_interleaved=bool(c.rope_interleave))


SIZES = {"block_count": 61, "embedding_length": 7168, "expert_used_count": 8}
NAMES: TensorNames = {
    "query": [".self_attn.q_b_proj", ".self_attn.q_proj"],
    "query_latent": ".self_attn.q_a_proj",
    "query_latent_norm": ".self_attn.q_a_layernorm",
    "latent": ".self_attn.kv_a_proj_with_mqa",
    "latent_norm": ".self_attn.kv_a_layernorm",
    "key_value": ".self_attn.kv_b_proj",
}
GGUF_TENSORS = TensorMap(rope_interleaved=True)
GGUF = Gguf("deepseek2", config_from_gguf, GGUF_TENSORS, ollama={"glm4moelite": glm_from_ollama})
FAMILY = Family(["deepseek_v3", "kimi_k2", "kimi_k25"], Config, spec, tensors, GGUF, mtp=Mtp(draft_head))
