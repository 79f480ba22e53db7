"""What a user may ask of a model's KV cache, and the cache that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktiree import arguments
from ktiree.errors import ArgumentError, Error
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.kvcache.sparse import Sparse
from ktiree.kvcache.states import States, slots_for
from ktiree.layouts import BLOCK_TOKENS
from ktiree.modeling.arguments import page_format
from ktiree.modeling.mixer_specs import CacheShape
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import ReservationError
from ktiree.runtime.topology import Placement, available_memory

_FEWEST_SNAPSHOTS = 12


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
        self._refuse_what_the_model_excludes(model)
        if self.shared is not None:
            is_dynamic = self.sparse and self.sparse.anchor == "dynamic"
            if is_dynamic or (self.context is None and self.tokens is None):
                raise ArgumentError(
                    "a shared cache needs context= or cache_tokens=, as it takes all its memory at once, "
                    "and an anchor other than dynamic"
                )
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
        """In the layers whose memory grows with the context."""
        return sum(self._block_bytes(model, shape) for shape in model.cache_groups if not shape.window) // BLOCK_TOKENS

    def snapshot_bytes(self, model: ModelSpec) -> int:
        """The most that a sequence holds in the other layers, for each position from which it can go on."""
        windows = [shape for shape in model.cache_groups if shape.window]
        pages = sum(self._block_bytes(model, shape) * (blocks_for(shape.window) + 1) for shape in windows)
        return pages + 4 * model.state_floats

    def new_cache(
        self, model: ModelSpec, shards: Sequence[Placement], *, repeats_latents: bool
    ) -> tuple[CacheManager[CacheGroup], Allocation | None]:
        """The cache and, if it is shared, the hold on the other process's blocks."""
        _, tokens = self.sizes(model)
        if self.shared is not None:
            tokens = 2 * BLOCK_TOKENS * blocks_for(tokens)
        groups, states = [], None
        try:
            for shape, layers in model.cache_groups.items():
                format = page_format(shape, self.dtype, repeats_latents=repeats_latents)
                heads = shape.kv_heads, shape.query_heads
                groups.append(CacheGroup(len(layers), *heads, format, tokens, self.shared, shards, shape.window))
            if self.snapshot_bytes(model):
                states = States(slots_for(blocks_for(tokens)), model.state_floats)
        except ReservationError as error:
            remedy = "cache_tokens=" if self.tokens else "--context, or context= in Python"
            raise Error(f"{error}; that is a KV cache of {tokens:,} tokens, so ask for fewer with {remedy}") from None
        cache = CacheManager(groups, states)
        return cache, None if self.shared is None else cache.reserve(groups[0].claim_half())

    def retained_tokens(self, cache: CacheManager[CacheGroup], mapped_bytes: int) -> int | None:
        """A cache whose size nobody chose may be larger than memory, so finished sequences fill at most half of that.

        `mapped_bytes` are weights in the page cache, which Linux counts as available.
        """
        block_bytes = sum(group.pages.array[:, 0].nbytes for group in cache.groups if not group.window)
        if self.tokens is not None or self.context is not None or not block_bytes:
            return None
        return BLOCK_TOKENS * (_spare_memory(mapped_bytes) // 2 // block_bytes)

    def snapshot_budget(self, model: ModelSpec, mapped_bytes: int) -> int:
        """As many as fill a quarter of the memory."""
        return max(_FEWEST_SNAPSHOTS, _spare_memory(mapped_bytes) // 4 // self.snapshot_bytes(model))

    def _block_bytes(self, model: ModelSpec, shape: CacheShape) -> int:
        return 2 * len(model.cache_groups[shape]) * shape.kv_heads * page_format(shape, self.dtype).size

    def _refuse_what_the_model_excludes(self, model: ModelSpec) -> None:
        features = {
            "sliding windows": any(shape.window for shape in model.cache_groups),
            "recurrent layers": model.recurrent_layers,
            "an indexer": model.indexer,
        }
        feature = next((name for name, is_present in features.items() if is_present), None)
        if feature and self.sparse:
            raise ArgumentError(f"sparse_tokens is for models that attend to all tokens, and this one has {feature}")
        if any(shape.pool for shape in model.cache_groups) and self.dtype in ("q8_0", "q4_0"):
            raise ArgumentError(f"a model with an indexer or pooled keys needs an f16 or bf16 cache, not {self.dtype}")
        if self.shared is not None and (self.snapshot_bytes(model) or len(model.cache_groups) > 1):
            raise ArgumentError(f"this model has {feature or 'unequal layers'}, so its cache cannot be shared")


def _spare_memory(mapped_bytes: int) -> int:
    memory = available_memory()
    return max(memory - mapped_bytes, memory // 8)  # Weights that do not fit come and go in any case.
