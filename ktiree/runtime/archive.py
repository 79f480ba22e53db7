"""Writes and maps IRPA, IREE's parameter archive."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import iree.runtime as rt
import numpy as np

from ktiree.errors import CheckpointError
from ktiree.runtime.buffers import Array, advise, reserve


def create_archive(path: Path, sizes: Mapping[str, int]) -> dict[str, int]:
    """Creates an archive of zeros, to be filled in piece by piece. Returns each entry's offset."""
    zeros = reserve((max(sizes.values()),), np.uint8, huge_pages=True)
    index = rt.ParameterIndex()
    for name, size in sizes.items():
        index.add_buffer(name, zeros[:size])
    written = rt.ParameterIndex()
    try:
        index.create_archive_file(str(path), target_index=written)
    except (RuntimeError, ValueError) as error:
        raise OSError(str(error)) from None
    return {name: entry.file_storage[1] for name, entry in written.items()}


def write_at(descriptor: int, offset: int, values: Array) -> int:
    """Writes all of `values`, and returns the offset after them."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
    return offset


def map_archive(path: Path) -> dict[str, Array]:
    """Every entry's bytes, read only as they are touched."""
    index = rt.ParameterIndex()
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        advise(memory, huge_pages=True)
        index.load(str(path), format="irpa")
        return {
            name: np.frombuffer(memory, np.uint8, entry.length, entry.file_storage[1]) for name, entry in index.items()
        }
    except (OSError, RuntimeError, ValueError, IndexError) as error:
        raise CheckpointError(f"{path} is missing, truncated or damaged: {error}") from None
