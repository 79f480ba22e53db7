"""Saves one sequence of a KV cache to a file, and loads it. docs/kv-cache.md describes the format."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.kvcache import dump_file, dump_migration
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager, held_pages
from ktiree.kvcache.pages import PageFormat
from ktiree.kvcache.sparse import SelectionHistory
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS

Manager = CacheManager[CacheGroup]
MakeRoom = Callable[[Allocation, int, int, int], None]  # Takes the start, end and number of snapshots that must fit.


class Saved(NamedTuple):
    """A sequence as it is stored in a file."""

    allocation: Allocation
    lengths: list[int]  # For each layer of the first cache group. Only a `KVCache`'s layers can differ.
    tokens: list[int]
    selections: SelectionHistory | None = None
    tracks_importance: bool = False  # Whether the file includes importance scores.


def save(path: object, manager: Manager, sequence: Saved, model: str | None) -> None:
    def arrays() -> Iterator[Array]:
        for group, held, count, length in _blocks(manager, sequence):
            yield from zero_padded(group, held, count, length)
        yield from (state[:model_floats] for state in _states(manager, sequence.allocation))
        for group, held, count, length in _blocks(manager, sequence, of_draft_head=True):
            yield from zero_padded(group, held, count, length)
        yield from (state[model_floats:] for state in _states(manager, sequence.allocation))

    model_floats = _model_floats(manager)

    header = {
        "groups": _shapes(manager, is_sparse=bool(sequence.tracks_importance or sequence.selections)),
        "paired": [group.format.is_paired for group in manager.groups],
        "draft_head": _draft_shape(manager),
        "model": model,
        "lengths": sequence.lengths,
        "tokens": sequence.tokens,
        "snapshots": sorted(sequence.allocation.snapshots) if manager.states else None,
        "importance": sequence.tracks_importance,
        "selections": sequence.selections and sequence.selections.to_json(),
    }
    dump_file.write(path, header, arrays())


def load(
    path: object, manager: Manager, is_model: Callable[[object], bool], make_room: MakeRoom | None = None
) -> Saved:
    """Reads a saved sequence into new blocks, if `is_model` accepts its model name. On failure, frees them."""
    allocation = manager.allocate()
    try:
        with dump_file.reading(path) as file:
            with file.parsing():
                sequence, snapshots = _read_header(file, manager, allocation, is_model)
                are_paired = dict(zip(manager.groups, dump_migration.header(file)["paired"], strict=True))
                draft_shape = file.header.get("draft_head")
            length = max(sequence.lengths)
            if make_room:
                make_room(allocation, 0, length, len(snapshots))
            manager.allocate_for_restore(allocation, length, snapshots)
            for group, table in zip(manager.groups, allocation.tables, strict=True):
                group.invalidate(EVERY_LAYER, table, 0, length)
                group.tracks_importance |= sequence.tracks_importance

            def read_blocks(*, of_draft_head: bool) -> None:
                for group, (pages, *importance), _, _ in _blocks(manager, sequence, of_draft_head=of_draft_head):
                    _read_pages(file, group.format, pages, is_paired=bool(are_paired[group]))
                    for array in importance:
                        file.read_into(array)

            read_blocks(of_draft_head=False)
            for state in _states(manager, allocation):
                file.read_into(state[: _model_floats(manager)])
            if draft_shape and draft_shape == _draft_shape(manager):
                read_blocks(of_draft_head=True)
                for state in _states(manager, allocation):
                    file.read_into(state[_model_floats(manager) :])
            else:
                if draft_shape:
                    file.skip_arrays()
                _clear_draft_head(manager, sequence)
            return sequence
    except BaseException:
        manager.free(allocation)
        raise


def zero_padded(cache: CacheGroup, held: list[Array], count: int, length: int) -> list[Array]:
    """Returns a block's pages and importance with zeros after `count` tokens, to hide another sequence's data."""
    if count < BLOCK_TOKENS:
        pages, *importance = held = [array.copy() for array in held]
        cache.format.clear_after(pages, length)
        for part in importance:
            part[:, count:] = 0
    return held


def _read_pages(file: dump_file.Reader, format: PageFormat, pages: Array, *, is_paired: bool) -> None:
    """Reads one block's pages, and converts them if the file is from a target that holds them in the other form."""
    if is_paired == format.is_paired:
        dump_migration.read_pages(file, format, pages)
        return
    if (other := format.paired(is_paired)) == format:
        raise file.damaged()
    dump_migration.read_pages(file, other, stored := np.zeros((len(pages), other.size), np.uint16))
    format.convert(stored, pages)


