"""The descriptions of a layer's mixer, and of what it keeps of a sequence. The rules of `spec.py` hold for them.

`caches` are a mixer's pages by their use, and `state` the floats of each part of its recurrent state.
"""

from dataclasses import dataclass
from typing import NamedTuple

_POOLING_ROWS = 3  # The state of `tiled/pooling.mlir`.


class CacheShape(NamedTuple):
    """What attention keeps of each token. Layers with the same shape form a cache group."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool = False  # They are the keys' first channels.
    window: int = 0
    pool: int = 0  # Then its pages hold entries: a row for each so many tokens, which is gathered to be attended to.


@dataclass(frozen=True, kw_only=True)
class RmsNorm:
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Rope:
    turns: tuple[float, ...]  # Per position, for each pair of rotary channels.
    gain: float = 1.0

    @property
    def channels(self) -> int:
        return 2 * len(self.turns)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses what a query attends to, by small keys of its own."""

    heads: int
    head_dim: int
    top_k: int  # Of its keys.
    key_norm: RmsNorm  # In latent attention it is centred and has a bias, as a LayerNorm.
    is_shared: bool = False  # The layer has no indexer, and takes the last one's choice.
    pool: int = 0  # So many tokens are pooled into each key.

    @property
    def span(self) -> int:
        """The tokens that a key stands for."""
        return max(self.pool, 1)

    @property
    def caches(self) -> dict[str, CacheShape]:
        return {} if self.is_shared else {"index": CacheShape(self.heads, 1, self.head_dim, 0, pool=self.span)}

    @property
    def state(self) -> dict[str, int]:
        return {"index": _POOLING_ROWS * self.head_dim} if self.pool and not self.is_shared else {}


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    """Grouped-query attention. RoPE rotates the first channels of each head."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    qkv_biases: bool = False
    output_bias: bool = False
    head_norm: RmsNorm | None = None  # Normalizes queries and keys head by head.
    row_norm: RmsNorm | None = None  # Normalizes them across all heads.
    value_norm: RmsNorm | None = None  # Head by head, without a weight.
    values_are_keys: bool = False  # As they are before their norm and RoPE.
    window: int = 0  # A query sees so many tokens, its own included. With 0 it sees all.
    sinks: bool = False  # Each head's softmax has one more score, which has no value.
    gates_output: bool = False
    indexer: Indexer | None = None

    @property
    def caches(self) -> dict[str, CacheShape]:
        shape = CacheShape(self.query_heads, self.kv_heads, self.head_dim, self.head_dim, window=self.window)
        return _with_index(shape, self.indexer)

    @property
    def state(self) -> dict[str, int]:
        return self.indexer.state if self.indexer else {}


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """Multiplies queries by 1 + rate * ln(1 + floor(position / period))."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention. A head's query and key are `plain_dim` channels and then any rotary ones."""

    query_heads: int
    plain_dim: int
    value_dim: int
    latent_rank: int
    query_rank: int = 0  # With 0, queries are projected in one step.
    latent_norm: RmsNorm
    scale: float
    rope: Rope
    output_bias: bool = False
    query_growth: QueryGrowth | None = None
    indexer: Indexer | None = None

    @property
    def key_dim(self) -> int:
        return self.latent_rank + self.rope.channels

    @property
    def caches(self) -> dict[str, CacheShape]:
        return _with_index(CacheShape(self.query_heads, 1, self.key_dim, self.latent_rank, True), self.indexer)

    @property
    def state(self) -> dict[str, int]:
        return self.indexer.state if self.indexer else {}


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """DeepSeek-V4's. One head is both key and value, and one softmax covers a window and the pooled entries."""

    query_heads: int
    head_dim: int
    query_rank: int
    output_groups: int  # The output matrix has a first factor of so many diagonal blocks,
    output_rank: int  # each with so many outputs.
    norm: RmsNorm
    scale: float
    rope: Rope  # Of a head's last channels, which pair with their neighbours.
    window: int
    pool: int = 0  # The tokens of an entry. With 0 there are no entries.
    indexer: Indexer | None = None  # With it, entries and index keys also take in the group before their own.

    @property
    def caches(self) -> dict[str, CacheShape]:
        shape = CacheShape(self.query_heads, 1, self.head_dim, self.head_dim, True)
        entries = {"entries": shape._replace(pool=self.pool)} if self.pool else {}
        return {"tokens": shape._replace(window=self.window)} | entries | (self.indexer.caches if self.indexer else {})

    @property
    def state(self) -> dict[str, int]:
        own = {"entries": _POOLING_ROWS * self.head_dim} if self.pool else {}
        return {part: 2 * floats for part, floats in (own | self.indexer.state).items()} if self.indexer else own


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """A recurrent mixer. In place of a KV cache it has a matrix for each value head, and its convolution's inputs."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    norm: RmsNorm
    cycles_key_heads: bool = False  # Value head h has key head h % key_heads. Otherwise they come in equal runs.
    has_sigmoid_gate: bool = False  # Otherwise SiLU.
    decays_by_row: bool = False  # Kimi delta attention: each channel of a key has its own decay.
    decay_bound: float = 0.0  # The lowest logarithm of such a decay. Zero is none.

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def caches(self) -> dict[str, CacheShape]:
        return {}

    @property
    def state(self) -> dict[str, int]:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return {"convolution": (self.taps - 1) * self.channels, "matrices": matrices}


Mixer = GroupedAttention | LatentAttention | CompressedAttention | GatedDeltaNet


def _with_index(shape: CacheShape, indexer: Indexer | None) -> dict[str, CacheShape]:
    return {"tokens": shape._replace(pool=1)} | indexer.caches if indexer else {"tokens": shape}
