"""DeepSeek-V3.2: V3 with an indexer, which selects the tokens that each query attends to."""

from typing import Literal

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Flag, IndexDim, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    Indexer,
    RMSNorm,
)
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import DraftHead, ModelSpec

from . import deepseek_v3

IndexedType = Literal["full_attention", "indexed_attention", "deepseek_sparse_attention"]


class IndexerConfig(deepseek_v3.Config):
    q_lora_rank: Size = 1536
    norm_topk_prob: Flag = True
    index_n_heads: Size = 64
    index_head_dim: IndexDim = 128
    index_topk: Size = 2048

    def indexer(self, layer: int) -> Indexer:
        return self.own_indexer

    @property
    def own_indexer(self) -> Indexer:
        norm = RMSNorm(eps=1e-6)  # transformers ignores rms_norm_eps here.
        return Indexer(num_heads=self.index_n_heads, head_dim=self.index_head_dim, top_k=self.index_topk, norm=norm)


class Config(IndexerConfig):
    layer_types: list[IndexedType] | None = None


def spec(c: IndexerConfig) -> ModelSpec:
    rope, factor = deepseek_v3.build_rope(c), c.rope.softmax_factor
    return c.model(
        c.layer(deepseek_v3.attention(c, rope, factor, c.indexer(layer)), deepseek_v3.feed_forward(c, layer))
        for layer in c.layer_indices
    )


def draft_head(c: IndexerConfig) -> DraftHead:
    mixer = deepseek_v3.attention(c, deepseek_v3.build_rope(c), c.rope.softmax_factor, c.own_indexer)
    return c.mtp_head(mixer, deepseek_v3.experts(c))


def config_from_gguf(m: Metadata) -> Config:
    deepseek_v3.assume_groups(m, "DeepSeek-V3.2")
    return m.config(Config, **deepseek_v3.gguf_values(m))


def tensors(c: IndexerConfig) -> TensorMap:
    return TensorMap(NAMES, rope_interleaved=c.rope_interleave is not False)


NAMES = {
    **deepseek_v3.NAMES,
    "index_query": ".self_attn.indexer.wq_b",
    "index_key": ".self_attn.indexer.wk",
    "index_key_norm": ".self_attn.indexer.k_norm",
    "index_weights": ".self_attn.indexer.weights_proj",
}
GGUF = Gguf("deepseek32", config_from_gguf, deepseek_v3.GGUF_TENSORS)
FAMILY = Family[Config](["deepseek_v32"], Config, spec, tensors, GGUF, mtp=Mtp(draft_head))
