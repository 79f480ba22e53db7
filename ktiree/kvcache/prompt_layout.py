"""Splits a sequence into the parts of a prompt cache, and finds each part's memory in the KV cache."""

import array
import dataclasses
import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktiree.kvcache import prompt_files
from ktiree.kvcache.block_tables import window_pages
from ktiree.kvcache.dump import Manager, zero_padded
from ktiree.kvcache.manager import Allocation, held_pages
from ktiree.kvcache.prompt_files import PART, PART_OVERHEAD, Record, hashed_name
from ktiree.kvcache.sparse import Sparse
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS


class Part(NamedTuple):
    """One block of one cache group, or the recurrent state of one snapshot."""

    group: int | None  # None for a recurrent state.
    position: int  # In the sequence: in blocks for a block, and in tokens for a snapshot.


class PromptLayout:
    """Maps parts to KV cache memory. It reads only the manager's immutable fields, so any thread may use it."""

    def __init__(self, cache: Manager, model: str, sparse: Sparse | None, *, with_draft_head: bool = True) -> None:
        """Without the draft head, it is the layout in which the same model saves its prompts if it has none."""
        self._groups, self.has_snapshots = cache.groups, cache.states is not None
        self._has_importance = bool(sparse and sparse.anchor == "dynamic")
        self._has_draft_head = with_draft_head and any(group.model_layers < group.layers for group in cache.groups)
        self._whole = None if with_draft_head else PromptLayout(cache, model, sparse)
        layers = [group.layers if with_draft_head else group.model_layers for group in cache.groups]
        self._group_memory = [
            [
                each.array[:count]
                for each in ([group.pages, group.importance] if self._has_importance else [group.pages])
            ]
            for group, count in zip(cache.groups, layers, strict=True)
        ]
        self._states, state_floats = None, 0
        if cache.states and cache.states.values:
            state_floats = cache.states.values.array.shape[1] - (0 if with_draft_head else cache.states.draft_floats)
            self._states = cache.states.values.array[:, :state_floats]
        shapes = [
            [count, group.kv_heads, group.window, group.format.dtype, group.format.paired(False).size]
            for group, count in zip(cache.groups, layers, strict=True)
        ]
        self._settings = [model, shapes, state_floats, sparse and dataclasses.astuple(sparse)]

    def key(self, scope: str) -> str:
        return hashed_name(json.dumps([*self._settings, scope]).encode())

    def parts(self, length: int, snapshots: Collection[int]) -> list[Part]:
        """Lists the parts of a sequence with this length and these snapshots."""
        pages = [held_pages(group, length, snapshots) for group in self._groups]
        blocks = [Part(index, page) for index, held in enumerate(pages) for page in held]
        return blocks if self._states is None else [*blocks, *(Part(None, each) for each in sorted(snapshots))]

    def names(self, key: str, tokens: "array.array[int]", parts: Collection[Part]) -> dict[Part, str]:
        """Names each part by a hash of all the tokens that it depends on, so that sequences share their prefixes."""
        # A block's importance comes from the tokens of the next block, and a draft head's last keys from its first.
        reach = BLOCK_TOKENS + (BLOCK_TOKENS if self._has_importance else self._has_draft_head)
        ends = {
            part: part.position if part.group is None else min(part.position * BLOCK_TOKENS + reach, len(tokens))
            for part in parts
        }
        digest, hashed, digests = hashlib.sha256(key.encode()), 0, {}
        for end in sorted(set(ends.values())):
            digest.update(tokens[hashed:end])
            digests[end], hashed = digest.hexdigest(), end
        return {part: hashed_name(json.dumps([digests[end], *part]).encode(), PART) for part, end in ends.items()}

    def size(self, part: Part) -> int:
        """Returns an upper bound on the bytes of a part's file, whichever target saved it."""
        size = PART_OVERHEAD + sum(each[:, 0].nbytes for each in self._memory(part))
        if part.group is None:
            return size
        group = self._groups[part.group]
        return size + 2 * len(self._memory(part)[0]) * group.kv_heads * (
            group.format.paired(True).size - group.format.size
        )

    def read(self, path: Path, allocation: Allocation, part: Part) -> None:
        """Fills a part's memory from its file, whose size tells whether its pages are paired."""
        for unsaved in self._whole.arrays(allocation, part) if self._whole else ():
            unsaved.fill(0)  # A draft head must find no trace of other sequences.
        arrays = self.arrays(allocation, part)
        if part.group is None or prompt_files.part_bytes(path) == sum(each.nbytes for each in arrays):
            prompt_files.read_part(path, arrays)
            return
        group, stored, pages = self._groups[part.group], list(arrays), slice(0, None, len(self._memory(part)))
        other = group.format.paired(not group.format.is_paired)
        stored[pages] = np.zeros((len(self._memory(part)[0]), group.kv_heads, other.size), np.uint16)
        prompt_files.read_part(path, stored)
        for source, own in zip(stored[pages], arrays[pages], strict=True):
            group.format.convert(source, own)

    def arrays(self, allocation: Allocation, part: Part) -> list[Array]:
        """Returns views of a part's memory, in the order of its file."""
        table = allocation.snapshots if part.group is None else allocation.tables[part.group]
        memory = self._memory(part)
        return [each[layer, table[part.position]] for layer in range(len(memory[0])) for each in memory]

    def arrays_to_save(self, allocation: Allocation, part: Part, length: int) -> list[Array]:
        """Returns a part's arrays with zeros after the last token, where another scope's data may remain."""
        arrays = self.arrays(allocation, part)
        if part.group is None:
            return arrays
        group, per_layer = self._groups[part.group], len(self._memory(part))
        count = length - part.position * BLOCK_TOKENS
        layers = (arrays[start : start + per_layer] for start in range(0, len(arrays), per_layer))
        return [each for layer in layers for each in zero_padded(group, layer, count, length)]

    def resumable(self, record: Record, tokens: int) -> int:
        """Returns the last position, up to `tokens`, from which a sequence can resume with this record."""
        if self._has_importance:
            return tokens - tokens % BLOCK_TOKENS
        if not self.has_snapshots or (self._states is None and self._has_windows(record, tokens)):
            return tokens
        return max((position for position in record.snapshots if position <= tokens), default=0)

    def _has_windows(self, record: Record, position: int) -> bool:
        return all(
            set(window_pages(group.window, position)) <= set(held_pages(group, len(record.tokens), record.snapshots))
            for group in self._groups
            if group.window
        )

    def _memory(self, part: Part) -> list[Array]:
        """Returns the arrays that hold parts of this kind, each [layers, blocks or slots, ...]."""
        if part.group is None:
            assert self._states is not None
            return [self._states[None]]
        return self._group_memory[part.group]
