"""Reads the tensors of a safetensors checkpoint, single or sharded, in bounded memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json
from ktiree.errors import CheckpointError
from ktiree.runtime.buffers import Array

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_BYTES_PER_MAPPING = 2**26  # Pages that were read count as this process's memory until they are unmapped.


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # In lower case, so that floats are called as their layouts are.


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, all of which exist."""
    # Saving a single file over a sharded checkpoint can leave its index behind. transformers prefers the file too.
    if (single := folder / SINGLE_FILE).exists():
        files = [single]
    elif (index := folder / INDEX_FILE).exists():
        files = [folder / name for name in shard_names(index)]
    elif not (files := sorted(folder.glob("[!.]*.safetensors"))):
        raise CheckpointError(f"{folder} holds no safetensors files, and ktiree reads no other kind of weights")
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"{file} is missing; download the model again")
    return files


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index} must have a weight_map from tensors to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise CheckpointError(f"{index} names a file outside its folder: {name}")
    return names


class TensorFiles:
    def __init__(self, files: list[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        for file in files:
            handle = _open(file)
            for name in handle.keys():  # noqa: SIM118 (a handle cannot be iterated)
                if name in self.tensors:
                    raise CheckpointError(f"the tensor {name} is in both {self.tensors[name].file} and {file}")
                tensor = handle.get_slice(name)
                self.tensors[name] = TensorInfo(file, tuple(tensor.get_shape()), tensor.get_dtype().lower())
        self._mapped: tuple[Path, Any] | None = None
        self._bytes_read = 0

    def read(self, name: str, *index: slice) -> Array:
        file = self.tensors[name].file
        if self._mapped is None or self._mapped[0] != file or self._bytes_read > _BYTES_PER_MAPPING:
            self._mapped, self._bytes_read = (file, _open(file)), 0
        values: Array = self._mapped[1].get_slice(name)[index]
        self._bytes_read += values.nbytes
        return values


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, framework="numpy")
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error}") from None
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(64).startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{file} is only a Git LFS pointer; run `git lfs pull` beside it") from None
        raise CheckpointError(f"{file} is truncated or damaged ({error}); download it again") from None