def _read_header(
    file: dump_file.Reader, manager: Manager, allocation: Allocation, is_model: Callable[[object], bool]
) -> tuple[Saved, list[int]]:
    header, first, path = dump_migration.header(file), manager.groups[0], file.path
    stored, snapshots = header["selections"], header["snapshots"]
    shapes = _shapes(manager, is_sparse=bool(header["importance"] or stored))
    if len(header["groups"]) != len(shapes) or (snapshots is None if manager.states else snapshots):
        raise file.of_another_model()
    if manager.states or len(shapes) > 1:  # "Another model" is a clearer error than a mismatch of shapes.
        file.require_model(is_model)
    for found, wanted in zip(header["groups"], shapes, strict=True):
        for name, value in wanted.items():
            if found[name] != value:
                raise CheckpointError(f"{path} is from a cache with {name} = {found[name]}, and this one has {value}")
    file.require_model(is_model)
    lengths, tokens, snapshots = header["lengths"], header["tokens"], snapshots or []
    file.require_counts([*lengths, *(token + 2**31 for token in tokens), *snapshots])  # An image's ids are negative.
    in_order = snapshots == sorted(set(snapshots)) and all(0 < position <= len(tokens) for position in snapshots)
    if len(lengths) != first.model_layers or not in_order:
        raise file.damaged()
    selections = (
        SelectionHistory.from_json(stored, first.model_layers, first.kv_heads, first.query_heads) if stored else None
    )
    return Saved(allocation, lengths, tokens, selections, bool(header["importance"])), snapshots


def _blocks(
    manager: Manager, sequence: Saved, *, of_draft_head: bool = False
) -> Iterator[tuple[CacheGroup, list[Array], int, int]]:
    """Yields, in file order, each block's group, its arrays, the tokens from its start on, and its layer's length."""
    for group, table in zip(manager.groups, sequence.allocation.tables, strict=True):
        buffers = [group.pages, group.importance] if sequence.tracks_importance else [group.pages]
        for layer in range(group.model_layers, group.layers) if of_draft_head else range(group.model_layers):
            length = sequence.lengths[layer if group is manager.groups[0] and not of_draft_head else 0]
            for page in held_pages(group, length, sequence.allocation.snapshots):
                yield group, [each.array[layer, table[page]] for each in buffers], length - page * BLOCK_TOKENS, length


def _states(manager: Manager, allocation: Allocation) -> list[Array]:
    values = manager.states and manager.states.values
    return [values.array[slot] for _, slot in sorted(allocation.snapshots.items())] if values else []


def _model_floats(manager: Manager) -> int:
    states = manager.states
    return states.values.array.shape[1] - states.draft_floats if states and states.values else 0


def _draft_shape(manager: Manager) -> dict[str, Any] | None:
    layers = [group.layers - group.model_layers for group in manager.groups]
    return {"layers": layers, "floats": manager.states.draft_floats if manager.states else 0} if any(layers) else None


def _clear_draft_head(manager: Manager, sequence: Saved) -> None:
    """Leaves the head no trace of other sequences. With zeros it only guesses worse."""
    for _, arrays, _, _ in _blocks(manager, sequence, of_draft_head=True):
        arrays[0].fill(0)
    for state in _states(manager, sequence.allocation):
        state[_model_floats(manager) :] = 0


def _shapes(manager: Manager, *, is_sparse: bool) -> list[dict[str, Any]]:
    sizes = ["kv_heads", "window", *(["query_heads"] if is_sparse else [])]
    return [
        {"layers": group.model_layers}
        | {name: getattr(group, name) for name in sizes}
        | {name: getattr(group.format, name) for name in ("dtype", "key_dim", "value_dim")}
        for group in manager.groups
    ]
