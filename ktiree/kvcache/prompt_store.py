"""Finds, saves and restores one model's sequences in a prompt cache's folder."""

import array
import bisect
import dataclasses
import errno
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.kvcache import prompt_files
from ktiree.kvcache.manager import Allocation
from ktiree.kvcache.prefixes import common_length, merged_ranges, shareable_length
from ktiree.kvcache.prompt_files import PART_OVERHEAD, Record
from ktiree.kvcache.prompt_folder import PromptFolder, is_damage, total_size
from ktiree.kvcache.prompt_layout import Part, PromptLayout
from ktiree.tables.layouts import BLOCK_TOKENS

_REPLY_OPENING = 16  # The maximum length of a chat template's generation prompt.
_PREFETCHED_PARTS = 16


class Hit(NamedTuple):
    """The saved sequence that matches a prompt best."""

    record: Record
    length: int  # The tokens that can be restored.
    common: int  # The length of the common prefix, rounded down as `shareable_length` requires.
    layout: PromptLayout  # That of the record.


class PromptStore:
    """One model's view of the folder. `find` and `replaces` do no I/O, and may run during saves and restores."""

    def __init__(self, folder: PromptFolder, layouts: Sequence[PromptLayout], message_ends: Collection[int]) -> None:
        """It saves in the first of the `layouts`, and restores from any."""
        self.folder, self.layout, self._layouts, self._message_ends = folder, layouts[0], layouts, message_ends

    def find(self, tokens: list[int], scope: str, max_length: int) -> Hit | None:
        """Finds the record that restores the longest prefix of a prompt, up to `max_length` tokens."""
        wanted, best = array.array("i", tokens), None
        for layout in self._layouts:
            key = layout.key(scope)
            for record in self.folder.records.values():
                if record.key == key and not record.is_broken:
                    common = common_length(record.tokens, wanted)
                    common = shareable_length(wanted, common, record.replies, self._message_ends)
                    if (length := layout.resumable(record, min(common, max_length))) > (best.length if best else 0):
                        best = Hit(record, length, common, layout)
        return best

    def replaces(self, new: Record, old: Record) -> bool:
        """Tells whether `new` is a later step of the same conversation, even if its template rewrote the reply."""
        if new.key != old.key:
            return False
        common = common_length(new.tokens, old.tokens)
        if common == len(old.tokens):
            return True
        opening = range(old.prompt_length, max(old.prompt_length - _REPLY_OPENING, 0), -1)
        messages_end = next((end for end in opening if old.tokens[end - 1] in self._message_ends), old.prompt_length)
        return new.prompt_length > old.prompt_length and common >= messages_end

    def save(self, sequence: Record, allocation: Allocation) -> None:
        """Saves a sequence, or as much of its start as the folder can hold. Its `parts` are filled in here."""
        with self.folder.writing():
            # Snapshots that an earlier step saved cost no write, so keep them while they are still in memory.
            earlier_steps = [old for old in self.folder.records.values() if self.replaces(sequence, old)]
            earlier = {position for old in earlier_steps for position in old.snapshots}
            snapshots = sorted({*sequence.snapshots, *earlier} & allocation.snapshots.keys())
            record = self._fitted(dataclasses.replace(sequence, snapshots=snapshots))
            replaced = [old for old in self.folder.records.values() if self.replaces(record, old)]
            record = dataclasses.replace(record, replies=_inherited_replies(record, replaced))
            parts = {name: part for part, name in _names(self.layout, record).items()}

            def write_part(path: Path) -> None:
                arrays = self.layout.arrays_to_save(allocation, parts[path.name], len(record.tokens))
                prompt_files.write_part(path, arrays)

            self.folder.add(record, replaced, write_part)

    def restore(self, hit: Hit, parts: list[Part], allocation: Allocation, is_cancelled: Callable[[], bool]) -> None:
        """Reads some of a record's parts into an allocation. After an error the allocation holds garbage."""
        prompt_files.mark_used(self.folder.path, record := hit.record)
        names = hit.layout.names(record.key, record.tokens, parts)
        paths = [self.folder.path / names[part] for part in parts]
        for path in paths[:_PREFETCHED_PARTS]:
            prompt_files.prefetch(path)
        for index, (part, path) in enumerate(zip(parts, paths, strict=True)):
            if is_cancelled():
                return
            if index + _PREFETCHED_PARTS < len(paths):
                prompt_files.prefetch(paths[index + _PREFETCHED_PARTS])
            hit.layout.read(path, allocation, part)

    def delete_damaged(self, hit: Hit) -> None:
        """Deletes the damaged parts of a record that failed to restore, since saves skip existing parts."""
        for part, name in _names(hit.layout, hit.record).items():
            path = self.folder.path / name
            try:
                size = min(prompt_files.part_bytes(path), hit.layout.size(part) - PART_OVERHEAD)
                prompt_files.read_part(path, [np.empty(size, np.uint8)])
            except (CheckpointError, OSError) as error:
                if is_damage(error):
                    path.unlink(missing_ok=True)

    def _fitted(self, sequence: Record) -> Record:
        capacity, length = self.folder.capacity(), len(sequence.tokens)
        if total_size([whole := self._shortened(sequence, length)]) <= capacity:
            return whole
        lengths = sequence.snapshots if self.layout.has_snapshots else range(BLOCK_TOKENS, length, BLOCK_TOKENS)
        count = bisect.bisect_right(lengths, capacity, key=lambda each: total_size([self._shortened(sequence, each)]))
        if not count:
            raise OSError(errno.ENOSPC, "the disk or the size limit leaves no room for it")
        return self._shortened(sequence, lengths[count - 1])

    def _shortened(self, sequence: Record, length: int) -> Record:
        """Returns the record of a sequence's first tokens, with its parts."""
        snapshots = [position for position in sequence.snapshots if position <= length]
        pinned = [position for position in sequence.pinned if position in snapshots]
        prompt_length, replies = min(sequence.prompt_length, length), _clipped(sequence.replies, length)
        record = Record(sequence.key, sequence.tokens[:length], prompt_length, replies, snapshots, pinned)
        record.parts = {name: self.layout.size(part) for part, name in _names(self.layout, record).items()}
        return record


def _names(layout: PromptLayout, record: Record) -> dict[Part, str]:
    return layout.names(record.key, record.tokens, layout.parts(len(record.tokens), record.snapshots))


def _inherited_replies(record: Record, replaced: list[Record]) -> list[range]:
    """Merges in the replaced records' `replies`, so that their clients keep getting token-exact matches."""
    inherited = [each for old in replaced for each in _clipped(old.replies, common_length(old.tokens, record.tokens))]
    return merged_ranges([*record.replies, *inherited])


def _clipped(replies: list[range], length: int) -> list[range]:
    return [range(each.start, min(each.stop, length + 1)) for each in replies if each.start <= length]
