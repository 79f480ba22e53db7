"""Opens the files of a checkpoint's weights, and merges the tensors of its shards."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ktiree.errors import CheckpointError
from ktiree.weights.stored_tensor import Fetch, StoredTensor


class OpenFile(NamedTuple):
    """A file of weights, to be read from its start."""

    path: Path
    stream: IO[bytes]
    size: int
    fetch: Fetch | None = None  # These two are as in `StoredTensor`.
    is_blank: bool = False

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], gguf_type: str | None) -> StoredTensor:
        return StoredTensor(self.path, offset, shape, dtype, gguf_type, self.fetch, self.is_blank)


Opener = Callable[[Path], contextlib.AbstractContextManager[OpenFile]]


@contextlib.contextmanager
def open_local(file: Path) -> Iterator[OpenFile]:
    require_all([file])
    try:
        with file.open("rb") as stream:
            yield OpenFile(file, stream, file.stat().st_size)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from None


def damaged(file: Path, reason: object) -> CheckpointError:
    """Returns the error for a file of weights whose header makes no sense."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            return CheckpointError(f"{file} is only a Git LFS pointer; run `git lfs pull` beside it")
    return CheckpointError(f"{file} is truncated or damaged ({reason}); download it again")


def merged(tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Merges the tensors of all files, and refuses a name that occurs twice."""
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
