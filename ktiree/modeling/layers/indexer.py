"""The indexer: a small attention whose scores select the tokens that a layer's main attention reads."""

from dataclasses import dataclass

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, RMSNorm
from ktiree.modeling.step import Step
from ktiree.utils.arguments import multiple

POOLING_ROWS = 3  # An unfinished pool is so many rows of recurrent state. See `ukernels/ops/pooling.h`.


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Each kind of attention computes its indexer's queries and keys in its own way."""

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
        operands = cache.operands | {"pool": self.tokens_per_key, "most": self.top_k}
        estimates = b.apply("rate_entries", b.apply("quantize_index_queries", queries, head_weights), **operands)
        # Only the order of the ratings counts, so they need no scale.
        selected = b.apply("keep_best_entries", estimates, queries, head_weights, **operands)
        step.selected = b.with_shape(selected, None, self.top_k)


def pooled(b: ModelBuilder, step: Step, part: str, shape: CacheShape, x: Value, gates: Value, biases: Value) -> Value:
    """Averages the rows of each token's pool so far, weighted by a softmax of `gates` plus `biases`.

    If `x` is twice as wide as a key, each pool also takes in the pool before it.
    """
    rows = step.scan(part, "pool_rows", x, gates, biases, b.read("positions"), shape.pool_size, shape.key_dim)
    return b.with_shape(rows, None, shape.key_dim)
