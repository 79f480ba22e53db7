"""DeepSeek-V4: sliding-window and compressed attention, hyper-connections, and hash routing in the first layers."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import (
    Count,
    ExpertCount,
    Flag,
    HeadDim,
    IndexDim,
    Length,
    NonNegative,
    Off,
    Positive,
    Size,
    StreamCount,
    named,
)
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import CompressedAttention, HashRouter, HyperConnections, Indexer, MoE, Rope, SigmoidRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.tables.activations import Activation, name_in_config, named_activation
from ktiree.utils.arguments import require

LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
BY_RATIO: dict[int, LayerType] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


class StreamsConfig(DecoderConfig):
    """The keys of hyper-connections and of the clamped activation, which GLM-5.3 has too."""

    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Annotated[Size, Field(le=1000)] = 20
    hc_eps: Positive = 1e-6
    swiglu_limit: NonNegative = 10.0

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("hidden_act", self.hidden_act), self.swiglu_limit)

    @property
    def connection(self) -> HyperConnections:
        return HyperConnections(
            num_streams=self.hc_mult, sinkhorn_iters=self.hc_sinkhorn_iters, sinkhorn_eps=self.hc_eps
        )


class Config(StreamsConfig):
    num_key_value_heads: Literal[1] = 1
    head_dim: HeadDim = 512
    q_lora_rank: Size = 1024
    qk_rope_head_dim: HeadDim | None = None
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Annotated[Length, Field(ge=1)] = 128
    layer_types: list[LayerType] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # Those of layers for multi-token prediction may follow.
    compress_rates: dict[LayerType, Size] | None = None
    compress_rate_csa: Size | None = None
    compress_rate_hca: Size | None = None
    compress_rope_theta: Theta = 160000.0
    index_n_heads: Size = 64
    index_head_dim: IndexDim = 128
    index_topk: Size = 512
    n_routed_experts: ExpertCount = named("n_routed_experts", "num_local_experts")
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    norm_topk_prob: Flag = True
    routed_scaling_factor: Positive = 1.5
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count | None = None
    scoring_func: Literal["sqrtsoftplus"] | None = None
    attention_bias: Off = False
    mlp_bias: Off = False


def build_rope(c: Config, is_compressed: bool) -> Rope:
    """Only the layers with compressed tokens have a scaled RoPE, and it has no attention factor."""
    rope = c.rope_for("compress" if is_compressed else "main")
    if not rope and is_compressed:
        rope = c.rope.replace(rope_theta=c.compress_rope_theta, attention_factor=c.rope.attention_factor or 1.0)
    elif not rope:
        rope = c.rope.replace(rope_type="default", rope_theta=c.rope_theta, freq_factors=None)
    rotary_dim, share = c.qk_rope_head_dim or rope.rotary_dim, rope.partial_rotary_factor or 0.125
    return c.build_rope(rope.replace(rotary_dim=rotary_dim, partial_rotary_factor=share), partial=True)


def attention_sizes(c: Config, ratio: int) -> dict[str, Any]:
    return {
        "num_heads": c.num_attention_heads,
        "head_dim": c.head_dim,
        "q_lora_rank": c.q_lora_rank,
        "o_groups": c.o_groups,
        "o_lora_rank": c.o_lora_rank,
        "norm": c.norm,
        "rope": build_rope(c, bool(ratio)),
        "sliding_window": c.sliding_window,
        "compress_ratio": ratio,
    }


def attention(c: Config, kind: LayerType) -> CompressedAttention:
    given = {"compressed_sparse_attention": c.compress_rate_csa, "heavily_compressed_attention": c.compress_rate_hca}
    usual = next(ratio for ratio, each in BY_RATIO.items() if each == kind)
    ratio = usual and (given[kind] or (c.compress_rates or {}).get(kind, usual))
    indexer = Indexer(
        num_heads=c.index_n_heads, head_dim=c.index_head_dim, top_k=c.index_topk, norm=c.norm, pool_size=ratio
    )
    return CompressedAttention(
        **attention_sizes(c, ratio), indexer=indexer if kind == "compressed_sparse_attention" else None
    )


def feed_forward(c: Config, layer: int) -> MoE:
    hash_layers = 3 if c.num_hash_layers is None else c.num_hash_layers
    return experts(c, is_hashed=c.mlp_layer_types[layer] == "hash_moe" if c.mlp_layer_types else layer < hash_layers)


def experts(c: Config, *, is_hashed: bool) -> MoE:
    routing: dict[str, Any] = {"num_experts": c.n_routed_experts, "top_k": c.num_experts_per_tok}
    routing |= {"renormalize": c.norm_topk_prob, "scale": c.routed_scaling_factor}
    router = HashRouter(**routing) if is_hashed else SigmoidRouter(**routing, scoring_func="sqrtsoftplus")
    shared = c.mlp(c.n_shared_experts * c.moe_intermediate_size) if c.n_shared_experts else None
    return MoE(router=router, expert=c.mlp(c.moe_intermediate_size), shared_expert=shared)


def spec(c: Config) -> ModelSpec:
    ratios = c.compress_ratios or [4 if layer > 1 and layer % 2 else 128 for layer in c.layer_indices]
    kinds = c.layer_types or [BY_RATIO[ratio] for ratio in ratios]
    require(len(kinds) >= c.num_hidden_layers, "compress_ratios must have an entry for each layer")
    layers = (c.layer(attention(c, kinds[layer]), feed_forward(c, layer)) for layer in c.layer_indices)
    return c.model(layers, connection=c.connection)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c, "sliding_attention"), experts(c, is_hashed=False), connection=c.connection)


def gguf_values(m: Metadata) -> dict[str, Any]:
    m.expect("swiglu_clamp_shexp", m.get("swiglu_clamp_exp"))
    return {
        "head_dim": m.get("attention.key_length"),
        "o_groups": m.get("attention.output_group_count"),
        "o_lora_rank": m.get("attention.output_lora_rank"),
        "sliding_window": m.get("attention.sliding_window"),
        "compress_ratios": m.per_layer("attention.compress_ratios"),
        "compress_rope_theta": m.get("attention.compress_rope_freq_base"),
        "norm_topk_prob": m.get("expert_weights_norm"),
        "routed_scaling_factor": m.get("expert_weights_scale"),
        "num_hash_layers": m.get("hash_layer_count"),
        "swiglu_limit": m.get("swiglu_clamp_exp"),
    }


STREAM_NAMES = {
    f"{block}_{role}": [f"{published}_{part}", f"{held}{part}"]
    for block, published, held in [
        ("attention", ".hc_attn", ".attn_hc."),
        ("ffn", ".hc_ffn", ".ffn_hc."),
        ("final", "model.hc_head", "model.hc_head.hc_"),
    ]
    for role, part in [("streams", "fn"), ("stream_bases", "base"), ("stream_scales", "scale")]
}
NAMES = STREAM_NAMES | {  # As DeepSeek publishes them, and as transformers holds them.
    "embedding": ["model.embed", "model.embed_tokens"],
    "head": ["head", "lm_head"],
    "attention_norm": [".attn_norm", ".input_layernorm"],
    "ffn_norm": [".ffn_norm", ".post_attention_layernorm"],
    "query_latent": [".attn.wq_a", ".self_attn.q_a_proj"],
    "query_latent_norm": [".attn.q_norm", ".self_attn.q_a_norm"],
    "query": [".attn.wq_b", ".self_attn.q_b_proj"],
    "key": [".attn.wkv", ".self_attn.kv_proj"],
    "key_norm": [".attn.kv_norm", ".attn.norm", ".self_attn.kv_norm"],
    "sinks": [".attn.attn_sink", ".self_attn.sinks"],
    "output_groups": [".attn.wo_a", ".self_attn.o_a_proj"],
    "output": [".attn.wo_b", ".self_attn.o_b_proj"],
    "entry_key": [".attn.compressor.wkv", ".self_attn.compressor.kv_proj"],
    "entry_gate": [".attn.compressor.wgate", ".self_attn.compressor.gate_proj"],
    "entry_pool_biases": [".attn.compressor.ape", ".self_attn.compressor.position_bias"],
    "entry_key_norm": [".attn.compressor.norm", ".self_attn.compressor.kv_norm"],
    "index_key": [".attn.indexer.compressor.wkv", ".self_attn.compressor.indexer.kv_proj"],
    "index_gate": [".attn.indexer.compressor.wgate", ".self_attn.compressor.indexer.gate_proj"],
    "index_pool_biases": [".attn.indexer.compressor.ape", ".self_attn.compressor.indexer.position_bias"],
    "index_key_norm": [".attn.indexer.compressor.norm", ".self_attn.compressor.indexer.kv_norm"],
    "index_query": [".attn.indexer.wq_b", ".self_attn.compressor.indexer.q_b_proj"],
    "index_weights": [".attn.indexer.weights_proj", ".self_attn.compressor.indexer.scorer.weights_proj"],
    "router": [".ffn.gate", ".mlp.gate"],
    "route_bias": [".ffn.gate.bias", ".mlp.gate.e_score_correction_bias"],
    "route_table": [".ffn.gate.tid2eid", ".mlp.gate.tid2eid"],
    "shared_gate": [".ffn.shared_experts.w1", ".mlp.shared_experts.gate_proj"],
    "shared_up": [".ffn.shared_experts.w3", ".mlp.shared_experts.up_proj"],
    "shared_down": [".ffn.shared_experts.w2", ".mlp.shared_experts.down_proj"],
}
GGUF_NAMES = {
    "key": ".attn_kv",
    "key_norm": ".attn_kv_a_norm",
    "output_groups": ".attn_output_a",
    "output": ".attn_output_b",
    "entry_key": ".attn_compressor_kv",
    "entry_gate": ".attn_compressor_gate",
    "entry_pool_biases": ".attn_compressor_ape",
    "entry_key_norm": ".attn_compressor_norm",
    "index_key": ".indexer_compressor_kv",
    "index_key_norm": ".indexer_compressor_norm",
    "route_table": ".ffn_gate_tid2eid",
}
MTP_NAMES = {
    "draft_embedding_projection": ".e_proj",
    "draft_hidden_projection": ".h_proj",
    "final_norm": ".norm",
    "final_streams": ".hc_head_fn",
    "final_stream_bases": ".hc_head_base",
    "final_stream_scales": ".hc_head_scale",
}
GGUF = Gguf("deepseek4", lambda m: m.config(Config, **gguf_values(m)), TensorMap(GGUF_NAMES))
FAMILY = Family(["deepseek_v4"], Config, spec, TensorMap(NAMES), GGUF, mtp=Mtp(draft_head, MTP_NAMES, "mtp."))
