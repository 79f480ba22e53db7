"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with gated residual streams, an indexer, and n-gram embeddings."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import IndexDim, Positive, Size, StreamCount, TokenId
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import GatedHyperConnections, Indexer, MtpProjection, NgramEmbedding, Op
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Block, DraftHead, Layer, ModelSpec
from ktiree.utils.arguments import multiple, require

from . import qwen2_moe, qwen3_5, qwen3_5_moe


class StreamsConfig(qwen3_5.Config):
    """The keys that dense Qwen4 has too."""

    partial_rotary_factor: Positive | None = None
    output_gate_type: Literal["silu", "sigmoid"] | None = None
    indexer_n_heads: Size = 4
    indexer_kv_heads: Literal[1] | None = 1
    indexer_head_dim: IndexDim = 256
    indexer_budget: Size = 2048
    indexer_compress_ratio: Size = 4
    hc_count: StreamCount = 4
    hc_lowrank: Size = 320

    @property
    def indexer(self) -> Indexer:
        heads, size, ratio = self.indexer_n_heads, self.indexer_head_dim, self.indexer_compress_ratio
        require(self.indexer_budget % ratio == 0, "indexer_budget must be a multiple of indexer_compress_ratio")
        top_k = self.indexer_budget // ratio
        return Indexer(num_heads=heads, head_dim=size, top_k=top_k, norm=self.norm, pool_size=ratio)

    @property
    def connection(self) -> GatedHyperConnections:
        return GatedHyperConnections(num_streams=self.hc_count, rank=self.hc_lowrank)


class Config(StreamsConfig, qwen3_5_moe.Config):
    ple_layer_ids: list[int] | None = None  # Counted from 1.
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Annotated[Size, Field(le=16)] = 4
    ngram_size: Annotated[Size, Field(ge=2, le=16)] = 3
    heads_per_ngram: Size = 8
    eos_token_id: TokenId | list[TokenId] | None = None


def mixer(c: StreamsConfig, layer: int) -> Op:
    return qwen3_5.mixer(c, layer, c.indexer, sigmoid_gate=c.output_gate_type == "sigmoid")


def ngram_embedding(c: Config) -> NgramEmbedding:
    heads, width = (c.ngram_size - 1) * c.heads_per_ngram, c.ple_embed_dim or c.hidden_size
    multiple("ple_embed_dim", width, heads)
    require(c.eos_token_id not in (None, []), "eos_token_id is missing")
    return NgramEmbedding(
        ngram_size=c.ngram_size,
        num_heads=heads,
        head_dim=width // heads,
        conv_kernel_size=c.ple_conv_kernel_size,
        eos_token_id=c.eos_token_id[0] if isinstance(c.eos_token_id, list) else c.eos_token_id or 0,
        norm=c.norm,
    )


def spec(c: Config) -> ModelSpec:
    ngram_layers = {each - 1 for each in c.ple_layer_ids or []}
    require(ngram_layers <= set(c.layer_indices), "ple_layer_ids must be a list of layers, counted from 1")

    def layer(index: int) -> Layer:
        blocks = c.layer(mixer(c, index), qwen2_moe.feed_forward(c, index)).blocks
        return Layer((Block(ngram_embedding(c)), *blocks) if index in ngram_layers else blocks)

    return c.model(map(layer, c.layer_indices), connection=c.connection)


def draft_head(c: Config) -> DraftHead:
    ops = qwen3_5.attention(c, c.indexer), qwen2_moe.experts(c)
    return c.mtp_head(*ops, connection=c.connection, projection=MtpProjection(norm=c.norm, shares_norm=False))


