"""The layout of a page: one head's keys and values for one block of tokens. docs/kv-cache.md shows it."""

from dataclasses import dataclass, replace

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.kvcache import paired_pages
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.utils import arguments

_BITS = {"f16": 16, "bf16": 16, "q8_0": 8, "q4_0": 4}
_GROUP = 32
_MAX_QUANTIZED_DIM = 1024  # The microkernel keeps a page's scales on its stack.
_VALUE_PADDING = 16  # The widest vector that a microkernel loads.


@dataclass(frozen=True)
class PageFormat:
    dtype: str
    key_dim: int
    value_dim: int
    values_in_keys: bool = False  # The values are the keys' first channels, and are not stored separately.
    pool: int = 0  # If set, a page has one row of key and value channels for each pool of this many tokens.
    is_paired: bool = False  # The page holds its 16-bit floats as the integers that attention multiplies.

    def __post_init__(self) -> None:
        sizes = self.key_dim, self.value_dim
        if _BITS[arguments.choice("the cache's dtype", self.dtype, _BITS)] == 16:
            return
        if any(size % _GROUP or size > _MAX_QUANTIZED_DIM for size in sizes):
            raise ArgumentError(
                f"a {self.dtype} cache needs up to {_MAX_QUANTIZED_DIM} channels in multiples of {_GROUP}, "
                f"not {sizes[0]} and {sizes[1]}; use f16"
            )

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]

    @property
    def type_code(self) -> int:
        """Returns the number by which kernels identify the cache type, in their `bits` argument."""
        return self.bits + (self.dtype == "bf16") + 2 * self.is_paired

    @property
    def value_width(self) -> int:
        return self.value_dim + -self.value_dim % _VALUE_PADDING

    @property
    def size(self) -> int:
        """Returns a page's size in 16-bit words."""
        if self.pool:
            return -(-BLOCK_TOKENS // self.pool) * self._row_size
        return sum(self._part_sizes) + (paired_pages.step_words(self.key_dim) if self.is_paired else 0)

    def clear_after(self, pages: Array, tokens: int) -> None:
        """Zeroes the unused rest of a sequence's last pages [heads, size]."""
        if self.pool:
            rows = tokens // self.pool - (tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS // self.pool
            pages[:, rows * self._row_size :] = 0
        elif self.is_paired:
            paired_pages.clear_from(pages, self.key_dim, (tokens - 1) % BLOCK_TOKENS + 1)
        else:
            for part in self.parts(pages):
                part[:, (tokens - 1) % BLOCK_TOKENS + 1 :] = 0

    def paired(self, wanted: bool) -> "PageFormat":
        """Returns the plain format, or the paired one if that is `wanted` and exists."""
        has_whole_groups = self.key_dim % _GROUP == self.value_dim % _GROUP == 0
        exists = self.bits == 16 and has_whole_groups and not (self.pool or self.values_in_keys)
        return replace(self, is_paired=wanted and exists)

    def convert(self, source: Array, pages: Array) -> None:
        """Fills pages [heads, size] from a `source` that is paired if they are not, or the reverse."""
        keys, values = (each.swapaxes(0, 1) for each in self.paired(not self.is_paired).decode(source[None]))
        if self.is_paired:
            paired_pages.write(pages, keys, values)
        else:
            key_codes, _, value_codes, _ = self.parts(pages)
            key_codes[...], value_codes[...] = keys, values

    def parts(self, pages: Array) -> list[Array]:
        """Splits pages [..., size] into views [..., tokens, N]: key codes, key scales, value codes, value scales."""
        views = []
        for index, part in enumerate(np.split(pages, np.cumsum(self._part_sizes)[:-1], axis=-1)):
            elements = part.view(np.float16 if index % 2 else FLOAT_TYPES.get(self.dtype, np.uint8))
            count = elements.shape[-1] // BLOCK_TOKENS
            if index < 2:  # Keys have their tokens innermost, ready to be multiplied.
                views.append(elements.reshape(*pages.shape[:-1], count, BLOCK_TOKENS).swapaxes(-1, -2))
            else:
                views.append(elements.reshape(*pages.shape[:-1], BLOCK_TOKENS, count))
        return views

    def decode(self, pages: Array) -> tuple[Array, Array]:
        """Returns the float32 keys and values [tokens, heads, channels] of pages [blocks, heads, size]."""
        if self.is_paired:
            sides = paired_pages.read(pages.reshape(-1, self.size), self.key_dim)
            by_head = (each.reshape(*pages.shape[:2], *each.shape[1:]) for each in sides)
            keys, values = (np.concatenate(each.swapaxes(1, 2)) for each in by_head)
            return keys, values
        parts = [
            part.swapaxes(1, 2).reshape(len(pages) * BLOCK_TOKENS, pages.shape[1], part.shape[3])
            for part in self.parts(pages)
        ]
        keys = self._dequantized(*parts[:2])
        return keys, (keys if self.values_in_keys else self._dequantized(*parts[2:]))[..., : self.value_dim]

    def _dequantized(self, codes: Array, scales: Array) -> Array:
        if self.bits == 16:
            return codes.astype(np.float32)
        levels = codes.reshape(*scales.shape, _GROUP * self.bits // 8).view(np.int8)
        if self.bits == 4:
            levels = np.concatenate([levels & 15, levels >> 4 & 15], axis=-1) - 8
        scaled = np.asarray(levels * scales[..., None].astype(np.float32))
        return scaled.reshape(*scales.shape[:2], scales.shape[2] * _GROUP)

    @property
    def _row_size(self) -> int:
        return self.key_dim + (0 if self.values_in_keys else self.value_dim)

    @property
    def _part_sizes(self) -> list[int]:
        per_channel = BLOCK_TOKENS * self.bits // 16, 0 if self.bits == 16 else BLOCK_TOKENS // _GROUP
        sides = self.key_dim, 0 if self.values_in_keys else self.value_width
        return [channels * size for channels in sides for size in per_channel]
