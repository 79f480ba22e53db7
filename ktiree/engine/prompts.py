"""Exports and imports a prompt's KV cache, through a file or through shared memory."""

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ktiree.bundles.identity import Identity
from ktiree.engine.generation import Job
from ktiree.engine.loop import Engine
from ktiree.engine.prompt_check import check_saved_prompt
from ktiree.engine.scheduler import Scheduler
from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.kvcache import dump, dump_file
from ktiree.kvcache.block_tables import blocks_for, new_table
from ktiree.kvcache.group import EVERY_LAYER
from ktiree.kvcache.manager import Allocation
from ktiree.kvcache.prefixes import Prefix
from ktiree.runtime import arrays


class Prompts:
    """Saves, loads, lends and borrows prompts. The work runs on the engine's thread, between two steps."""

    def __init__(self, engine: Engine, identity: Identity, foreign: Allocation | None) -> None:
        self._engine, self._identity = engine, identity
        self._foreign = foreign  # In a shared cache, the blocks of the other process.

    def save(self, path: object) -> None:
        def write(scheduler: Scheduler[Job]) -> None:
            cache, latest = self._engine.runner.cache, _latest(scheduler)
            group = cache.groups[0]
            lengths, tokens = [len(latest.tokens)] * group.model_layers, latest.tokens.tolist()
            saved = dump.Saved(latest.allocation, lengths, tokens, tracks_importance=group.tracks_importance)
            dump.save(path, cache, saved, self._identity.name)

        self._engine.call(write)

    def load(self, path: object) -> None:
        is_regular = dump_file.is_regular(path)
        needs_check = is_regular and self._identity.matches(dump_file.saved_model(path)) is None
        unverified_names: list[str] = []

        def is_model(name: object) -> bool:
            if (matches := self._identity.matches(name)) is not None:
                return matches
            if not is_regular:
                unverified_names.append(str(name))
            return needs_check or not is_regular

        def read(scheduler: Scheduler[Job]) -> dump.Saved:
            runner = self._engine.runner
            scheduler.finish_transfers()
            try:
                saved = dump.load(path, runner.cache, is_model, scheduler.evict)
            finally:
                for group in runner.cache.groups:
                    group.tracks_importance = runner.tracks_importance
            if runner.tracks_importance and not saved.tracks_importance:
                runner.cache.free(saved.allocation)
                raise CheckpointError(f"{path} was saved without the dynamic anchor, so it has no importance scores")
            return saved

        def adopt(scheduler: Scheduler[Job]) -> None:
            saved = read(scheduler)
            if not unverified_names:
                scheduler.prefixes.add(saved.tokens[: min(saved.lengths)], saved.allocation)
                return
            try:  # The check reads the prompt twice, which a pipe does not allow, so it gets a copy.
                copy = Path(copies.enter_context(tempfile.TemporaryDirectory()), Path(str(path)).name)
                dump.save(copy, self._engine.runner.cache, saved, unverified_names[0])
                copies.callback(self.load, copy)
            finally:
                scheduler.cache.free(saved.allocation)

        self._engine.wait_for_disk()  # Blocks that are being saved cannot be evicted.
        with contextlib.ExitStack() as copies:
            if not needs_check or check_saved_prompt(self._engine, path, read):
                self._engine.call(adopt)

    @contextlib.contextmanager
    def lend(self) -> Iterator[list[int]]:
        """Yields a ticket: a checksum, the number of tokens, the tokens and their block table."""

        def hold(scheduler: Scheduler[Job]) -> tuple[list[int], Allocation]:
            latest = _latest(scheduler)
            return latest.tokens.tolist(), scheduler.cache.fork(latest.allocation, len(latest.tokens))

        self._foreign_blocks()  # Raises unless the cache is shared.
        tokens, allocation = self._engine.call(hold)
        try:
            contents = [len(tokens), *tokens, *allocation.tables[0]]
            yield [self._checksum(contents), *contents]
        finally:
            self._unless_closed(lambda scheduler: scheduler.cache.free(allocation))

    @contextlib.contextmanager
    def borrow(self, ticket: object) -> Iterator[None]:
        foreign, numbers = self._foreign_blocks(), arrays.integers("ticket", ticket, "N").tolist()
        if len(numbers) < 2 or numbers[0] != self._checksum(numbers[1:]):
            raise ArgumentError("the ticket is damaged, or from another model")
        count = numbers[1]
        tokens, table = numbers[2 : 2 + count], new_table(numbers[2 + count :])
        borrowed = set(table)
        if len(table) != blocks_for(count) or not borrowed <= foreign:
            raise ArgumentError("the ticket is not from the other side of this shared cache")

        def adopt(scheduler: Scheduler[Job]) -> None:
            self._engine.runner.cache.groups[0].invalidate_anchors(EVERY_LAYER, table)
            scheduler.prefixes.add(tokens, scheduler.cache.share([table]))

        def give_back(scheduler: Scheduler[Job]) -> None:
            for job, allocation in list(scheduler.running.items()):
                if not borrowed.isdisjoint(allocation.tables[0]):
                    scheduler.preempt(job)
            for prefix in scheduler.prefixes:
                if not borrowed.isdisjoint(prefix.allocation.tables[0]):
                    scheduler.prefixes.remove(prefix)

        try:
            self._engine.call(adopt)
            yield
        finally:
            self._unless_closed(give_back)

    def _unless_closed(self, function: Callable[[Scheduler[Job]], None]) -> None:
        if not self._engine.is_closed:
            self._engine.call(function)

    def _checksum(self, numbers: list[int]) -> int:
        model = self._identity.source or self._identity.packed
        return zlib.crc32(repr([model, numbers]).encode()) >> 1  # So that it is a positive int32.

    def _foreign_blocks(self) -> set[int]:
        if self._foreign is None:
            raise ArgumentError("this model's cache is not shared; load it with shared_cache=")
        return set(self._foreign.tables[0])


def _latest(scheduler: Scheduler[Job]) -> Prefix:
    if not scheduler.prefixes:
        raise Error("there is nothing to save; generate or chat first")
    return scheduler.prefixes.latest
