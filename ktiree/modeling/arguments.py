"""Defines the arguments of a model's entry points, for both the compiled module and its caller."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ktiree.kvcache.pages import PageFormat
from ktiree.modeling.mlir import Type
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS, PANEL
from ktiree.tables.targets import Target


class Argument(NamedTuple):
    element: str
    shape: tuple[str | int | None, ...] = ()  # Each axis by name or by size. A scalar has no shape.
    per_group: bool = False  # Each cache group has its own.


# An entry point takes those that it uses, in this order. docs/bundles.md explains each.
ARGUMENTS = {
    "tokens": Argument("i64", ("tokens",)),
    "residual": Argument("f32", ("tokens", "residual_width")),
    "expert_output": Argument("f32", ("tokens", "hidden_size")),
    "sequences": Argument("i64", ("tokens",)),
    "positions": Argument("i64", ("tokens",)),
    "block_tables": Argument("i64", ("table_rows", "table_width"), per_group=True),
    "logits_indices": Argument("i64", ("logits_rows",)),
    "pages": Argument("i16", ("layers", "blocks", "kv_heads", "page_words"), per_group=True),
    "cache_type": Argument("index", per_group=True),
    "logits": Argument("f32", ("logits_rows", "vocab_size")),
    # Images
    "image_rows": Argument("f32", ("image_tokens", "image_width")),
    "image_places": Argument("i64", ("image_tokens",)),
    "rope_positions": Argument("i64", ("tokens", "rope_axes")),
    "lookahead": Argument("i64", ("tokens",)),
    "is_image": Argument("i64", ("tokens",)),
    # What a draft head reads and writes
    "hidden_states": Argument("f32", ("tokens", "draft_width")),
    "next_hidden_states": Argument("f32", ("tokens", "draft_width")),
    "vocab_groups": Argument("i64", ("vocab_groups",)),
    "draft_logits": Argument("f32", ("tokens", "draft_vocab_size")),
    # Which tokens take each form of latent attention
    "expanded_runs": Argument("i64", ("runs", 2)),
    "absorbed_rows": Argument("i64", ("absorbed_tokens",)),
    # The recurrent state
    "states": Argument("f32", ("state_slots", "state_floats")),
    "state_slots": Argument("i64", ("tokens", 2)),
    "sequence_starts": Argument("i64", ("boundaries",)),
    # What a stage leaves for the routed experts, and for the next stage
    "next_residual": Argument("f32", ("tokens", "residual_width")),
    "expert_input": Argument("f32", ("tokens", "hidden_size")),
    "expert_ids": Argument("i64", ("tokens", "top_k")),
    "expert_weights": Argument("f32", ("tokens", "top_k")),
    "selected": Argument("i64", ("tokens", "index_topk")),
    "stream_weights": Argument("f32", ("tokens", "residual_streams")),
    # The n-gram table
    "ngram_codes": Argument("i32", (None, None, None, PANEL)),
    "ngram_scales": Argument("i16", (None, None, None, PANEL)),
    # Sparse attention
    "anchors": Argument("f16", (None,) * 5, per_group=True),
    "spans": Argument("i64", (None, 3)),
    "streams": Argument("index", per_group=True),
    **dict.fromkeys(("initial", "kept", "reach", "raters"), Argument("index")),
    "importance": Argument("f32", (None, None, None, BLOCK_TOKENS), per_group=True),
}


def group_argument(name: str, group: int) -> str:
    """Returns the name of one cache group's copy of an argument."""
    return f"{name}_{group}" if group else name


class CacheShape(NamedTuple):
    """What an attention layer caches for each token. Layers with the same shape form a cache group."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool = False  # The values are the first channels of the keys.
    window: int = 0
    pool_size: int = 0  # If set, the cache has one row for so many tokens, and rows are gathered before attention.

    def page_format(self, dtype: str, target: Target) -> PageFormat:
        format = PageFormat(dtype, self.key_dim, self.value_dim, pool=self.pool_size)
        format = dataclasses.replace(format, values_in_keys=self.values_in_keys and format.value_width <= self.key_dim)
        return format.paired(target.pairs_pages)


class ImageInputs(NamedTuple):
    """What the step of a model with a vision tower takes besides its tokens."""

    width: int  # Of a row. It has an embedding, and then what is added after each of the first layers.
    rope_sections: tuple[int, ...]  # With M-RoPE, how many pairs of channels follow time, rows and columns.
    pool_size: int  # If it is above 1, M-RoPE's positions are followed by those at the start of each token's pool.
    max_lookahead: int  # The most later tokens that a token sees in a sliding layer.

    @property
    def rope_axes(self) -> int:
        return len(self.rope_sections) * (2 if self.pool_size > 1 else 1)


class StepSizes(NamedTuple):
    """The sizes of a model from which the shapes of its arguments follow."""

    hidden_size: int
    residual_width: int
    vocab_size: int
    cache_groups: dict[CacheShape, list[int]]
    state_parts: dict[tuple[int, str], int]
    draft_width: int  # Of the hidden states that a draft head reads.
    images: ImageInputs | None

    def types(self) -> dict[str, Type]:
        """Returns the type of every argument that an entry point may have."""
        types, by_group = {}, [self._axis_sizes(group) for group in range(len(self.cache_groups))]
        for name, argument in ARGUMENTS.items():
            for group, sizes in enumerate(by_group if argument.per_group else by_group[:1]):
                shape = tuple(sizes.get(axis) if isinstance(axis, str) else axis for axis in argument.shape)
                types[group_argument(name, group)] = Type(argument.element, shape or None)
        return types

    def zeros(self, name: str, dynamic: dict[str, int]) -> Array:
        """Allocates an argument, given the sizes of the axes that the model leaves open."""
        (element, axes, _), sizes = ARGUMENTS[name], self._axis_sizes(0) | dynamic
        shape = [axis if isinstance(axis, int) else sizes[str(axis)] for axis in axes]
        return np.zeros(shape, f"{element[0]}{int(element[1:]) // 8}")

    def _axis_sizes(self, group: int) -> dict[str, int]:
        shape, layers = list(self.cache_groups.items())[group]
        sizes = {"hidden_size": self.hidden_size, "residual_width": self.residual_width, "vocab_size": self.vocab_size}
        if self.images:
            sizes |= {"image_width": self.images.width, "rope_axes": self.images.rope_axes}
        return sizes | {
            "draft_width": self.draft_width,
            "layers": len(layers),
            "kv_heads": shape.kv_heads,
            "state_floats": sum(self.state_parts.values()),
        }
