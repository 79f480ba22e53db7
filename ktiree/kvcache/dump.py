"""Saves one sequence of a KV cache to a file, and loads it. docs/cache.md describes the format."""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.files import expanded, require_replaceable, written_atomically
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.group import EVERY_LAYER, CacheGroup
from ktiree.kvcache.manager import Allocation, CacheManager
from ktiree.kvcache.sparse import SelectionHistory
from ktiree.layouts import BLOCK_TOKENS
from ktiree.runtime.buffers import Array

_MAGIC, _VERSION = b"KTIREEKV", 2
_PREFIX = struct.Struct("<8sIII")  # Then the header's length and CRC-32.
_LONGEST_HEADER = 2**28


class Saved(NamedTuple):
    """A sequence as a file holds it."""

    allocation: Allocation
    lengths: list[int]  # By layer.
    tokens: list[int]
    selections: SelectionHistory | None = None
    tracks_importance: bool = False  # Its tokens have an importance.


def save(path: object, manager: CacheManager[CacheGroup], sequence: Saved, model: str | None) -> None:
    file_path, cache = _checked_path(path), only_group(manager)
    header = json.dumps(
        {
            "cache": _shape(cache, bool(sequence.tracks_importance or sequence.selections)),
            "model": model,
            "lengths": sequence.lengths,
            "tokens": sequence.tokens,
            "importance": sequence.tracks_importance,
            "selections": sequence.selections and sequence.selections.to_json(),
        }
    ).encode()
    try:
        require_replaceable(file_path)  # Before opening it, which for a pipe would wait.
        with contextlib.suppress(FileNotFoundError), file_path.open("rb") as existing:
            if existing.read(len(_MAGIC)) not in (_MAGIC, b""):
                raise ArgumentError(f"{file_path} is not a saved sequence, and was left as it is; name another file")
        with written_atomically(file_path) as partial, partial.open("wb") as file:
            file.write(_PREFIX.pack(_MAGIC, _VERSION, len(header), zlib.crc32(header)) + header)
            checksum = 0
            for layer, block, count in _blocks(sequence):
                held = _arrays(cache, sequence, layer, block)
                if count < BLOCK_TOKENS:  # The rest may be left from another sequence.
                    pages, *importance = held = [array.copy() for array in held]
                    for part in [*cache.format.parts(pages), *importance]:
                        part[:, count:] = 0
                for array in [cache.format.with_values(held[0]), *held[1:]]:
                    file.write(array.data)
                    checksum = zlib.crc32(array.data, checksum)
            file.write(checksum.to_bytes(4, "little"))
    except OSError as error:
        raise Error(f"cannot write {file_path}: {error.strerror}") from None


def load(
    path: object,
    manager: CacheManager[CacheGroup],
    is_model: Callable[[object], bool],
    make_room: Callable[[Allocation, int], None] | None = None,
) -> Saved:
    """Reads a sequence that was saved under a name that `is_model` accepts into new blocks, or takes none.

    `make_room` is told how many tokens it has, before their blocks are taken.
    """
    file_path, cache, allocation = _checked_path(path), only_group(manager), manager.allocate()
    try:
        with file_path.open("rb") as file:
            sequence = _read_header(file_path, file, cache, is_model, allocation)
            if make_room:
                make_room(allocation, max(sequence.lengths))
            manager.make_writable(allocation, 0, max(sequence.lengths))
            cache.forget(EVERY_LAYER, allocation.tables[0], 0, max(sequence.lengths))
            cache.tracks_importance |= sequence.tracks_importance
            checksum = 0
            stored = cache.format.with_values(np.zeros((cache.kv_heads, cache.format.size), np.uint16))
            for layer, block, _ in _blocks(sequence):
                pages, *importance = _arrays(cache, sequence, layer, block)
                for array in [stored, *importance]:
                    file.readinto(data := array.reshape(-1).view(np.uint8).data)
                    checksum = zlib.crc32(data, checksum)
                pages[...] = stored[:, : cache.format.size]
            if file.read(5) != checksum.to_bytes(4, "little"):
                raise _damaged(file_path)
        return sequence
    except BaseException as error:
        manager.free(allocation)
        if isinstance(error, OSError):
            raise CheckpointError(f"cannot read {file_path}: {error.strerror}") from None
        raise


def only_group(manager: CacheManager[CacheGroup]) -> CacheGroup:
    """Files and tickets describe a single cache group."""
    if len(manager.groups) > 1:
        raise Error("this model's layers cache different shapes, so its prompts cannot be saved or lent")
    return manager.groups[0]


def _read_header(
    path: Path, file: BinaryIO, cache: CacheGroup, is_model: Callable[[object], bool], allocation: Allocation
) -> Saved:
    magic, version, size, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size, b"\0"))
    if magic != _MAGIC:
        raise CheckpointError(f"{path} is not a saved sequence")
    if version > _VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this ktiree reads up to {_VERSION}")
    try:
        if version < 1 or size > _LONGEST_HEADER or zlib.crc32(text := file.read(size)) != checksum:
            raise _damaged(path)
        header = json.loads(text)
        tracks_importance, stored = (header["importance"], header["selections"]) if version > 1 else (False, None)
        for name, wanted in _shape(cache, bool(tracks_importance or stored)).items():
            if (found := header["cache"][name]) != wanted:
                raise CheckpointError(f"{path} is from a cache with {name} = {found}, and this one has {wanted}")
        if not is_model(header["model"]):
            raise CheckpointError(f"{path} is from another model, or from other weights of it")
        lengths, tokens = header["lengths"], header["tokens"]
        if len(lengths) != cache.layers or not all(type(each) is int and each >= 0 for each in [*lengths, *tokens]):
            raise _damaged(path)
        selections = (
            SelectionHistory.from_json(stored, cache.layers, cache.kv_heads, cache.query_heads) if stored else None
        )
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise _damaged(path) from None
    return Saved(allocation, lengths, tokens, selections, bool(tracks_importance))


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


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in str(path):
        raise ArgumentError(f"the path must name a file, not {path!r}")
    return expanded(path)


def _damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged: it fails its checksum")
