"""Chooses how many tokens a step takes while no request decodes."""

from ktiree.engine.scratch import MAX_RATINGS, bytes_per_step_token
from ktiree.kvcache.manager import SMALL_STEP_TOKENS
from ktiree.modeling.layers import LatentAttention
from ktiree.modeling.spec import ModelSpec
from ktiree.tables.targets import Target

MAX_STEP_TOKENS = 16384  # That a user may ask for.
_MAX_DEFAULT = 4096
_ROWS_PER_EXPERT = 128  # From so many on, reading and unpacking an expert's weights costs little.
_EXPANSIONS_REPAID = 8  # A step this many times the break-even spends little on expanding latents.
_MEMORY_SHARE = 4  # Scratch memory may take a quarter of what the weights leave.


def default_step_tokens(model: ModelSpec, target: Target, memory: int, *, is_paged: bool = False) -> int:
    """Returns the smallest power of two beyond which a step gains little, if `memory` bytes have room for that.

    If the model `is_paged`, every step reads the experts from the disk, so a step should be as large as it can be.
    """
    useful = [_ROWS_PER_EXPERT * moe.router.num_experts // moe.router.top_k for moe in model.moe_layers.values()]
    latent = (op for _, op in model.ops if isinstance(op, LatentAttention))
    useful += [_EXPANSIONS_REPAID * (op.fewest_expanded_tokens or 0) for op in latent]
    useful += [MAX_STEP_TOKENS] * is_paged
    affordable = min(
        MAX_STEP_TOKENS if is_paged else _MAX_DEFAULT, memory // _MEMORY_SHARE // bytes_per_step_token(model)
    )
    tokens = SMALL_STEP_TOKENS
    while target.tuned and tokens < max(useful, default=0) and 2 * tokens <= affordable:
        tokens *= 2
    return tokens


def step_tokens_at(model: ModelSpec, step_tokens: int, length: int) -> int:
    """Shrinks a step whose longest sequence has this length, so that an indexer's ratings stay within their bound."""
    if not model.indexer:
        return step_tokens
    return min(step_tokens, max(SMALL_STEP_TOKENS, MAX_RATINGS * model.indexer.tokens_per_key // max(length, 1)))
