"""Checks the user's KV cache options, and sizes the cache from them and from the available memory."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ktiree.engine.scratch import scratch_bytes
from ktiree.engine.step_size import MAX_STEP_TOKENS, default_step_tokens
from ktiree.errors import ArgumentError, Error
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import CacheGroup
from ktiree.kvcache.manager import SMALL_STEP_TOKENS, Allocation, CacheManager
from ktiree.kvcache.sparse import Sparse
from ktiree.kvcache.states import MAX_SLOTS, States
from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layers import Mixer
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import ReservationError
from ktiree.runtime.topology import Placement
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.tables.targets import Target
from ktiree.utils import arguments

_MIN_SLOTS = 24
_BASE_SLOTS, _SLOTS_PER_BLOCK = 16, 2  # A small cache has no use for more state slots than this.
_MIN_DEFAULT_CONTEXT = 4096  # Even if nothing fits, since the kernel can page out memory-mapped weights.
_MAX_DEFAULT_CONTEXTS = 256  # The size limit of the default cache, in full contexts.
_MAX_TOKENS = 2**31 - 1


class CacheSizes(NamedTuple):
    context: int  # The maximum length of a sequence.
    tokens: int  # The capacity of the KV cache.
    retained_tokens: int  # The prefix cache is evicted before more tokens than this are in use.
    slots: int  # State slots for snapshots, or 0 if the model needs none.
    tokens_that_fit: int  # In the memory left after the weights, the scratch memory and the snapshots.
    step_tokens: int  # The token budget of a step in which no request decodes.


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """The arguments of `ktiree.load` that concern the cache, as the user gave them, and the target."""

    context: int | None
    tokens: int | None
    dtype: str
    target: Target  # That of the model's module, which decides the form of the pages.
    step_tokens: int | None = None
    sparse: Sparse | None = None
    shared: str | None = None

    def check(self, model: ModelSpec) -> None:
        self._check_model_support(model)
        if self.shared is not None:
            is_dynamic = self.sparse and self.sparse.anchor == "dynamic"
            if is_dynamic or (self.context is None and self.tokens is None):
                raise ArgumentError(
                    "a shared cache needs context= or cache_tokens=, since it allocates all its memory at once, "
                    "and cannot use the dynamic anchor"
                )
        for shape in model.cache_groups:
            shape.page_format(self.dtype, self.target)
        if self.step_tokens is not None:
            arguments.integer("step_tokens", self.step_tokens, 1, MAX_STEP_TOKENS)
        tokens = _MAX_TOKENS if self.tokens is None else arguments.integer("cache_tokens", self.tokens, 1)
        if self.context is not None and tokens < arguments.integer("context", self.context, 1, model.max_positions):
            raise ArgumentError(f"cache_tokens ({self.tokens}) must be at least context ({self.context})")

    def sizes(self, model: ModelSpec, memory: int, *, is_paged: bool = False) -> CacheSizes:
        """Resolves the sizes that the user omitted, given the bytes of `memory` left after the weights.

        The default cache takes half of the spare memory, or one context if that is more. The default context is the
        model's maximum, or as much of that as fits.
        """
        self.check(model)
        slot_bytes = self._slot_bytes(model)
        slots = min(MAX_SLOTS, max(_MIN_SLOTS, memory // 3 // slot_bytes)) if slot_bytes else 0
        spare = memory * 9 // 10 - slots * slot_bytes  # A tenth is left to Python and to the system.
        step = int(self.step_tokens or default_step_tokens(model, self.target, memory, is_paged=is_paged))
        spare -= blocks_for(step) * self._window_block_bytes(model)
        fitting = self._tokens_within(model, spare, step)
        largest = self.tokens or max(fitting, _MIN_DEFAULT_CONTEXT)
        context = int(self.context or min(model.max_positions, largest))
        half = min(self._tokens_within(model, spare // 2, step), _MAX_DEFAULT_CONTEXTS * max(context, BLOCK_TOKENS))
        tokens = int(self.tokens or (context if self.shared is not None else max(context, half)))
        retained = half if self.tokens is None and self.context is None else tokens
        slots = min(slots, _BASE_SLOTS + _SLOTS_PER_BLOCK * blocks_for(tokens))
        return CacheSizes(context, tokens, retained, slots, fitting, step)

    def bytes_per_token(self, model: ModelSpec) -> int:
        """Returns the bytes per token in the layers whose memory grows with the context."""
        return sum(self._block_bytes(model, shape) for shape in model.cache_groups if not shape.window) // BLOCK_TOKENS

    def snapshot_bytes(self, model: ModelSpec) -> int:
        """Returns the maximum size of one snapshot: the recurrent state and the sliding windows' pages."""
        windows = [shape for shape in model.cache_groups if shape.window]
        pages = sum(self._block_bytes(model, shape) * (blocks_for(shape.window) + 1) for shape in windows)
        return pages + 4 * model.state_floats

    def new_cache(
        self, model: ModelSpec, sizes: CacheSizes, shards: Sequence[Placement]
    ) -> tuple[CacheManager[CacheGroup], Allocation | None]:
        """Returns the cache and, if it is shared, an allocation that reserves the other process's blocks."""
        tokens = sizes.tokens if self.shared is None else 2 * BLOCK_TOKENS * blocks_for(sizes.tokens)
        groups = []
        try:
            for shape, layers in model.cache_groups.items():
                format = shape.page_format(self.dtype, self.target)
                heads = shape.kv_heads, shape.query_heads
                rest = shape.window, sum(layer >= len(model.layers) for layer in layers)
                groups.append(CacheGroup(len(layers), *heads, format, tokens, self.shared, shards, *rest))
            draft_floats = model.state_floats - model.without_draft_head().state_floats
            states = States(sizes.slots, model.state_floats, draft_floats) if sizes.slots else None
        except ReservationError as error:
            if self.tokens is None and sizes.tokens > sizes.context:  # A limit on address space may allow one context.
                groups.clear()
                one = sizes._replace(tokens=sizes.context, slots=min(sizes.slots, _MIN_SLOTS))
                return self.new_cache(model, one, shards)
            remedy = "--cache-tokens, or cache_tokens=" if self.tokens else "--context, or context="
            advice = f"that is a KV cache of {tokens:,} tokens, so ask for fewer with {remedy} in Python"
            raise Error(f"{error}; {advice}") from None
        cache = CacheManager(groups, states)
        return cache, None if self.shared is None else cache.reserve(groups[0].claim_half())

    def _tokens_within(self, model: ModelSpec, memory: int, step_tokens: int) -> int:
        """Returns how many tokens, in whole blocks, fit in `memory` bytes with their pages and scratch memory."""
        token_bytes = self.bytes_per_token(model)

        def needed(blocks: int) -> int:
            tokens = BLOCK_TOKENS * blocks
            context = min(tokens, self.context or model.max_positions)
            return tokens * token_bytes + scratch_bytes(model, self.target, context, step_tokens)

        return BLOCK_TOKENS * bisect.bisect_right(range(1, _MAX_TOKENS // BLOCK_TOKENS), memory, key=needed)

    def _slot_bytes(self, model: ModelSpec) -> int:
        """Returns the bytes of a snapshot, plus the sliding-window pages that a request holds for a small step."""
        return self.snapshot_bytes(model) + blocks_for(SMALL_STEP_TOKENS) * self._window_block_bytes(model)

    def _window_block_bytes(self, model: ModelSpec) -> int:
        return sum(self._block_bytes(model, shape) for shape in model.cache_groups if shape.window)

    def _block_bytes(self, model: ModelSpec, shape: CacheShape) -> int:
        return 2 * len(model.cache_groups[shape]) * shape.kv_heads * shape.page_format(self.dtype, self.target).size

    def _check_model_support(self, model: ModelSpec) -> None:
        features = {
            "sliding windows": any(shape.window for shape in model.cache_groups),
            "recurrent layers": any(isinstance(op, Mixer) and not op.caches for _, op in model.ops),
            "an indexer": model.indexer,
        }
        feature = next((name for name, is_present in features.items() if is_present), None)
        if feature and self.sparse:
            raise ArgumentError(f"sparse_tokens is for models that attend to all tokens, and this one has {feature}")
        if any(shape.pool_size for shape in model.cache_groups) and self.dtype in ("q8_0", "q4_0"):
            raise ArgumentError(f"a model with an indexer or pooled keys needs an f16 or bf16 cache, not {self.dtype}")
        if self.shared is not None and (self.snapshot_bytes(model) or len(model.cache_groups) > 1):
            raise ArgumentError(f"this model has {feature or 'unequal layers'}, so its cache cannot be shared")
