"""Divides the memory between a model's weights and its caches, and tells whether experts must come from the disk."""

from dataclasses import dataclass

from ktiree.engine.cache_options import CacheOptions, CacheSizes
from ktiree.modeling.contents import Contents
from ktiree.modeling.parameters import expert_names

_MIN_CACHE_SHARE = 8  # The caches get an eighth of the memory, even if weights must then be read from the disk.
_PAGED_FROM = 0.95  # The share of the memory beyond which weights do not stay in it.


@dataclass(frozen=True)
class MemoryBudget:
    contents: Contents
    memory: int  # The bytes for the weights, the KV cache and the scratch memory together.

    @property
    def is_paged(self) -> bool:
        """Tells whether the routed experts are read from the disk as they are chosen."""
        return bool(self.contents.model.moe_layers) and self.contents.resident_bytes > _PAGED_FROM * self.memory

    def cache_sizes(self, options: CacheOptions) -> CacheSizes:
        left = max(self.memory - self.contents.resident_bytes, self.memory // _MIN_CACHE_SHARE)
        return options.sizes(self.contents.model, left, is_paged=self.is_paged)

    @property
    def disk_bytes_per_token(self) -> int:
        """Estimates what decoding reads from the disk, if all experts are equally likely. Real routing reads less."""
        if not self.is_paged:
            return 0
        layers = self.contents.model.moe_layers
        sizes = {index: self._bytes_of(expert_names(index)) for index in layers}
        chosen = sum(sizes[index] * moe.router.top_k / moe.router.num_experts for index, moe in layers.items())
        missing = (self.contents.resident_bytes - _PAGED_FROM * self.memory) / sum(sizes.values())
        return int(chosen * min(missing, 1))

    def _bytes_of(self, weights: list[str]) -> int:
        packings = self.contents.packings
        return sum(sum(packings[name].sizes.values()) for name in weights if name in packings)
