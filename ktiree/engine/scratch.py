"""An upper estimate of the memory that a step takes beside the weights and the KV cache, without compiling."""

from ktiree.kvcache.manager import STEP_TOKENS
from ktiree.modeling.mixer_specs import GatedDeltaNet, Mixer
from ktiree.modeling.spec import MixtureOfExperts, Mlp, ModelSpec
from ktiree.tables.layouts import BLOCK_TOKENS

_MAX_LOGITS = 2**25  # In one step.
# A small step keeps a partial sum for each query and each segment of its keys, within `tiled/attention.mlir`'s bounds.
_MAX_SPLIT_FLOATS, _MAX_SPLIT_QUERIES = 2**27, 128 * 32
_SHORT_SEGMENTS, _SEGMENT_TOKENS = 32, 2048


def most_logit_rows(model: ModelSpec) -> int:
    return max(1, min(STEP_TOKENS, _MAX_LOGITS // model.vocabulary))


def scratch_bytes(model: ModelSpec, context: int) -> int:
    """For the largest step at this context. Layers of one kind reuse each other's memory, so each kind counts once."""
    mixers, ffns = {layer.mixer for layer in model.layers}, {layer.ffn for layer in model.layers}
    per_token = 8 * model.residual_width + sum(_ffn_floats(ffn, model.hidden) for ffn in ffns)
    logits = 4 * most_logit_rows(model) * model.vocabulary  # With the sampler's copies.
    return 4 * (STEP_TOKENS * per_token + logits) + sum(_mixer_bytes(mixer, context) for mixer in mixers)


def _ffn_floats(ffn: Mlp | MixtureOfExperts, hidden: int) -> int:
    if isinstance(ffn, Mlp):
        return 2 * (hidden + ffn.intermediate)
    shared = _ffn_floats(ffn.shared_expert, hidden) if ffn.shared_expert else 0
    return ffn.router.top_k * _ffn_floats(ffn.expert, hidden) + shared + 8 * ffn.experts


def _mixer_bytes(mixer: Mixer, context: int) -> int:
    if isinstance(mixer, GatedDeltaNet):
        return 4 * STEP_TOKENS * 4 * (mixer.channels + mixer.value_heads * mixer.value_dim)
    size = 0
    for use, shape in mixer.caches.items():
        size += 4 * STEP_TOKENS * 3 * shape.query_heads * (shape.key_dim + shape.value_dim)
        entries = context // max(shape.pool, 1) + BLOCK_TOKENS
        entry_bytes = 2 * shape.kv_heads * (shape.key_dim + (0 if shape.values_in_keys else shape.value_dim))
        if use == "index":  # Each token rates every key.
            size += 4 * STEP_TOKENS * entries
            continue
        if shape.pool and mixer.indexer:  # Each token gathers the entries that it has chosen.
            entries = mixer.indexer.top_k * mixer.indexer.span // shape.pool + 2 * BLOCK_TOKENS
        if shape.pool:
            size += STEP_TOKENS * entries * entry_bytes
        segments = _SHORT_SEGMENTS + min(entries, shape.window or entries) // _SEGMENT_TOKENS
        size += 4 * min(_MAX_SPLIT_FLOATS, segments * _MAX_SPLIT_QUERIES * shape.value_dim)
    return size
