"""Moves a computed prompt out of a model's cache, or into it: through a file, or through shared memory."""

import contextlib
import zlib
from collections.abc import Iterator

from ktiree.engine.scheduler import History
from ktiree.engine.serving import Engine, last_history
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.kvcache import dump
from ktiree.kvcache.block_tables import blocks_for, new_table
from ktiree.kvcache.paged_cache import EVERY_LAYER
from ktiree.runtime import arrays


def save(engine: Engine, path: object, model: str) -> None:
    with engine.paused() as scheduler:
        cache, history = engine.decoder.cache, last_history(scheduler)
        saved = dump.Saved(
            history.table, [history.cached] * cache.layers, history.tokens, tracks_importance=cache.tracks_importance
        )
        dump.save(path, cache, saved, model)


def load(engine: Engine, path: object, model: str) -> None:
    with engine.paused() as scheduler:
        for history in list(scheduler.remembered):
            scheduler.forget(history)
        cache = engine.decoder.cache
        needs_importance = cache.tracks_importance
        try:
            saved = dump.load(path, cache, model)
        finally:
            cache.tracks_importance = needs_importance
        if needs_importance and not saved.tracks_importance:
            cache.pool.truncate(saved.table, 0)
            raise CheckpointError(
                f"{path} was saved without the dynamic anchor, and lacks the importance that it needs"
            )
        tokens = saved.tokens[: min(saved.lengths)]
        cache.pool.truncate(saved.table, len(tokens))
        scheduler.remember(History(tokens, len(tokens), saved.table))


@contextlib.contextmanager
def lend(engine: Engine, model: str) -> Iterator[list[int]]:
    """A ticket is a checksum, the number of tokens, the tokens and their blocks."""
    with engine.paused() as scheduler:
        _require_shared(engine)
        history = last_history(scheduler)
        table = scheduler.pool.share(history.table)
        contents = [history.cached, *history.tokens, *table]
    try:
        yield [_checksum(model, contents), *contents]
    finally:
        with engine.paused() as scheduler:
            scheduler.pool.truncate(table, 0)


@contextlib.contextmanager
def borrow(engine: Engine, ticket: object, model: str) -> Iterator[None]:
    with engine.paused() as scheduler:
        _require_shared(engine)
        numbers, foreign = arrays.integers("ticket", ticket, "N").tolist(), engine.decoder.cache.foreign_blocks
        if len(numbers) < 2 or numbers[0] != _checksum(model, numbers[1:]):
            raise ArgumentError("the ticket is damaged, or from another model")
        count = numbers[1]
        tokens, table = numbers[2 : 2 + count], numbers[2 + count :]
        if len(table) != blocks_for(count) or not all(block in foreign for block in table):
            raise ArgumentError("the ticket is not from the other side of this shared cache")
        engine.decoder.cache.outdate(EVERY_LAYER, blocks := new_table(table))
        scheduler.remember(History(tokens, count, scheduler.pool.share(blocks)))
    try:
        yield
    finally:
        with engine.paused() as scheduler:
            borrowed = set(table)
            for request in scheduler.requests:
                if not borrowed.isdisjoint(request.table):
                    scheduler.preempt(request)
            for history in [each for each in scheduler.remembered if not borrowed.isdisjoint(each.table)]:
                scheduler.forget(history)


def _checksum(model: str, numbers: list[int]) -> int:
    return zlib.crc32(repr([model, numbers]).encode()) >> 1  # So that it is a positive int32.


def _require_shared(engine: Engine) -> None:
    if not engine.decoder.cache.foreign_blocks:
        raise ArgumentError("this model's cache is its own; load it with shared_cache=")
