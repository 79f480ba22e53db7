"""The arguments of a model's entry points, and the shapes of the cache that they pass."""

import dataclasses

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.pages import PageFormat
from ktiree.modeling.mixer_specs import CacheShape
from ktiree.modeling.mlir import INDEX, Type, tensor
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import ALIGNMENT
from ktiree.tables.layouts import BLOCK_TOKENS, PANEL

_MAX_CACHE_BYTES = 2**44


def group_argument(name: str, group: int) -> str:
    """The name of an argument of which each cache group has its own."""
    return f"{name}_{group}" if group else name


def page_format(shape: CacheShape, dtype: str, *, repeats_latents: bool = False) -> PageFormat:
    """Older modules need pages that hold the latents again, as values."""
    format = PageFormat(dtype, shape.key_dim, shape.value_dim, pool=shape.pool)
    is_shared = shape.values_in_keys and format.value_width <= shape.key_dim and not repeats_latents
    return dataclasses.replace(format, values_in_keys=is_shared)


def decode_shapes(model: ModelSpec) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Returns the shapes of each cache group's pages and block tables, as the entry point `decode` takes them.

    Its sizes are constants, yet it serves an f16 cache of any size. It takes all layers' pages as one layer's, with
    more blocks than any cache has, and a block table for each layer, which lists that layer's own blocks.
    """
    shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
    blocks = blocks_for(model.max_positions)
    width = blocks + -blocks % (ALIGNMENT // 8)  # So that each layer's table is aligned.
    for shape, layers in model.cache_groups.items():
        page_size = page_format(shape, "f16").size
        most_blocks = _MAX_CACHE_BYTES // (2 * shape.kv_heads * page_size)
        shapes.append(((1, min(most_blocks, 2**31 - 1), shape.kv_heads, page_size), (len(layers), width)))
    return shapes


def argument_types(model: ModelSpec) -> dict[str, Type]:
    """Every argument that an entry point may have, in their order. docs/bundles.md explains them."""
    per_token, rows = tensor("i64", None), tensor("f32", None, None)
    pages = [tensor("i16", len(layers), None, shape.kv_heads, None) for shape, layers in model.cache_groups.items()]

    def by_group(name: str, type: Type) -> dict[str, Type]:
        return {group_argument(name, group): type for group in range(len(pages))}

    return {
        "tokens": per_token,
        "residual": tensor("f32", None, model.residual_width),
        "partial_sums": tensor("f32", None, None, None),
        "sequences": per_token,
        "positions": per_token,
        **by_group("tables", tensor("i64", None, None)),
        "picks": per_token,
        **{group_argument("pages", group): type for group, type in enumerate(pages)},
        "bits": INDEX,
        "logits": tensor("f32", None, model.vocabulary),
        # The recurrent state
        "states": tensor("f32", None, model.state_floats),
        "slots": tensor("i64", None, 2),
        "starts": tensor("i64", None),
        # What a stage leaves for the routed experts, and for the next stage
        "next_residual": rows,
        "expert_input": rows,
        "expert_ids": tensor("i64", None, None),
        "expert_weights": rows,
        "selected": tensor("i32", None, None),
        "shares": rows,
        # The n-gram table
        "ngram_codes": tensor("i32", None, None, None, PANEL),
        "ngram_scales": tensor("i16", None, None, None, PANEL),
        # Sparse attention
        **by_group("anchors", tensor("f16", None, None, None, None, None)),
        "spans": tensor("i64", None, 3),
        **by_group("streams", INDEX),
        **dict.fromkeys(("initial", "kept", "reach", "raters"), INDEX),
        **by_group("importance", tensor("f32", None, None, None, BLOCK_TOKENS)),
    }
