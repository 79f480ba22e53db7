"""Refuses a `ModelConfig` whose sizes do not fit each other, or the kernels."""

from ktiree.errors import ArgumentError
from ktiree.modeling.config import ModelConfig


def require_consistency(model: ModelConfig, keys: dict[str, str], *, has_rope: bool) -> None:
    def require(holds: object, problem: str) -> None:
        if not holds:
            raise ArgumentError(problem.format_map({name: name for name in vars(model)} | keys))

    require(model.query_heads % model.kv_heads == 0, "{query_heads} must be a multiple of {kv_heads}")
    require(model.latent_rank or model.head_dim % 2 == 0, f"heads must have an even size, not {model.head_dim}")
    rotates = model.rotary_dim in (range(2, model.head_dim + 1, 2) if has_rope else [0])
    require(rotates, f"RoPE cannot rotate {model.rotary_dim} of a head's {model.head_dim} channels")
    require(model.experts_per_token <= model.experts, "{experts_per_token} must not exceed {experts}")
    require(model.experts_per_token or not model.experts, "{experts_per_token} is missing")
    require(model.chosen_groups <= model.route_groups, "{chosen_groups} must not exceed {route_groups}")
    require(
        model.sigmoid_routes or model.chosen_groups == model.route_groups, "softmax routes cannot have {route_groups}"
    )
    if model.route_groups > 1:
        size, rest = divmod(model.experts, model.route_groups)
        require(size >= 2 and not rest, "{experts} must make {route_groups} equal groups of at least 2")
        require(model.experts_per_token <= size * model.chosen_groups, "{chosen_groups} leaves too few experts")
    require(
        model.query_heads % (model.window_kv_heads or 1) == 0, "{query_heads} must be a multiple of {window_kv_heads}"
    )
    require(model.window_head_dim % 2 == 0, "{window_head_dim} must be even")
    require(model.query_growth_period or not model.query_growth, "{query_growth_period} is missing")
    require(not (model.post_norms and model.experts) or model.shared_intermediate, "{shared_intermediate} is missing")
    if model.recurrent_layers:
        require(len(model.recurrent_layers) < model.layers, "at least one layer must have attention")
        require(model.activation == "silu", "{activation} must be silu in a model with a delta net")
        require(model.taps >= 2, "{taps} must be at least 2")
        is_even = model.recurrent_key_heads and model.recurrent_value_heads % model.recurrent_key_heads == 0
        require(is_even, "{recurrent_value_heads} must be a multiple of {recurrent_key_heads}")
    if model.index_tokens:
        require(model.query_rank or not model.latent_rank, "{query_rank} is missing")
        require(model.index_heads, "{index_heads} is missing")
        require(model.index_dim >= model.rotary_dim, "{index_dim} must be at least {rotary_dim}")
        require(model.index_tokens % (model.index_pool or 1) == 0, "{index_tokens} must be a multiple of {index_pool}")
        first = min(set(range(model.layers)) - set(model.recurrent_layers))
        require(first not in model.shared_index_layers, "the first layer with attention must have an indexer")
    if model.output_groups:
        require(model.query_heads % model.output_groups == 0, "{query_heads} must be a multiple of {output_groups}")
        require(model.kv_heads == 1, "{kv_heads} must be 1")
    require(model.layers - 1 not in model.listed_route_layers, "the last layer cannot take its experts from a table")
    if model.ngram_layers:
        require(len(model.ngram_layers) == 1, "{ngram_layers} may name only one layer")
        require(model.longest_ngram >= 2, "{longest_ngram} must be at least 2")
        heads = (model.longest_ngram - 1) * model.heads_per_ngram
        require(heads and model.ngram_dim % heads == 0, f"{{ngram_dim}} must make {heads} equal heads")

    # The kernels of these features take whole vectors. A multiple of 1 only has to be there.
    multiples: dict[str, int] = {}
    for is_present, steps in [
        (model.output_groups, {"head_dim": 16, "rotary_dim": 16, "query_rank": 1, "output_rank": 1, "window": 1}),
        (model.indexed_pool_layers, {"indexed_pool": 1, "index_tokens": 1}),
        (model.heavy_pool_layers, {"heavy_pool": 1}),
        (model.gates_attention, {"head_dim": 32}),
        (model.recurrent_layers, {"recurrent_key_dim": 16, "recurrent_value_dim": 32}),
        (model.index_tokens, {"index_dim": 16}),
        (model.index_tokens and model.latent_rank, {"latent_rank": 16} | ({"rotary_dim": 16} if has_rope else {})),
        (model.streams, {"hidden": 32}),
        (model.streams and not model.stream_rank, {"sinkhorn_rounds": 1}),
        (model.ngram_layers, {"ngram_taps": 1, "streams": 1}),
    ]:
        multiples |= steps if is_present else {}
    for field, step in multiples.items():
        size = getattr(model, field)
        require(size or step > 1, f"{{{field}}} is missing")
        require(size and size % step == 0, f"{{{field}}} is {size}; only positive multiples of {step} are supported")