def config_from_gguf(m: Metadata) -> Config:
    # The converter lists zeros for the recurrent layers, and for all if the config calls the others indexed_attention.
    key = "attention.compress_ratios"
    if not any(m.per_layer(key, 0)):
        m.discard(key)
    sizes = {"embedding_length": 2560, "expert_feed_forward_length": 640, "hyper_connection.low_rank": 320}
    m.assume("Qwen3.8-Flash-Next", sizes | {"attention.indexer.top_k": 2048}, {key: 4})
    require(len(ratios := set(filter(None, m.per_layer(key)))) == 1, f"qwen4exp.{key} must be the same in all layers")
    values = qwen3_5_moe.gguf_values(m) | {
        "output_gate_type": "sigmoid",  # The file does not name it.
        "indexer_n_heads": m.get("attention.indexer.head_count"),
        "indexer_head_dim": m.get("attention.indexer.key_length"),
        "indexer_budget": m.get("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
        "hc_count": m.get("hyper_connection.count"),
        "hc_lowrank": m.get("hyper_connection.low_rank"),
    }
    m.get("embedding_length_per_layer_input", None)
    if m.get("ple.layers", []) != []:
        values |= {
            "ple_layer_ids": [m.size("ple.layers") + 1],
            "ple_embed_dim": m.size("embedding_length_per_layer_input") * np.size(m.get("ple.head_offsets")),
            "ple_conv_kernel_size": m.get("ple.conv_kernel"),
            "ngram_size": m.get("ple.ngram_size"),
            "heads_per_ngram": m.get("ple.heads_per_ngram"),
            "eos_token_id": m.get("ple.eos_token_id"),
        }
    return m.config(Config, **values)


NAMES = qwen3_5_moe.NAMES | {
    "index_query_and_index_key": ".self_attn.indexer.index_qk_proj",
    "index_query": ".self_attn.indexer.index_qk_proj",
    "index_query_norm": ".self_attn.indexer.q_layernorm",
    "index_key_norm": ".self_attn.indexer.k_layernorm",
    "ngram_table": ".ple.ple_embedding.ngram_embedding",
    "ngram_multipliers": ".ple.ple_embedding.layer_multipliers",
    "ngram_head_sizes": ".ple.ple_embedding.ngram_heads_vocab_sizes",
    "ngram_head_starts": ".ple.ple_embedding.ngram_heads_offsets",
    "ngram_key": ".ple.key_proj",
    "ngram_value": ".ple.value_proj",
    "ngram_query_norm": ".ple.norm_query",
    "ngram_key_norm": ".ple.norm_key",
    "ngram_value_norm": ".ple.norm_conv",
    "ngram_convolution": ".ple.conv1d",
}
GGUF_NAMES = {
    "index_query": ".indexer.q_proj",
    "index_key": ".indexer.k_proj",
    "index_query_norm": ".indexer.q_norm",
    "ngram_table": "per_layer_token_embd",
    "ngram_key": ".ple_key",
    "ngram_value": ".ple_value",
    "ngram_query_norm": ".ple_norm_query",
    "ngram_key_norm": ".ple_norm_key",
    "ngram_value_norm": ".ple_norm_conv",
    "ngram_convolution": ".ple_conv1d",
    # These three are keys of the metadata.
    "ngram_multipliers": "ple.layer_multipliers",
    "ngram_head_sizes": "ple.head_vocab_sizes",
    "ngram_head_starts": "ple.head_offsets",
}
MIXER_PARTS = [
    ("norm", "hc_norm", "norm"),
    ("stream_down", "input_mix_weight_down", "down"),
    ("stream_up", "input_mix_weight_up", "up"),
    ("stream_shares", "block_inject_weight", "inject"),
]
for block, module, prefix in [
    ("attention", ".attn_hyper_connection", ".hc_attn"),
    ("ffn", ".mlp_hyper_connection", ".hc_ffn"),
    ("final", "model.hyper_connection_mixer", "output_hc"),
]:
    for role, name, suffix in MIXER_PARTS:
        NAMES[f"{block}_{role}"], GGUF_NAMES[f"{block}_{role}"] = f"{module}.{name}", f"{prefix}_{suffix}"
    GGUF_NAMES[f"{block}_stream_down_and_{block}_stream_shares"] = f"{prefix}_down_inject"
MTP_NAMES = qwen3_5.MTP_NAMES | {f"draft_{part}_projection": f"mtp.fc_{part}" for part in ("embedding", "hidden")}
MTP_NAMES |= {f"final_{role}": f"mtp.hyper_connection_mixer.{name}" for role, name, _ in MIXER_PARTS}
GGUF_MTP_NAMES = {f"final_{role}": f".nextn.hc_head_{suffix}" for role, _, suffix in MIXER_PARTS}

MODEL_TYPES = ["qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"]
MTP = Mtp(draft_head, MTP_NAMES, "mtp.layers.", GGUF_MTP_NAMES)
GGUF = Gguf("qwen4exp", config_from_gguf, TensorMap(GGUF_NAMES))
TENSORS = TensorMap(NAMES, norms_add_one=True)
FAMILY = Family(MODEL_TYPES, Config, spec, TENSORS, GGUF, mtp=MTP)
