"""A checkpoint on disk, in either file format."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.gguf.activations import expert_activation
from ktiree.checkpoints.gguf.metadata import own_keys, read_metadata
from ktiree.checkpoints.gguf.names import with_plain_names
from ktiree.checkpoints.gguf.overrides import MissingKeyError, overrides_path, read_overrides
from ktiree.checkpoints.safetensors import files as safetensors_files
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES, read_settings
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.checkpoints.small_files import read_json
from ktiree.checkpoints.stored import Opener, OpenFile, merged, open_local
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.families import Family
from ktiree.text.vocabulary import Vocabulary
from ktiree.utils.threads import thread_pool
from ktiree.weights.schemes import Settings
from ktiree.weights.tensors import Tensors

_Header = TypeVar("_Header")
_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function")


class ExpertActivation(NamedTuple):
    """What a checkpoint says of the activation of a layer's routed experts, unchecked."""

    name: Any
    swiglu_limit: Any
    swiglu_alpha: Any = None


class Checkpoint(abc.ABC):
    name: str  # A hub id or an absolute path, which stays the same when the files change.
    path: Path  # For messages.
    files: list[Path]  # Those that decide the packed weights.

    @abc.abstractmethod
    def expert_count(self) -> Any:
        """Returns the number of routed experts in a model of any family, unchecked, or None if it is not given."""

    @abc.abstractmethod
    def expert_activation(self, layer: int) -> ExpertActivation:
        """Works for a model of any family."""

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
        except MissingKeyError as error:
            remedy = f'write {{"{error.key}": VALUE}} to {overrides_path(self.path)}'
            raise CheckpointError(f"{self.path}: {error}; to supply it, {remedy}") from None
        except ArgumentError as error:
            raise CheckpointError(f"{self.path}: {error}") from None


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, weight_files: list[Path], opener: Opener = open_local) -> None:
        self.name, self.path, self._weight_files, self._opener = name, folder, weight_files, opener
        configs = (folder / name for name in ("config.json", *OLDER_FILES))
        self.files = [*weight_files, *filter(Path.exists, configs)]

    def expert_count(self) -> Any:
        config = self._config()
        return next((config[key] for key in _COUNT_KEYS if config.get(key) is not None), None)

    def expert_activation(self, layer: int) -> ExpertActivation:
        config = self._config()
        names = [config[key] for key in _ACTIVATION_KEYS if key in config] or ["silu"]
        name = next((name for name in names if name is not None), None)
        if config.get("model_type") == "gpt_oss":  # Its configs call it SiLU.
            name = "swiglu_oai"
        return ExpertActivation(name, config.get("swiglu_limit"), config.get("swiglu_alpha"))

    def _config(self) -> dict[str, Any]:
        config = read_json(self.path / "config.json", optional=True)
        return config | text if isinstance(text := config.get("text_config"), dict) else config

    def describe(self) -> tuple[ModelConfig, Family]:
        return read_config(self.path)

    def tensors(self) -> Tensors:
        with self.blamed():
            settings = read_settings(self.path, self._config())
        return Tensors(merged(_headers(self._weight_files, self._opener, safetensors_files.read_header)), settings)

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.path)


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, shard: Path, opener: Opener = open_local) -> None:
        self.files = [shard.with_name(each) for each in gguf_files.shard_names(shard.name)]
        self.name, self.path = name, self.files[0]
        headers = _headers(self.files, opener, gguf_files.read_header)
        self._metadata, self._stored = headers[0][0], merged([tensors for _, tensors in headers])
        if (count := self._metadata.get("split.count") or 1) != len(self.files):
            raise CheckpointError(
                f"{self.path} is one of {count} shards; their names must end as -00001-of-{count:0>5}.gguf"
            )
        path = overrides_path(self.path)
        if overrides := read_overrides(path, self._metadata.get("general.architecture")):
            self._metadata |= overrides
            self.files.append(path)

    def expert_count(self) -> Any:
        return own_keys(self._metadata).get("expert_count")

    def expert_activation(self, layer: int) -> ExpertActivation:
        return ExpertActivation(*expert_activation(self._metadata, layer))

    def describe(self) -> tuple[ModelConfig, Family]:
        return self._description

    def tensors(self) -> Tensors:
        return self._tensors

    def vocabulary(self) -> Vocabulary:
        from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary

        with self.blamed():
            return gguf_vocabulary(self._metadata)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(with_plain_names(self._metadata, self._stored), Settings(), own_keys(self._metadata))

    @functools.cached_property
    def _description(self) -> tuple[ModelConfig, Family]:  # So that it warns once.
        with self.blamed():
            return read_metadata(self._metadata, self._tensors)


def _headers(files: list[Path], opener: Opener, read: Callable[[OpenFile], _Header]) -> list[_Header]:
    def header(file: Path) -> _Header:
        with opener(file) as opened:
            return read(opened)

    with thread_pool() as pool:  # A model may have hundreds of shards on the hub.
        return list((map if opener is open_local else pool.map)(header, files))
