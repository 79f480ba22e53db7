"""Checks a saved prompt by recomputing its first tokens, for files whose hashes cannot tell which model wrote them."""

from collections.abc import Callable, Sequence

from ktiree.engine.generation import Job
from ktiree.engine.loop import Engine
from ktiree.engine.scheduler import Scheduler
from ktiree.errors import CheckpointError, warn
from ktiree.kvcache.dump import Saved
from ktiree.kvcache.dump_comparison import Pages, copy_pages, largest_difference
from ktiree.runtime.buffers import Buffer

_CHECKED_TOKENS = 256
# Relative errors of keys and values. With SmolLM2, another target gives up to 0.05, and its base model 0.55.
_SAME_MODEL, _RELATED_MODEL = 0.06, 0.7


class _Prefill(Job):
    """Computes tokens only to leave them in the prefix cache."""

    def take(self, computed: list[int], rows: Sequence[Buffer]) -> None:
        self.cached += len(computed)
        self.is_done = self.cached == len(self.tokens)


def check_saved_prompt(engine: Engine, path: object, read: Callable[[Scheduler[Job]], Saved]) -> bool:
    """Tells whether the file's keys and values match this model's, apart from rounding.

    If they are only similar, as after other quantization or a fine-tune, this prefills the whole prompt instead and
    returns False. If they are unrelated, it raises `CheckpointError`.
    """
    cache = engine.runner.cache
    refusal = CheckpointError(f"{path} is from another model, or from other weights of it")

    def sample(scheduler: Scheduler[Job]) -> tuple[list[int], int, Pages]:
        saved = read(scheduler)
        try:
            tokens = saved.tokens[: min(*saved.lengths, engine.context)]
            # If every layer has a sliding window, the file may hold only the last tokens.
            count = len(tokens) if all(group.window for group in cache.groups) else min(len(tokens), _CHECKED_TOKENS)
            return tokens, count, copy_pages(cache, saved.allocation, count)
        finally:
            cache.free(saved.allocation)

    def computed_pages(scheduler: Scheduler[Job]) -> Pages:
        matching = [prefix for prefix in scheduler.prefixes if prefix.tokens[:count].tolist() == tokens[:count]]
        return copy_pages(cache, matching[-1].allocation, count) if matching else {}

    tokens, count, saved_pages = engine.call(sample)
    if (
        not tokens or not 0 <= min(tokens) <= max(tokens) < engine.runner.model.vocab_size
    ):  # Images cannot be recomputed.
        raise refusal
    engine.run(_Prefill(tokens[:count]))
    difference = largest_difference(cache, saved_pages, engine.call(computed_pages), count)
    if difference is not None and difference <= _SAME_MODEL:
        return True
    if difference is not None and difference > _RELATED_MODEL:
        raise refusal
    warn(f"{path} was saved with other weights or settings, so its {len(tokens):,} tokens are computed again")
    engine.run(_Prefill(tokens))
    return False
