"""Estimates an upper bound on a step's scratch memory, without compiling the model."""

import os

from ktiree.kvcache.manager import SMALL_STEP_TOKENS
from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.layers import LatentAttention, Mixer
from ktiree.modeling.spec import ModelSpec
from ktiree.tables.layouts import BLOCK_TOKENS
from ktiree.tables.targets import Target

MAX_RATINGS = 2**27  # Of an indexer, in a step that is larger than a small one.
_MAX_LOGITS = 2**25  # In one step.
# A step of few tiles keeps a partial sum for each query and each segment of its keys, within the bounds of `attend`.
_MAX_SPLIT_FLOATS, _MAX_SPLIT_QUERIES = 2**27, 128 * 128
_SHORT_SEGMENTS, _SEGMENT_TOKENS = 32, 2048
# What a worker's workspace holds at most, in rows of all of a head's channels as floats, without and with AMX.
_WORKSPACE_ROWS = {False: 320, True: 832}
_EXPANDED_ROWS = 512  # In the expanded form, besides those, a row for each token, and the head's two matrices.


def max_logit_rows(model: ModelSpec) -> int:
    return max(1, min(SMALL_STEP_TOKENS, _MAX_LOGITS // model.vocab_size))


def bytes_per_step_token(model: ModelSpec) -> int:
    """Returns the scratch memory that grows with a step. Identical ops reuse their memory, so they count once."""
    ops = {op for _, op in model.ops}
    return 4 * (
        8 * model.residual_width + 2 * model.draft_width + sum(op.scratch_floats(model.hidden_size) for op in ops)
    )


def scratch_bytes(model: ModelSpec, target: Target, context: int, step_tokens: int) -> int:
    """Estimates the scratch memory of the largest step."""
    logits = 16 * max_logit_rows(model) * model.vocab_size  # With the sampler's copies.
    mixers = {op for _, op in model.ops if isinstance(op, Mixer)}
    caches = (_attention_bytes(op, shape, target, context, step_tokens) for op in mixers for shape in op.caches)
    return step_tokens * bytes_per_step_token(model) + logits + sum(caches)


def _attention_bytes(mixer: Mixer, shape: CacheShape, target: Target, context: int, step_tokens: int) -> int:
    rows = context // max(shape.pool_size, 1) + BLOCK_TOKENS
    if not shape.value_dim:  # An indexer's keys, each of which every token rates.
        assert mixer.indexer
        ratings = min(step_tokens * rows, max(SMALL_STEP_TOKENS * rows, MAX_RATINGS))
        return 4 * ratings + 24 * step_tokens * (mixer.indexer.top_k + BLOCK_TOKENS)
    if shape.pool_size and mixer.indexer:
        rows = mixer.indexer.top_k * mixer.indexer.tokens_per_key // shape.pool_size + 2 * BLOCK_TOKENS
    segments = _SHORT_SEGMENTS + min(rows, shape.window or rows) // _SEGMENT_TOKENS
    queries = min(_MAX_SPLIT_QUERIES, step_tokens * shape.query_heads)
    size = 4 * min(_MAX_SPLIT_FLOATS, segments * queries * shape.value_dim)
    if target.tuned:
        return size + (os.cpu_count() or 1) * _workspace_bytes(mixer, shape, target, step_tokens)
    row_bytes = 2 * shape.kv_heads * (shape.key_dim + (0 if shape.values_in_keys else shape.value_dim))
    return size + (step_tokens * rows * row_bytes if shape.pool_size else 0)  # Each token gathers its own rows.


def _workspace_bytes(mixer: Mixer, shape: CacheShape, target: Target, step_tokens: int) -> int:
    rows = _WORKSPACE_ROWS[target.loads_tiles]
    floats = rows * (shape.key_dim + shape.value_dim + 96)
    if isinstance(mixer, LatentAttention) and mixer.fewest_expanded_tokens:
        channels = mixer.qk_nope_head_dim + mixer.rope.rotary_dim + mixer.v_head_dim
        floats += (rows + step_tokens + _EXPANDED_ROWS + mixer.kv_lora_rank) * (channels + 32)
    return 4 * floats
