"""A tensor in a file, read a few rows at a time."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.runtime.buffers import Array, empty


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    gguf_type: str | None = None  # Then the last axis is a row's bytes.
    is_local: bool = True  # Otherwise only the file's header has been fetched, and the tensor reads as zeros.

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape in values, also for a GGUF type."""
        if self.gguf_type is None:
            return self.shape
        import gguf

        return tuple(gguf.quant_shape_from_byte_shape(self.shape, gguf.GGMLQuantizationType[self.gguf_type]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def item(self, index: int) -> "StoredTensor":
        """One item along the first axis."""
        return dataclasses.replace(
            self, offset=self.offset + index * self.nbytes // self.shape[0], shape=self.shape[1:]
        )

    def __getitem__(self, rows: slice, /) -> Array:
        # Not mapped: mapped pages would count as our memory, and a file that shrinks would crash us.
        count, *rest = self.shape or (1,)
        start, stop, _ = rows.indices(count)
        if not self.is_local:
            return np.zeros((stop - start, *rest), self.dtype)
        values = empty((stop - start, *rest), self.dtype)
        data, offset = values.reshape(-1).view(np.uint8).data, self.offset + start * self.nbytes // max(count, 1)
        try:
            with self.file.open("rb", buffering=0) as file:
                while data:
                    if not (done := os.preadv(file.fileno(), [data], offset)):
                        raise CheckpointError(f"{self.file} is truncated; download it again")
                    data, offset = data[done:], offset + done
        except OSError as error:
            raise CheckpointError(f"cannot read {self.file}: {error.strerror}") from None
        return values


class OpenFile(NamedTuple):
    """A file of weights, to be read from its start."""

    path: Path
    stream: IO[bytes]
    size: int
    is_local: bool


Opener = Callable[[Path], contextlib.AbstractContextManager[OpenFile]]


@contextlib.contextmanager
def open_local(file: Path) -> Iterator[OpenFile]:
    require_all([file])
    try:
        with file.open("rb") as stream:
            yield OpenFile(file, stream, file.stat().st_size, is_local=True)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from None


def damaged(file: Path, reason: object) -> CheckpointError:
    """The error for a file of weights whose header makes no sense."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            return CheckpointError(f"{file} is only a Git LFS pointer; run `git lfs pull` beside it")
    return CheckpointError(f"{file} is truncated or damaged ({reason}); download it again")


def merged(tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """The tensors of all shards."""
    tensors: dict[str, StoredTensor] = {}
    for table in tables:
        if repeated := sorted(table.keys() & tensors.keys()):
            name = repeated[0]
            raise CheckpointError(f"the tensor {name} is in both {tensors[name].file} and {table[name].file}")
        tensors |= table
    return tensors


def require_all(files: list[Path]) -> list[Path]:
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"{file} is missing; download the model again")
    return files
