"""Estimates an upper bound on a step's scratch memory, without compiling the model."""

from ktiree.kvcache.manager import STEP_TOKENS
from ktiree.modeling.layers import Mixer
from ktiree.modeling.spec import ModelSpec
from ktiree.tables.layouts import BLOCK_TOKENS

_MAX_LOGITS = 2**25  # In one step.
# A small step keeps a partial sum for each query and each segment of its keys, within the bounds of `attend`.
_MAX_SPLIT_FLOATS, _MAX_SPLIT_QUERIES = 2**27, 128 * 32
_SHORT_SEGMENTS, _SEGMENT_TOKENS = 32, 2048


def max_logit_rows(model: ModelSpec) -> int:
    return max(1, min(STEP_TOKENS, _MAX_LOGITS // model.vocab_size))


def scratch_bytes(model: ModelSpec, context: int) -> int:
    """Estimates the scratch memory of the largest step. Identical ops reuse their memory, so they count once."""
    ops = {op for _, op in model.ops}
    per_token = 8 * model.residual_width + sum(op.scratch_floats(model.hidden_size) for op in ops)
    logits = 4 * max_logit_rows(model) * model.vocab_size  # With the sampler's copies.
    attention = sum(_attention_bytes(op, context) for op in ops if isinstance(op, Mixer))
    return 4 * (STEP_TOKENS * per_token + logits) + attention


def _attention_bytes(mixer: Mixer, context: int) -> int:
    size = 0
    for shape in mixer.caches:
        rows = context // max(shape.pool_size, 1) + BLOCK_TOKENS
        if not shape.value_dim:  # An indexer's keys, each of which every token scores.
            size += 4 * STEP_TOKENS * rows
            continue
        if shape.pool_size and mixer.indexer:  # Each token gathers the rows that it has selected.
            rows = mixer.indexer.top_k * mixer.indexer.tokens_per_key // shape.pool_size + 2 * BLOCK_TOKENS
        if shape.pool_size:
            row_bytes = 2 * shape.kv_heads * (shape.key_dim + (0 if shape.values_in_keys else shape.value_dim))
            size += STEP_TOKENS * rows * row_bytes
        segments = _SHORT_SEGMENTS + min(rows, shape.window or rows) // _SEGMENT_TOKENS
        size += 4 * min(_MAX_SPLIT_FLOATS, segments * _MAX_SPLIT_QUERIES * shape.value_dim)
    return size
