"""The scheduler's side of the on-disk prompt cache: starts saves and restores, and pins their blocks meanwhile.

A sequence is saved as soon as its request ends, so it is normally on disk long before its blocks are evicted. Each
transfer holds a fork of the sequence, so nothing can free or overwrite the memory that an I/O thread is using.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ktiree.engine.disk_threads import DiskThreads, Task
from ktiree.engine.request import Request
from ktiree.errors import Error
from ktiree.kvcache.dump import Manager
from ktiree.kvcache.group import EVERY_LAYER
from ktiree.kvcache.manager import Allocation
from ktiree.kvcache.prefixes import Prefix
from ktiree.kvcache.prompt_files import Record
from ktiree.kvcache.prompt_store import Hit, PromptStore
from ktiree.tables.layouts import BLOCK_TOKENS

_log = logging.getLogger("ktiree")


@dataclass(eq=False)
class Transfer:
    """A save or a restore in progress."""

    task: Task
    hold: Allocation  # Keeps its blocks and snapshots from being reused.
    sequence: Record | None = None  # The sequence being saved, or None for a restore.


class PromptCache:
    """Saves and restores sequences for the engine's thread. A failure is logged, and is at worst a cache miss."""

    def __init__(self, cache: Manager, store: PromptStore) -> None:
        """Reads the folder's index on the calling thread, so that the first request finds what was saved."""
        self._cache, self._store, self.threads = cache, store, DiskThreads()
        self._transfers: list[Transfer] = []
        folder = store.folder

        def clean_up() -> None:
            with folder.writing():
                folder.trim()

        _attempt("read its folder", folder.refresh)
        self.threads.write(Task(lambda _: _attempt("clean up its folder", clean_up)))

    @property
    def will_free_blocks(self) -> bool:
        """Tells whether a save or a cancelled restore holds blocks, which can be evicted once it is done."""
        return any(each.sequence or each.task.is_cancelled for each in self._transfers)

    def find(self, request: Request) -> Hit | None:
        if request.needs_all_logits or not request.uses_prompt_cache:
            return None
        # The last token is always computed, for its logits.
        return self._store.find(request.cache_ids, request.scope, min(len(request.tokens) - 1, request.reusable_tokens))

    def save(self, prefix: Prefix, prompt_length: int) -> None:
        """Starts to save a finished sequence, with its pinned snapshots, its branch points and its last snapshot."""
        store, length = self._store, len(prefix.tokens)
        if length < BLOCK_TOKENS:
            return
        snapshots = sorted({*prefix.pinned, *prefix.branch_points, length} & prefix.allocation.snapshots.keys())
        key, prompt_length = store.layout.key(prefix.scope), min(prompt_length, length)
        sequence = Record(key, prefix.tokens[:], prompt_length, list(prefix.replies), snapshots, sorted(prefix.pinned))
        for earlier in self._transfers:  # If the disk falls behind, skip queued saves of this conversation.
            if earlier.sequence and store.replaces(sequence, earlier.sequence):
                earlier.task.is_cancelled = True
        prefix.save_hold = hold = self._cache.fork(prefix.allocation, length)
        task = Task(lambda _: _attempt("save a prompt", lambda: store.save(sequence, hold)))
        self._transfers.append(Transfer(task, hold, sequence))
        self.threads.write(task)

    def restore(self, hit: Hit, allocation: Allocation, first_block: int) -> Task:
        """Starts to read an allocation's snapshots and sliding windows, and its other blocks from `first_block` on."""
        store, groups = self._store, self._cache.groups
        parts = [
            part
            for part in store.layout.parts(hit.length, allocation.snapshots)
            if part.group is None or groups[part.group].window or part.position >= first_block
        ]
        for group, table in zip(groups, allocation.tables, strict=True):
            group.invalidate(EVERY_LAYER, table, first_block * BLOCK_TOKENS, hit.length)
        hold = self._cache.fork(allocation, hit.length)

        def read(task: Task) -> bool:
            if _attempt("restore a prompt", lambda: store.restore(hit, parts, hold, lambda: task.is_cancelled)):
                return True
            hit.record.is_broken = True
            # Queued now, so that damaged parts are gone before the recomputed prompt is saved.
            self.threads.write(Task(lambda _: _attempt("check a prompt", lambda: store.delete_damaged(hit))))
            return False

        self._transfers.append(Transfer(task := Task(read), hold))
        self.threads.read(task)
        return task

    def collect(self) -> list[Task]:
        """Frees what finished transfers held, and returns their tasks."""
        finished = [each for each in self._transfers if each.task.done.is_set()]
        for transfer in finished:
            self._transfers.remove(transfer)
            self._cache.free(transfer.hold)
        return [transfer.task for transfer in finished]


def _attempt(action: str, function: Callable[[], None]) -> bool:
    try:
        function()
    except Exception as error:
        is_expected = isinstance(error, OSError | Error)
        _log.warning("The prompt cache could not %s: %s", action, error, exc_info=not is_expected)
        return False
    return True
