"""Which layers are of which kind, by a config's lists or by its family's rules."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.modeling.config import ModelConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")
_INDEXED_POOL, _HEAVY_POOL = "compressed_sparse_attention", "heavily_compressed_attention"
_BY_POOL = {0: SLIDING, 4: _INDEXED_POOL, 128: _HEAVY_POOL}


@dataclass(frozen=True, kw_only=True)
class LayerRules:
    """What holds where a config has no list. Every nth counts from 1."""

    first_routed_layer: int = 0
    routed_every: int = 1
    full_every: int = 0  # The other layers are recurrent, or have the window.
    first_window_layer: int = 0
    window_layers_below: int = 0
    ends_full: bool = False  # This one overrides a list too.
    index_every: int = 1
    index_offset: int = 0  # So many layers at the start all have an indexer.
    first_chosen_routes: int = 0  # The layers before it have listed routes.
    first_ngram_layer_id: int = 0


def layers_by_kind(
    model: ModelConfig, rules: LayerRules, values: dict[str, Any], keys: dict[str, str]
) -> dict[str, Any]:
    """The fields of `ModelConfig` that list layers."""

    def listed(field: str, kinds: Collection[str]) -> list[str] | None:
        if (given := values.get(field)) is None:
            return None
        if not isinstance(given, list | str) or len(given) != model.layers:
            raise ArgumentError(f"{keys[field]} must have an entry for each of the {model.layers} layers")
        if unknown := [each for each in given if each not in tuple(kinds)]:
            raise ArgumentError(f"{keys[field]} = {unknown[0]!r} is not supported here, only {', '.join(kinds)}")
        return list(given)

    def where(types: list[str], *kinds: str) -> tuple[int, ...]:
        return tuple(layer for layer, type in enumerate(types) if type in kinds)

    layers = range(model.layers)
    other = LINEAR if model.recurrent_value_heads else SLIDING if model.window else FULL
    known = dict.fromkeys([FULL, other, *(_INDEXED if model.index_tokens else ())])
    if model.output_groups:
        mixers = listed("layer_types", _BY_POOL.values()) or _compressed_types(model.layers, values, keys)
    else:
        mixers = listed("layer_types", known) or [FULL if _is_full(rules, layer) else other for layer in layers]
    if rules.ends_full:
        mixers[-1] = FULL

    dense = values.get("dense_layers", [])
    if not isinstance(dense, list):
        raise ArgumentError(f"{keys['dense_layers']} must be a list of layers, not {dense!r}")
    routed = range(rules.routed_every - 1, model.layers if model.experts else 0, rules.routed_every)
    by_rule = ["dense" if i not in routed or i < rules.first_routed_layer or i in dense else "sparse" for i in layers]

    by_rule[: rules.first_chosen_routes] = ["hash_moe"] * min(rules.first_chosen_routes, model.layers)
    ffns = listed("ffn_types", ("hash_moe", "moe") if model.output_groups else ("dense", "sparse")) or by_rule

    ngrams, first = values.get("ngram_layers", []), rules.first_ngram_layer_id
    if not isinstance(ngrams, list) or any(each not in range(first, first + model.layers) for each in ngrams):
        raise ArgumentError(f"{keys['ngram_layers']} must be a list of layers, counted from {first}, not {ngrams!r}")

    is_shared = (max(layer + 1 - rules.index_offset, 0) % rules.index_every for layer in layers)
    indexers = listed("indexer_types", ("full", "shared", "F", "S")) or ["S" if each else "F" for each in is_shared]
    return {
        "window_layers": where(mixers, SLIDING),
        "recurrent_layers": where(mixers, LINEAR),
        "dense_layers": where(ffns, "dense"),
        "listed_route_layers": where(ffns, "hash_moe"),
        "indexed_pool_layers": where(mixers, _INDEXED_POOL),
        "heavy_pool_layers": where(mixers, _HEAVY_POOL),
        "ngram_layers": tuple(layer for layer in layers if first + layer in ngrams),
        "shared_index_layers": where(indexers, "shared", "S"),
    }


def _compressed_types(layers: int, values: dict[str, Any], keys: dict[str, str]) -> list[str]:
    """DeepSeek-V4's, from the tokens of each layer's entries. Those of layers for speculation may follow."""
    pools = values.get("pools", [4 if layer > 1 and layer % 2 else 128 for layer in range(layers)])
    if not isinstance(pools, list) or len(pools) < layers or any(each not in tuple(_BY_POOL) for each in pools):
        raise ArgumentError(f"{keys['pools']} must give 0, 4 or 128 for each of the {layers} layers")
    return [_BY_POOL[each] for each in pools[:layers]]


def _is_full(rules: LayerRules, layer: int) -> bool:
    if rules.full_every and (layer + 1) % rules.full_every == 0:
        return True
    return layer < rules.first_window_layer or 0 < rules.window_layers_below <= layer
