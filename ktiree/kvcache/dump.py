"""Saves one sequence of a KV cache to a file, and loads it. docs/kv-cache.md describes the formats.

A cache of one group without snapshots has format 2, which older releases read too. Any other has format 3.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ktiree.errors import Error
from ktiree.kvcache import dump_file
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager, held_pages
from ktiree.kvcache.sparse import SelectionHistory
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS

Manager = CacheManager[CacheGroup]
MakeRoom = Callable[[Allocation, int, int], None]  # Is told the tokens and the snapshots, before they are taken.


class Saved(NamedTuple):
    """A sequence as a file holds it."""

    allocation: Allocation
    lengths: list[int]  # By layer.
    tokens: list[int]
    selections: SelectionHistory | None = None
    tracks_importance: bool = False  # Its tokens have an importance.


def save(path: object, manager: Manager, sequence: Saved, model: str | None) -> None:
    if _is_plain(manager):
        _save_plain(path, manager.groups[0], sequence, model)
    else:
        _save_grouped(path, manager, sequence, model)


def load(
    path: object, manager: Manager, is_model: Callable[[object], bool], make_room: MakeRoom | None = None
) -> Saved:
    """Reads a sequence that was saved under a name that `is_model` accepts into new blocks, or takes none."""
    allocation = manager.allocate()
    try:
        with dump_file.reading(path) as file:
            with file.parsing():
                if ("groups" in file.header) != (file.version >= 3):  # No checksum covers the version.
                    raise file.damaged()
            if (file.version < 3) != _is_plain(manager):
                raise file.of_another_model()
            read = _load_plain if _is_plain(manager) else _load_grouped
            return read(file, manager, allocation, is_model, make_room)
    except BaseException:
        manager.free(allocation)
        raise


def _is_plain(manager: Manager) -> bool:
    return len(manager.groups) == 1 and not manager.states


def _save_plain(path: object, cache: CacheGroup, sequence: Saved, model: str | None) -> None:
    def arrays() -> Iterator[Array]:
        for layer, block, count in _blocks(sequence):
            pages, *importance = first_tokens(cache, _arrays(cache, sequence, layer, block), count, count)
            yield from [cache.format.with_values(pages), *importance]

    header = {
        "cache": _shape(cache, bool(sequence.tracks_importance or sequence.selections)),
        "model": model,
        "lengths": sequence.lengths,
        "tokens": sequence.tokens,
        "importance": sequence.tracks_importance,
        "selections": sequence.selections and sequence.selections.to_json(),
    }
    dump_file.write(path, 2, header, arrays())


def _load_plain(
    file: dump_file.Reader,
    manager: Manager,
    allocation: Allocation,
    is_model: Callable[[object], bool],
    make_room: MakeRoom | None,
) -> Saved:
    (cache,), header = manager.groups, file.header
    with file.parsing():
        tracks_importance, stored = (header["importance"], header["selections"]) if file.version > 1 else (False, None)
        file.require_cache(header["cache"], _shape(cache, bool(tracks_importance or stored)))
        file.require_model(is_model)
        lengths, tokens = header["lengths"], header["tokens"]
        file.require_counts([*lengths, *tokens])
        if len(lengths) != cache.layers:
            raise file.damaged()
        selections = (
            SelectionHistory.from_json(stored, cache.layers, cache.kv_heads, cache.query_heads) if stored else None
        )
    sequence = Saved(allocation, lengths, tokens, selections, bool(tracks_importance))
    if make_room:
        make_room(allocation, max(lengths), 0)
    manager.make_writable(allocation, 0, max(lengths))
    cache.forget(EVERY_LAYER, allocation.tables[0], 0, max(lengths))
    cache.tracks_importance |= sequence.tracks_importance
    with_values = cache.format.with_values(np.zeros((cache.kv_heads, cache.format.size), np.uint16))
    for layer, block, _ in _blocks(sequence):
        pages, *importance = _arrays(cache, sequence, layer, block)
        for array in [with_values, *importance]:
            file.read_into(array)
        pages[...] = with_values[:, : cache.format.size]
    return sequence


def _save_grouped(path: object, manager: Manager, sequence: Saved, model: str | None) -> None:
    if sequence.tracks_importance:
        raise Error("this model's layers cache different shapes, so the dynamic anchor cannot be saved")

    def arrays() -> Iterator[Array]:
        for group, pages, count in _held(manager, sequence):
            yield from first_tokens(group, [pages], count, len(sequence.tokens))
        yield from _states(manager, sequence.allocation)

    snapshots = sorted(sequence.allocation.snapshots)
    header = {"groups": _shapes(manager), "model": model, "tokens": sequence.tokens, "snapshots": snapshots}
    dump_file.write(path, 3, header, arrays())


def _load_grouped(
    file: dump_file.Reader,
    manager: Manager,
    allocation: Allocation,
    is_model: Callable[[object], bool],
    make_room: MakeRoom | None,
) -> Saved:
    with file.parsing():
        file.require_model(is_model)
        for found, wanted in zip(file.header["groups"], _shapes(manager), strict=True):
            file.require_cache(found, wanted)
        tokens, snapshots = file.header["tokens"], file.header["snapshots"]
        file.require_counts([*tokens, *snapshots])
        if snapshots != sorted(set(snapshots)) or not all(0 < position <= len(tokens) for position in snapshots):
            raise file.damaged()
    if make_room:
        make_room(allocation, len(tokens), len(snapshots))
    manager.make_whole(allocation, len(tokens), snapshots)
    for group, table in zip(manager.groups, allocation.tables, strict=True):
        group.forget(EVERY_LAYER, table, 0, len(tokens))
    sequence = Saved(allocation, [len(tokens)], tokens)
    for array in [*(pages for _, pages, _ in _held(manager, sequence)), *_states(manager, allocation)]:
        file.read_into(array)
    return sequence


def _held(manager: Manager, sequence: Saved) -> Iterator[tuple[CacheGroup, Array, int]]:
    """In the order of format 3, each layer's pages of a block, with the tokens from their first on."""
    length = len(sequence.tokens)
    for group, table in zip(manager.groups, sequence.allocation.tables, strict=True):
        pages = held_pages(group, length, sequence.allocation.snapshots)
        for layer in group.pages.array:
            yield from ((group, layer[table[page]], length - page * BLOCK_TOKENS) for page in pages)


