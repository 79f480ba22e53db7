"""DeepSeek-V4.1-Flash: V4 with compressed rows that layers share, two levels of indexers, and Engram's n-grams."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from tokenizers import Regex, normalizers

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, HeadDim, Off, Size, SmallSize, TokenId
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import DelayedHyperConnections, Engram, Indexer, SharedCompressedAttention, SigmoidRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Block, Layer, ModelSpec
from ktiree.text.tokenizer import Tokenizer
from ktiree.utils.arguments import require

from . import deepseek_v4

Layers = Annotated[list[Count], Field(max_length=64)]


class Config(deepseek_v4.Config):
    compress_ratios: list[Literal[0, 1, 2]]  # type: ignore[assignment]
    num_hash_layers: Off = 0
    gate_temp: Annotated[float, Field(ge=1, le=1)] = 1.0
    kv_source_layer_ids: list[Count]
    index_source_layer_ids: list[Count]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Size = 2048
    candidate_block_size: Size = 8
    engram_layer_ids: Layers | None = None
    engram_max_ngram_size: Annotated[Size, Field(ge=2, le=16)] = 4
    engram_n_heads: SmallSize = 8
    engram_head_dim: HeadDim = 256
    engram_vocab_size: Annotated[int, Field(ge=2, le=2**28)] | None = None
    engram_compressed_vocab_size: TokenId | None = None
    engram_pad_token_id: TokenId = 2
    # GGUF files list these, which otherwise follow from the sizes.
    engram_multipliers: list[int] | None = None
    engram_head_sizes: list[int] | None = None


def attention(c: Config, layer: int) -> SharedCompressedAttention:
    ratio, rows, chooser = (
        c.compress_ratios[layer],
        latest(c.kv_source_layer_ids, layer),
        latest(c.index_source_layer_ids, layer),
    )
    fits = (
        0 <= rows <= chooser and c.compress_ratios[rows] == c.compress_ratios[chooser] == ratio
        if ratio
        else layer not in (rows, chooser)
    )
    require(fits, f"layer {layer}'s compress ratio does not fit kv_source_layer_ids and index_source_layer_ids")
    sizes = {"num_heads": c.index_n_heads, "head_dim": c.index_head_dim, "top_k": c.index_topk, "pool_size": ratio}
    indexer = Indexer(**sizes, norm=c.norm, is_shared=layer != chooser) if ratio else None
    first = c.candidate_source_layer_id
    if has_candidates := 0 <= first <= layer == chooser:
        require(
            first in c.index_source_layer_ids and c.compress_ratios[first] == ratio,
            f"layer {layer} cannot use the candidates of layer {first}",
        )
    return SharedCompressedAttention(
        **deepseek_v4.attention_sizes(c, ratio),
        indexer=indexer,
        compresses=layer == rows,
        keeps_candidates=layer == first,
        candidate_blocks=c.candidate_topk_blocks * has_candidates,
        candidate_block_size=c.candidate_block_size * has_candidates,
    )


def latest(sources: list[int], layer: int) -> int:
    return max((each for each in sources if each <= layer), default=-1)


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if (n % np.arange(2, math.isqrt(n) + 1)).all())


def multipliers(c: Config, layer: int) -> list[int]:
    """They are odd, and their products with any id fit 63 bits. The seed is DeepSeek's."""
    require(c.engram_compressed_vocab_size, "engram_compressed_vocab_size is missing")
    bound = (2**63 - 1) // (c.engram_compressed_vocab_size or 1) // 2
    return [
        2 * int(each) + 1 for each in np.random.default_rng(10007 * layer).integers(bound, size=c.engram_max_ngram_size)
    ]


def engrams(c: Config) -> dict[int, Engram]:
    layers, longest = c.engram_layer_ids or [], c.engram_max_ngram_size
    require(layers == sorted(set(layers) & set(c.layer_indices)), "engram_layer_ids must list layers, in order")
    require(c.engram_head_sizes or c.engram_vocab_size or not layers, "engram_vocab_size is missing")
    heads = (longest - 1) * c.engram_n_heads
    sizes = c.engram_head_sizes or list(itertools.islice(primes_from(c.engram_vocab_size or 2), heads * len(layers)))
    factors = c.engram_multipliers or [each for layer in layers for each in multipliers(c, layer)]
    require(
        (len(sizes), len(factors)) == (heads * len(layers), longest * len(layers)),
        "Engram's lists have the wrong lengths",
    )
    return {
        layer: Engram(
            multipliers=tuple(factors[index * longest :][:longest]),
            head_sizes=tuple(sizes[index * heads :][:heads]),
            first_row=sum(sizes[: index * heads]),
            head_dim=c.engram_head_dim,
            pad_token_id=c.engram_pad_token_id,
            norm=c.norm,
        )
        for index, layer in enumerate(layers)
    }


