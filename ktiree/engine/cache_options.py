"""What a user may ask of a model's KV cache, and the cache that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktiree import arguments
from ktiree.errors import ArgumentError, Error
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.kvcache.sparse import Sparse
from ktiree.layouts import BLOCK_TOKENS
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.step import page_format
from ktiree.runtime.buffers import ReservationError
from ktiree.runtime.topology import Placement, available_memory


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """As the arguments of `ktiree.load`, and not yet checked."""

    context: int | None
    tokens: int | None
    dtype: str
    sparse: Sparse | None = None
    shared: str | None = None

    def sizes(self, model: ModelSpec) -> tuple[int, int]:
        """Checks the options, and gives the most tokens in one sequence and in the cache."""
        if self.shared is not None:
            is_dynamic = self.sparse and self.sparse.anchor == "dynamic"
            if is_dynamic or (self.context is None and self.tokens is None):
                raise ArgumentError(
                    "a shared cache needs context= or cache_tokens=, as it takes all its memory at once, "
                    "and an anchor other than dynamic"
                )
            if len(model.cache_groups) > 1:
                raise ArgumentError("this model's layers cache different shapes, so its cache cannot be shared")
        for shape in model.cache_groups:
            page_format(shape, self.dtype)
        tokens = None if self.tokens is None else arguments.integer("cache_tokens", self.tokens, 1)
        if self.context is None:
            context = min(model.max_positions, tokens or model.max_positions)
        else:
            context = arguments.integer("context", self.context, 1, model.max_positions)
        if tokens and tokens < context:
            raise ArgumentError(f"cache_tokens ({tokens}) must be at least context ({context})")
        return context, tokens or context

    def bytes_per_token(self, model: ModelSpec) -> int:
        words = sum(
            len(layers) * shape.kv_heads * page_format(shape, self.dtype).size
            for shape, layers in model.cache_groups.items()
        )
        return 2 * words // BLOCK_TOKENS

    def new_cache(
        self, model: ModelSpec, shards: Sequence[Placement], *, repeats_latents: bool
    ) -> tuple[CacheManager[CacheGroup], Allocation | None]:
        """The cache and, if it is shared, the hold on the other process's blocks."""
        _, tokens = self.sizes(model)
        if self.shared is not None:
            tokens = 2 * BLOCK_TOKENS * blocks_for(tokens)
        groups = []
        for shape, layers in model.cache_groups.items():
            format = page_format(shape, self.dtype, repeats_latents=repeats_latents)
            try:
                groups.append(
                    CacheGroup(len(layers), shape.kv_heads, shape.query_heads, format, tokens, self.shared, shards)
                )
            except ReservationError as error:
                remedy = "cache_tokens=" if self.tokens else "--context, or context= in Python"
                raise Error(
                    f"{error}; that is a KV cache of {tokens:,} tokens, so ask for fewer with {remedy}"
                ) from None
        cache = CacheManager(groups)
        return cache, None if self.shared is None else cache.reserve(groups[0].claim_half())

    def retained_tokens(self, cache: CacheManager[CacheGroup], mapped_bytes: int) -> int | None:
        """A cache whose size nobody chose may be larger than memory, so finished sequences fill at most half of that.

        `mapped_bytes` are weights in the page cache, which Linux counts as available.
        """
        if self.tokens is not None or self.context is not None:
            return None
        block_bytes = sum(group.pages.array[:, 0].nbytes for group in cache.groups)
        memory = available_memory()
        spare = max(memory - mapped_bytes, memory // 8)  # Weights that do not fit come and go in any case.
        return BLOCK_TOKENS * (spare // 2 // block_bytes)
