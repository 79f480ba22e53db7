"""MiniMax-M3: each KV head attends to the blocks that an indexer chooses for it. The activation is gpt-oss's."""

from typing import Literal

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, Flag, HeadDim, IndexDim, Off, Positive, Section, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention, BlockIndexer, MoE, SigmoidRouter
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import Layer, ModelSpec
from ktiree.tables.activations import Activation, named_activation
from ktiree.utils.arguments import require


class SparseAttentionConfig(Section):
    """The published config has this in place of `layer_types` and of the keys that start with `index_`."""

    sparse_num_index_heads: Size | None = None
    sparse_index_dim: IndexDim | None = None
    sparse_block_size: Size | None = None
    sparse_topk_blocks: Size | None = None
    sparse_local_block: Size | None = None
    sparse_init_block: Off = 0
    sparse_score_type: Literal["max"] = "max"
    sparse_attention_freq: list[Flag] | None = None


class Config(DecoderConfig):
    num_key_value_heads: Size | None = 4
    head_dim: HeadDim = 128
    rotary_dim: HeadDim | None = None
    rope_theta: Theta | None = 5e6
    layer_types: list[Literal["full_attention", "indexed_attention"]] | None = None
    sparse_attention_config: SparseAttentionConfig | None = None
    index_n_heads: Size = 4
    index_head_dim: IndexDim = 128
    index_block_size: Size = 128
    index_topk_blocks: Size = 16
    index_local_blocks: Size = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[Flag] | None = None
    dense_intermediate_size: Size = 12288
    shared_intermediate_size: Size = 3072
    num_local_experts: ExpertCount = named("num_local_experts", "num_experts")
    num_experts_per_tok: Size
    routed_scaling_factor: Positive = 2.0
    scoring_func: Literal["sigmoid"] | None = None
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    @property
    def activation(self) -> Activation:
        return named_activation("swiglu_oai", self.swiglu_limit, self.swiglu_alpha)


def flags(c: Config, types: list[bool], frequencies: list[bool] | None, *, default: bool) -> list[bool]:
    found = types or frequencies or [default] * c.num_hidden_layers
    require(len(found) >= c.num_hidden_layers, "moe_layer_freq and sparse_attention_freq need an entry for each layer")
    return found[: c.num_hidden_layers]


def indexer(c: Config, given: SparseAttentionConfig) -> BlockIndexer:
    return BlockIndexer(
        num_heads=given.sparse_num_index_heads or c.index_n_heads,
        head_dim=given.sparse_index_dim or c.index_head_dim,
        top_k=given.sparse_topk_blocks or c.index_topk_blocks,
        block_size=given.sparse_block_size or c.index_block_size,
        local_blocks=given.sparse_local_block or c.index_local_blocks,
        norm=c.norm,
    )


def spec(c: Config) -> ModelSpec:
    def layer(is_indexed: bool, has_experts: bool) -> Layer:
        attention = Attention(**c.heads, rope=rope, qk_norm=c.norm, indexer=indexer(c, sparse) if is_indexed else None)
        return c.layer(attention, moe if has_experts else c.mlp(c.dense_intermediate_size))

    rope = c.build_rope(c.rope.replace(rotary_dim=c.rotary_dim or c.rope.rotary_dim), partial=True)
    sparse = c.sparse_attention_config or SparseAttentionConfig()
    top_k, scale = c.num_experts_per_tok, c.routed_scaling_factor
    router = SigmoidRouter(num_experts=c.num_local_experts, top_k=top_k, renormalize=True, scale=scale)
    moe = MoE(router=router, expert=c.mlp(), shared_expert=c.mlp(c.shared_intermediate_size))
    indexed = flags(
        c, [each != "full_attention" for each in c.layer_types or []], sparse.sparse_attention_freq, default=False
    )
    routed = flags(c, [each == "sparse" for each in c.mlp_layer_types or []], c.moe_layer_freq, default=True)
    return c.model(map(layer, indexed, routed))


def config_from_gguf(m: Metadata) -> Config:
    m.expect("expert_weights_norm", True)
    m.expect("expert_shared_count", 1)
    m.get("leading_dense_block_count", None)
    m.get("feed_forward_length", None)  # The converter gives the experts' size.
    layers, indexed = range(len(m.per_layer("block_count"))), m.layers_with("indexer.k_proj.weight")
    return m.config(
        Config,
        intermediate_size=m.get("expert_feed_forward_length"),
        dense_intermediate_size=m.weight_size("ffn_up") or 1,
        shared_intermediate_size=m.get("expert_shared_feed_forward_length"),
        layer_types=["indexed_attention" if layer in indexed else "full_attention" for layer in layers],
        moe_layer_freq=[layer not in m.dense_layers for layer in layers],
        index_topk_blocks=m.get("attention.indexer.top_k"),
        index_block_size=m.get("attention.indexer.block_size"),
        index_local_blocks=m.get("attention.indexer.local_blocks"),
    )


SHARED = [".block_sparse_moe.shared_experts", ".mlp.shared_experts"]
NAMES: TensorNames = {  # As MiniMax publishes them, and as transformers holds them.
    **{
        f"index_{role}{suffix}": [f".self_attn.index_{role[0]}_{part}", f".self_attn.indexer.{role[0]}_{part}"]
        for role in ("query", "key")
        for suffix, part in [("", "proj"), ("_norm", "norm")]
    },
    "router": [".block_sparse_moe.gate", ".mlp.gate"],
    "route_bias": [".block_sparse_moe.e_score_correction_bias", ".mlp.gate.e_score_correction_bias"],
    "gate_and_up": ".mlp.gate_up_proj",
    "shared_gate_and_shared_up": ".mlp.shared_experts.gate_up_proj",
    **{f"shared_{role}": [f"{module}.{role}_proj" for module in SHARED] for role in ("gate", "up", "down")},
}
GGUF_NAMES = {"index_query": ".indexer.q_proj", "index_key": ".indexer.k_proj", "index_query_norm": ".indexer.q_norm"}
GGUF, TENSORS = Gguf("minimax-m3", config_from_gguf, TensorMap(GGUF_NAMES)), TensorMap(NAMES, norms_add_one=True)
MODEL_TYPES = ["minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"]
FAMILY = Family(MODEL_TYPES, Config, spec, TENSORS, GGUF, expert_activation="swiglu_oai")
