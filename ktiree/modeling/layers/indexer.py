"""The indexer: a small attention whose scores select the tokens that a layer's main attention reads."""

from dataclasses import dataclass
from typing import ClassVar

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layer_cache import LayerCache, SelectedPages
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, RMSNorm
from ktiree.modeling.step import Step
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils.arguments import multiple, require

POOLING_ROWS = 3  # An unfinished pool is so many rows of recurrent state. See `ukernels/ops/pooling.h`.


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Each kind of attention computes its indexer's queries and keys in its own way."""

    gathers_rows: ClassVar[bool] = True  # Otherwise the main attention reads whole pages.

    num_heads: int
    head_dim: int
    top_k: int  # Counted in keys, not in tokens.
    norm: RMSNorm
    is_shared: bool = False  # The layer has no indexer of its own, and reuses the previous one's selection.
    pool_size: int = 0  # If set, so many tokens are pooled into each key.

    def __post_init__(self) -> None:
        multiple("the indexer's head_dim", self.head_dim, 16)

    @property
    def tokens_per_key(self) -> int:
        return max(self.pool_size, 1)

    @property
    def cache(self) -> CacheShape:
        return CacheShape(self.num_heads, 1, self.head_dim, 0, pool_size=self.tokens_per_key)

    @property
    def caches(self) -> list[CacheShape]:
        return [] if self.is_shared else [self.cache]

    @property
    def state(self) -> dict[str, int]:
        return {"index": POOLING_ROWS * self.head_dim} if self.pool_size and not self.is_shared else {}

    def select(self, b: ModelBuilder, step: Step, keys: Value, queries: Value, head_weights: Value) -> None:
        """Caches the new keys, and leaves the indices of each query's best keys in `step.selected`."""
        cache = step.cache(self.cache)
        cache.store_rows(keys)
        self.keep_best(b, step, cache, self.estimate(b, cache, queries, head_weights), queries, head_weights)

    def estimate(self, b: ModelBuilder, cache: LayerCache, queries: Value, head_weights: Value) -> Value:
        """Rates every key in 8 bits. Only the order of the ratings counts, so they need no scale."""
        quantized = b.apply("quantize_index_queries", queries, head_weights)
        return b.apply("rate_entries", quantized, **cache.operands, pool=self.tokens_per_key, most=self.top_k)

    def keep_best(self, b: ModelBuilder, step: Step, cache: LayerCache, *ratings: Value) -> None:
        """Takes the estimates, and the queries and head weights with which it rates those near the cutoff again."""
        selected = b.apply("keep_best_entries", *ratings, **cache.operands, pool=self.tokens_per_key, most=self.top_k)
        step.selected = b.with_shape(selected, None, self.top_k)


@dataclass(frozen=True, kw_only=True)
class BlockIndexer(Indexer):
    """MiniMax-M3's. Each head chooses `top_k` blocks for one KV head, by the best key in each."""

    gathers_rows = False

    block_size: int
    local_blocks: int  # So many of the chosen blocks are always the last ones.

    def __post_init__(self) -> None:
        super().__post_init__()
        multiple("index_block_size", self.block_size, BLOCK_TOKENS)
        require(0 < self.local_blocks < self.top_k, "index_local_blocks must be from 1 to below index_topk_blocks")
        require(not (self.pool_size or self.is_shared), "an indexer of blocks has a key of its own for each token")

    def select_pages(self, b: ModelBuilder, step: Step, keys: Value, queries: Value) -> SelectedPages:
        (cache := step.cache(self.cache)).store_rows(keys)
        sizes = {"size": self.block_size, "local": self.local_blocks, "most": self.top_k - self.local_blocks}
        ratings = b.apply("rate_blocks", queries, **cache.operands, **sizes)
        lists = b.apply("list_best_pages", ratings, b.read("positions"), **sizes)
        return SelectedPages(lists, self.top_k * self.block_size // BLOCK_TOKENS)


def pooled(b: ModelBuilder, step: Step, part: str, shape: CacheShape, x: Value, gates: Value, biases: Value) -> Value:
    """Averages the rows of each token's pool so far, weighted by a softmax of `gates` plus `biases`.

    If `x` is twice as wide as a key, each pool also takes in the pool before it.
    """
    rows = step.scan(part, "pool_rows", x, gates, biases, b.read("positions"), shape.pool_size, shape.key_dim)
    return b.with_shape(rows, None, shape.key_dim)
