"""The two kinds of file in a prompt cache's folder. docs/kv-cache.md has the format.

A record describes one saved sequence. Its pages and recurrent states are in parts, which records share. A file is named
by a hash of what it holds, so it never changes once it is written.
"""

import array
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ktiree.kvcache import dump_file
from ktiree.runtime.buffers import Array

FORMAT = dump_file.Format(b"KTIREEPC", 1)
RECORD, PART, PARTIAL = ".record", ".part", ".partial"
OWN_NAME = re.compile(r"[0-9a-f]{40}\.(record|part|partial)")
PART_OVERHEAD = 128  # An upper bound on the bytes of a part's header and checksums.
_HASH_DIGITS = 40
_MAX_TOKENS = 2**26


def hashed_name(data: bytes, suffix: str = "") -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS] + suffix


@dataclass(eq=False)
class Record:
    """The description of a saved sequence."""

    key: str  # A hash of the model, the cache's settings and the scope. A request uses only records with its key.
    tokens: "array.array[int]"
    prompt_length: int
    replies: list[range]  # The lengths at which a match is not rounded down, as in `Prefix`.
    snapshots: list[int]  # Their positions, in order.
    pinned: list[int]  # The snapshots that continuations of this sequence keep too.
    parts: dict[str, int] = field(default_factory=dict)  # Each part's file name, and its size in bytes.
    is_broken: bool = False  # A part could not be read, so this process does not try the record again.

    @property
    def header(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "length": len(self.tokens),
            "prompt_length": self.prompt_length,
            "replies": [[each.start, each.stop] for each in self.replies],
            "snapshots": self.snapshots,
            "pinned": self.pinned,
            "parts": self.parts,
        }

    @cached_property
    def name(self) -> str:
        return hashed_name(json.dumps(self.header).encode() + self.tokens.tobytes(), RECORD)

    @cached_property
    def size(self) -> int:
        """Returns the bytes of the record's own file, without its parts."""
        return PART_OVERHEAD + len(json.dumps(self.header)) + self.tokens.itemsize * len(self.tokens)


def write_record(folder: Path, record: Record) -> None:
    _write(folder / record.name, record.header, [np.frombuffer(record.tokens, np.int32)])
    mark_used(folder, record)


def read_record(path: Path) -> Record:
    """Reads a record, or raises `CheckpointError` if the file is damaged."""
    with _reading(path) as file, file.parsing():
        header = file.header
        replies, parts = [range(start, stop) for start, stop in header["replies"]], dict(header["parts"])
        length, prompt_length = header["length"], header["prompt_length"]
        snapshots, pinned = header["snapshots"], header["pinned"]
        file.require_counts([length, prompt_length, *snapshots, *pinned, *parts.values()])
        if length > _MAX_TOKENS or not all(0 < position <= length for position in snapshots):
            raise file.damaged()
        file.read_into(np.frombuffer(tokens := array.array("i", [0]) * length, np.int32))
        record = Record(header["key"], tokens, prompt_length, replies, snapshots, pinned, parts)
        if record.name != path.name:
            raise file.damaged()
        return record


def mark_used(folder: Path, record: Record) -> None:
    """Updates the time for LRU eviction. The file system's own clock is too coarse to order records."""
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(folder / record.name, ns=(now, now))


def write_part(path: Path, arrays: Iterable[Array]) -> None:
    _write(path, {"name": path.name}, arrays)


def read_part(path: Path, arrays: Sequence[Array]) -> None:
    """Fills the arrays. Raises `CheckpointError` if the file is damaged, and the arrays are then garbage."""
    with _reading(path) as file, file.parsing():
        if file.header["name"] != path.name:
            raise file.damaged()
        for each in arrays:
            file.read_into(each)


def part_bytes(path: Path) -> int:
    """Returns the bytes of a part's arrays, by the size of its file."""
    return max(path.lstat().st_size - dump_file.framing_bytes({"name": path.name}), 0)


def prefetch(path: Path) -> None:
    """Starts readahead of a file, so that the disk works while an earlier file is verified."""
    with contextlib.suppress(OSError), open(path, "rb", opener=_open_private) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _write(path: Path, header: dict[str, Any], arrays: Iterable[Array]) -> None:
    partial = path.with_suffix(PARTIAL)
    try:
        with open(partial, "wb", opener=_open_private) as file:
            dump_file.write_to(file, FORMAT, header, arrays)
            file.flush()
            os.fsync(file.fileno())
            _drop_from_page_cache(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[dump_file.Reader]:
    with open(path, "rb", opener=_open_private) as file:
        yield (reader := dump_file.Reader(path, file, FORMAT))
        reader.finish()
        _drop_from_page_cache(file.fileno())


def _open_private(path: str, flags: int) -> int:
    """Opens a file with mode 0600, without following a link or blocking on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _drop_from_page_cache(descriptor: int) -> None:
    """Drops a file from the page cache, where a second copy of the KV data would push out the mapped weights."""
    with contextlib.suppress(OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
