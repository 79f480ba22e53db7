"""Lays out, writes and maps IRPA, IREE's parameter archive.

IREE's own writer needs all the data at once. This lets an archive be filled in piece by piece, and keeps its
bytes the same with every version of IREE.
"""

import contextlib
import mmap
import os
import struct
from pathlib import Path

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.modeling.contents import Contents
from ktiree.modeling.parameters import WHOLE_ENTRY
from ktiree.runtime.buffers import ALIGNMENT, Array, advise

# As in IREE's schemas/parameter_archive.h, version 0. The table and each entry of it start at a multiple of 16.
_HEADER, _ENTRY = struct.Struct("<4sHHQQQQ6Q8x"), struct.Struct("<QIQ4QQ2Q4x")
_DATA_ENTRY = 2
_HUGE_PAGE, _MADV_POPULATE_READ = 2**21, 22


class Archive:
    """The shape of the archive that holds `contents`, in a bundle of this format version."""

    def __init__(self, contents: Contents, version: int) -> None:
        spans = contents.entry_spans
        whole = range(contents.size)
        listed = spans if version == 1 else spans | {WHOLE_ENTRY: whole}
        table, names = bytearray(), bytearray()
        for name, span in listed.items():
            place = len(names), len(name.encode()), 0, 0, ALIGNMENT, span.start, len(span)
            table += _ENTRY.pack(_ENTRY.size - 4, _DATA_ENTRY, 0, *place)
            names += name.encode()
        names_at = _HEADER.size + len(table)
        self.data_at = _aligned(names_at + len(names))
        self.size = self.data_at + len(whole)
        self.sizes = contents.entry_sizes
        self.offsets = {name: self.data_at + span.start for name, span in spans.items()}
        segments = _HEADER.size, len(table), names_at, len(names), self.data_at, len(whole)
        self.header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size - 8, 0, 0, len(listed), *segments) + table + names

    def begin(self, descriptor: int) -> None:
        """Takes the disk space and writes the header. Entries that the file holds already stay."""
        os.posix_fallocate(descriptor, 0, self.size)
        write_at(descriptor, 0, np.frombuffer(self.header, np.uint8))

    def map(self, path: Path) -> mmap.mmap:
        """Maps the whole file, after checking its size and its header."""
        try:
            with path.open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != self.size:
                    raise CheckpointError(f"{path} is truncated or damaged: it has {size:,} bytes, not {self.size:,}")
                memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        advise(memory, huge_pages=True)
        if memory[: len(self.header)] != self.header:
            raise CheckpointError(f"{path} is damaged: its header does not list what the manifest does")
        return memory

    def gaps_are_blank(self, data: Array) -> bool:
        ends = [len(self.header), *(at + self.sizes[name] for name, at in self.offsets.items())]
        return not any(data[end:start].any() for end, start in zip(ends, self.offsets.values(), strict=False))


def prepare_huge_pages(descriptor: int, offset: int, size: int) -> None:
    """Has the page cache hold a part of a file, which is about to be written, in huge pages.

    Left to itself, it would take its page sizes from the writes, and decoding would be 5% slower until it was evicted.
    """
    start = offset - offset % _HUGE_PAGE
    end = min(offset + size + -(offset + size) % _HUGE_PAGE, os.fstat(descriptor).st_size)
    with (
        contextlib.suppress(OSError, ValueError),
        mmap.mmap(descriptor, end - start, prot=mmap.PROT_READ, offset=start) as memory,
    ):
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_READ):
            memory.madvise(advice)


def write_at(descriptor: int, offset: int, values: Array) -> int:
    """Writes all of `values`, and returns the offset after them."""
    data = as_bytes(values).data
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
    return offset


def as_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
