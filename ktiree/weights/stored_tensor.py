"""A tensor in a file, read a few rows at a time."""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.runtime.buffers import Array, empty
from ktiree.weights.gguf_types import type_named

Fetch = Callable[[int, int], bytes]  # Downloads so many bytes of a file, from an offset on.


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    gguf_type: str | None = None  # If set, the last axis counts bytes.
    fetch: Fetch | None = None  # Set if the file has not been downloaded.
    is_blank: bool = False  # It reads as zeros, so that a model can be checked by its headers alone.

    @property
    def value_shape(self) -> tuple[int, ...]:
        """Returns the shape in elements, even for a GGUF type."""
        if self.gguf_type is None:
            return self.shape
        return *self.shape[:-1], type_named(self.gguf_type).inputs(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def item(self, index: int) -> "StoredTensor":
        """Returns the slice at `index` along the first axis."""
        offset = self.offset + index * self.nbytes // self.shape[0]
        return dataclasses.replace(self, offset=offset, shape=self.shape[1:])

    def split(self, count: int) -> list["StoredTensor"]:
        """Returns so many equal parts of the first axis."""
        stacked = dataclasses.replace(self, shape=(count, self.shape[0] // count, *self.shape[1:]))
        return list(map(stacked.item, range(count)))

    def __getitem__(self, rows: slice, /) -> Array:
        # With mmap, the pages would count as this process's memory, and a file that shrinks would crash it.
        count, *rest = self.shape or (1,)
        start, stop, _ = rows.indices(count)
        if self.is_blank:
            return np.zeros((stop - start, *rest), self.dtype)
        values = empty((stop - start, *rest), self.dtype)
        data, offset = values.reshape(-1).view(np.uint8).data, self.offset + start * self.nbytes // max(count, 1)
        if self.fetch:
            data[:] = self.fetch(offset, len(data))
            return values
        try:
            with self.file.open("rb", buffering=0) as file:
                while data:
                    if not (done := os.preadv(file.fileno(), [data], offset)):
                        raise CheckpointError(f"{self.file} is truncated; download it again")
                    data, offset = data[done:], offset + done
        except OSError as error:
            raise CheckpointError(f"cannot read {self.file}: {error.strerror}") from None
        return values