def _states(manager: Manager, allocation: Allocation) -> list[Array]:
    values = manager.states and manager.states.values
    return [values.array[slot] for _, slot in sorted(allocation.snapshots.items())] if values else []


def first_tokens(cache: CacheGroup, held: list[Array], count: int, length: int) -> list[Array]:
    """A block's pages and any importance, with zeros for the rest, which may be left from another sequence."""
    if count < BLOCK_TOKENS:
        pages, *importance = held = [array.copy() for array in held]
        cache.format.clear_after(pages, length)
        for part in importance:
            part[:, count:] = 0
    return held


def _arrays(cache: CacheGroup, sequence: Saved, layer: int, block: int) -> list[Array]:
    return [
        each.array[layer, block]
        for each in ([cache.pages, cache.importance] if sequence.tracks_importance else [cache.pages])
    ]


def _blocks(sequence: Saved) -> Iterator[tuple[int, int, int]]:
    """Each layer and block in the order of the file, with the tokens that it holds."""
    for layer, length in enumerate(sequence.lengths):
        for page, block in enumerate(sequence.allocation.tables[0][: blocks_for(length)]):
            yield layer, block, length - page * BLOCK_TOKENS


def _shape(cache: CacheGroup, is_sparse: bool) -> dict[str, Any]:
    """Only importance and selections depend on the query heads."""
    sizes = {"layers": cache.layers, "kv_heads": cache.kv_heads}
    sizes |= {name: getattr(cache.format, name) for name in ("dtype", "key_dim", "value_dim")}
    return sizes | {"query_heads": cache.query_heads} if is_sparse else sizes


def _shapes(manager: Manager) -> list[dict[str, Any]]:
    return [_shape(group, False) | {"window": group.window} for group in manager.groups]