def spec(c: Config) -> ModelSpec:
    require(len(c.compress_ratios) >= c.num_hidden_layers, "compress_ratios must have an entry for each layer")
    tables, experts = engrams(c), deepseek_v4.experts(c, is_hashed=False)
    assert isinstance(experts.router, SigmoidRouter)
    experts = dataclasses.replace(experts, router=dataclasses.replace(experts.router, has_image_bias=True))

    def layer(index: int) -> Layer:
        blocks = c.layer(attention(c, index), experts).blocks
        return Layer((Block(tables[index]), *blocks) if index in tables else blocks)

    return c.model(map(layer, c.layer_indices), connection=DelayedHyperConnections(**dataclasses.asdict(c.connection)))


def token_map(tokenizer: Tokenizer) -> list[int]:
    """Gives one id to all tokens that differ only in their Unicode form, accents, case and blanks."""
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    folding = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")])
    strip = normalizers.Strip().normalize_str

    def spelling(token: int) -> str | None:
        text = tokenizer.backend.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # It is part of a character.
            return tokenizer.spelling(token)
        folded = folding.normalize_str(text)
        return str(folded if folded == " " else strip(folded) or text)

    ids: dict[str | None, int] = {}
    return [ids.setdefault(spelling(token), len(ids)) for token in range(tokenizer.backend.get_vocab_size())]


def engram_values(m: Metadata) -> dict[str, Any]:
    sizes, starts = m.listed("ple.head_vocab_sizes"), m.listed("ple.head_offsets")
    are_adjacent = np.array(sizes).dtype.kind in "iu" and starts == list(itertools.accumulate(sizes[:-1], initial=0))
    require(are_adjacent, "the heads of Engram's table must follow each other")
    return {
        "engram_layer_ids": np.atleast_1d(m.get("ple.layers")).tolist(),
        "engram_max_ngram_size": m.get("ple.ngram_size"),
        "engram_n_heads": m.get("ple.heads_per_ngram"),
        "engram_head_dim": m.get("embedding_length_per_layer_input"),
        "engram_pad_token_id": m.get("engram.pad_token_id"),
        "engram_multipliers": m.get("ple.layer_multipliers"),
        "engram_head_sizes": sizes,
    }


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("hash_layer_count", 0)
    values = deepseek_v4.gguf_values(m) | (engram_values(m) if m.layers_with("engram_kv.weight") else {})
    if "attention.indexer.candidate_source_layer" in m or "attention.indexer.candidate_block_size" in m:
        keys = {"source_layer_id": "source_layer", "topk_blocks": "top_k_blocks", "block_size": "block_size"}
        values |= {f"candidate_{own}": m.get(f"attention.indexer.candidate_{key}") for own, key in keys.items()}
    sources = {"kv": m.layers_with("attn_compressor_kv.weight"), "index": m.layers_with("indexer.proj.weight")}
    return m.config(Config, **values, **{f"{kind}_source_layer_ids": layers for kind, layers in sources.items()})


NAMES = deepseek_v4.NAMES | {
    "image_route_bias": ".ffn.gate.bias_vl",
    "index_key": ".attn.indexer.wk",
    "index_key_norm": ".attn.indexer.k_norm",
    "ngram_table": ".engram.embed",
    "ngram_key_and_ngram_value": ".engram.wkv",
    "ngram_query_norm": ".engram.q_weight",
    "ngram_key_norm": ".engram.k_weight",
    "ngram_token_map": "engram.token_map",
}
GGUF_NAMES = deepseek_v4.GGUF_NAMES | {
    "image_route_bias": ".exp_probs_b_vl.bias",
    "index_key": ".indexer.attn_k",
    "index_key_norm": ".indexer.k_norm",
    "ngram_table": "per_layer_token_embd",
    "ngram_key_and_ngram_value": ".engram_kv",
    "ngram_query_norm": ".engram_gate",
    "ngram_token_map": "engram.token_map",  # A key of the metadata.
}
GGUF = Gguf("deepseek41", config_from_gguf, TensorMap(GGUF_NAMES))
TENSORS, MODEL_TYPES = TensorMap(NAMES), ["deepseek_v41", "deepseek_v41_text"]
FAMILY = Family(MODEL_TYPES, Config, spec, TENSORS, GGUF, from_tokenizer={"engram.token_map": token_map})
