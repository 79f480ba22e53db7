"""A checkpoint on disk, in either file format."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.gguf.metadata import read_metadata
from ktiree.checkpoints.safetensors import files as safetensors_files
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES, read_settings
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.checkpoints.small_files import read_json
from ktiree.checkpoints.stored import merged
from ktiree.checkpoints.tensors import Tensors
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.families import Family
from ktiree.text.vocabulary import Vocabulary
from ktiree.weights.schemes import Settings


class Checkpoint(abc.ABC):
    name: str  # A hub id or an absolute path, which stays the same when the files change.
    path: Path  # For messages.
    files: list[Path]  # Those that decide the packed weights.

    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """The keys of `config.json` that it has, for any family."""

    @abc.abstractmethod
    def describe(self) -> tuple[ModelConfig, Family]: ...

    @abc.abstractmethod
    def tensors(self) -> Tensors: ...

    @abc.abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """What would be a bad argument is here a fault of the files."""
        try:
            yield
        except ArgumentError as error:
            raise CheckpointError(f"{self.path}: {error}") from None


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, weight_files: list[Path]) -> None:
        self.name, self.path, self._weight_files = name, folder, weight_files
        configs = (folder / name for name in ("config.json", *OLDER_FILES))
        self.files = [*weight_files, *filter(Path.exists, configs)]

    def config(self) -> dict[str, Any]:
        config = read_json(self.path / "config.json", optional=True)
        return config | text if isinstance(text := config.get("text_config"), dict) else config

    def describe(self) -> tuple[ModelConfig, Family]:
        return read_config(self.path)

    def tensors(self) -> Tensors:
        with self.blamed():
            settings = read_settings(self.path, self.config())
        return Tensors(merged([safetensors_files.read_header(file) for file in self._weight_files]), settings)

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.path)


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, shard: Path) -> None:
        self.files = gguf_files.all_shards(shard)
        self.name, self.path = name, self.files[0]
        headers = [gguf_files.read_header(file) for file in self.files]
        self._metadata, self._stored = headers[0][0], merged([tensors for _, tensors in headers])
        if (count := self._metadata.get("split.count") or 1) != len(self.files):
            raise CheckpointError(
                f"{self.path} is one of {count} shards; their names must end as -00001-of-{count:0>5}.gguf"
            )

    def config(self) -> dict[str, Any]:
        return {"num_experts": self._metadata.get(f"{self._metadata.get('general.architecture')}.expert_count")}

    def describe(self) -> tuple[ModelConfig, Family]:
        with self.blamed():
            return read_metadata(self._metadata, self._tensors)

    def tensors(self) -> Tensors:
        return self._tensors

    def vocabulary(self) -> Vocabulary:
        from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary

        with self.blamed():
            return gguf_vocabulary(self._metadata)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self._stored, Settings())
