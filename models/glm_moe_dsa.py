"""GLM-5: DeepSeek-V3.2, except that a layer may reuse the selection of the previous indexer."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Count, Positive, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import (
    Indexer,
)
from ktiree.modeling.loader import TensorMap
from ktiree.utils.arguments import require

from . import deepseek_v3, deepseek_v32


class SharingConfig(deepseek_v32.IndexerConfig):
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size = 2048
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: Literal[True] = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | list[Literal["full", "shared", "F", "S"]] | None = (
        None
    )
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2

    def indexer(self, layer: int) -> Indexer:
        is_shared = max(layer + 1 - self.index_skip_topk_offset, 0) % self.index_topk_freq > 0
        if listed := self.indexer_types or self.index_topk_pattern:
            require(len(listed) == self.num_hidden_layers, "index_topk_pattern must have an entry for each layer")
            is_shared = listed[layer] in ("shared", "S")
        return dataclasses.replace(self.own_indexer, is_shared=is_shared)


class Config(SharingConfig):
    layer_types: list[deepseek_v32.IndexedType] | None = None


def gguf_values(m: Metadata) -> dict[str, Any]:
    kinds = ["full" if flag else "shared" for flag in m.per_layer("attention.indexer.types", True)]
    return deepseek_v3.gguf_values(m) | {"indexer_types": kinds}


def config_from_gguf(m: Metadata) -> Config:
    # Its first files did not list the layers that have an indexer. llama.cpp too recognizes them by their context.
    flags = [max(layer - 2, 0) % 4 == 0 for layer in range(len(m.per_layer("block_count")))]
    m.assume("GLM-5.2", {"context_length": 1048576}, {"attention.indexer.types": flags})
    return m.config(Config, **gguf_values(m))


def tensors(c: Config) -> TensorMap:
    return dataclasses.replace(deepseek_v32.tensors(c), index_rope_interleaved=True)


GGUF = Gguf("glm-dsa", config_from_gguf, TensorMap(rope_interleaved=True, index_rope_interleaved=True))
FAMILY = Family[Config](["glm_moe_dsa"], Config, deepseek_v32.spec, tensors, GGUF, mtp=Mtp(deepseek_v32.draft_head))
