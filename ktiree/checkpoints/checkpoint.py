"""A checkpoint on disk, in either file format."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from ktiree.checkpoints import families
from ktiree.checkpoints.family import Assistant, Description, Family, Gguf, HeadDescription
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.gguf.files import own_keys
from ktiree.checkpoints.gguf.overrides import MissingKeyError, overrides_path, read_overrides
from ktiree.checkpoints.safetensors import files as safetensors_files
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES, read_settings
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.checkpoints.small_files import read_json
from ktiree.checkpoints.stored import Opener, OpenFile, merged, open_local
from ktiree.checkpoints.vision import PROCESSOR_FILES
from ktiree.errors import ArgumentError, CheckpointError, HubError, warn
from ktiree.text.codec import TextCodec
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.vocabulary import Vocabulary
from ktiree.utils.files import stamp
from ktiree.utils.threads import waiting_pool
from ktiree.weights.schemes import Settings
from ktiree.weights.stored_tensor import StoredTensor
from ktiree.weights.tensors import Tensors

_Header = TypeVar("_Header")
_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function")


class ExpertActivation(NamedTuple):
    """What a checkpoint says of the activation of a layer's routed experts, unchecked."""

    name: Any
    swiglu_limit: Any
    swiglu_alpha: Any = None


class Hub(Protocol):
    """Where a checkpoint's files come from, if they may not all have been downloaded. `HubModel` explains it."""

    folder: Path

    def checkpoint(self, *, is_preview: bool) -> "Checkpoint": ...
    def stamp(self, file: Path) -> object: ...
    def download_bytes(self, files: Sequence[Path]) -> int: ...
    def download(self, files: Sequence[Path], progress: bool) -> None: ...


class Checkpoint(abc.ABC):
    name: str  # A hub id or an absolute path, which stays the same when the files change.
    path: Path  # For messages.
    files: list[Path]  # Those that decide the packed weights.
    named_head: "Checkpoint | None" = None  # The checkpoint that the user gave as its draft head.
    hub: Hub | None = None

    @property
    def is_downloaded(self) -> bool:
        return self.hub is None or all(file.exists() for file in self.files)

    def stamps(self) -> list[tuple[str, object]]:
        """Identifies the content of its files, without reading them."""
        return [(file.name, self.hub.stamp(file) if self.hub else stamp(file)) for file in self.files]

    def reopened(self) -> "Checkpoint":
        """Returns a checkpoint in which no tensor is blank: what has not been downloaded is fetched as it is read."""
        if self.hub is None:
            return self
        checkpoint = self.hub.checkpoint(is_preview=False)
        checkpoint.named_head = self.named_head and self.named_head.reopened()
        return checkpoint

    @property
    def heads_beside(self) -> Sequence["Checkpoint"]:
        """Lists the files beside it that are named as draft heads are. They may be those of other models."""
        return ()

    @property
    def towers_beside(self) -> Sequence["GgufCheckpoint"]:
        """Lists the mmproj files beside it that may be its own, the likeliest first."""
        return ()

    @abc.abstractmethod
    def expert_count(self) -> Any:
        """Returns the number of routed experts in a model of any family, unchecked, or None if it is not given."""

    @abc.abstractmethod
    def expert_activation(self, layer: int) -> ExpertActivation:
        """Returns the experts' activation, also for a model that ktiree cannot run as a whole."""

    @abc.abstractmethod
    def describe(self) -> Description: ...

    @abc.abstractmethod
    def describe_as(self, assistant: Assistant[Any]) -> HeadDescription:
        """Describes it as another model's assistant, or raises `ArgumentError` if it is none."""

    @abc.abstractmethod
    def tensors(self) -> Tensors: ...

    @abc.abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Within `with`, an `ArgumentError` becomes a `CheckpointError` that names this checkpoint."""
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
        configs = (folder / name for name in ("config.json", *OLDER_FILES, *PROCESSOR_FILES))
        self.files = [*weight_files, *filter(Path.exists, configs)]

    def stamps(self) -> list[tuple[str, object]]:
        """Adds the tables that are derived from the tokenizer."""
        return [*super().stamps(), *((name, derive()) for name, derive in self._derived_tables.items())]

    def expert_count(self) -> Any:
        config = self._config()
        return next((config[key] for key in _COUNT_KEYS if config.get(key) is not None), None)

    def expert_activation(self, layer: int) -> ExpertActivation:
        config = self._config()
        names = [config[key] for key in _ACTIVATION_KEYS if key in config] or ["silu"]
        name = next((name for name in names if name is not None), None)
        if self._family and self._family.expert_activation:
            name = self._family.expert_activation
        if isinstance(limits := config.get("swiglu_limits"), list) and any(limits[layer:][:1]):  # Step's.
            return ExpertActivation("swiglu_step", limits[layer])
        return ExpertActivation(name, config.get("swiglu_limit"), config.get("swiglu_alpha"))

    @property
    def _family(self) -> Family[Any] | None:
        return families.by_model_type().get(str(self._config().get("model_type")))

    def _config(self) -> dict[str, Any]:
        config = read_json(self.path / "config.json", optional=True)
        return config | text if isinstance(text := config.get("text_config"), dict) else config

    def describe(self) -> Description:
        return families.read_config(self.path)

    def describe_as(self, assistant: Assistant[Any]) -> HeadDescription:
        return families.read_assistant_config(self.path, assistant)

    def tensors(self) -> Tensors:
        with self.blamed():
            settings = read_settings(self.path, self._config())
        if self._family:
            settings = dataclasses.replace(settings, interleaves_gate=self._family.gate_up_interleaved)
        return Tensors(dict(self._stored), settings, self._derived_tables)

    @functools.cached_property
    def _derived_tables(self) -> dict[str, Any]:
        def when_needed(derive: Callable[[Tokenizer], list[int]]) -> Callable[[], list[int]]:
            return functools.cache(lambda: derive(TextCodec(self.vocabulary()).tokenizer))

        return {
            name: when_needed(derive) for name, derive in (self._family.from_tokenizer if self._family else {}).items()
        }

    @functools.cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return merged(_headers(self._weight_files, self._opener, safetensors_files.read_header))

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.path)


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, shard: Path, opener: Opener = open_local, sidecars: Sequence[Path] = ()) -> None:
        """`sidecars` are the files beside it that may belong to it."""
        self._opener, self._sidecars = opener, sidecars
        self.files = [shard.with_name(each) for each in gguf_files.shard_names(shard.name)]
        self.name, self.path = name, self.files[0]
        headers = _headers(self.files, opener, gguf_files.read_header)
        self.metadata = families.from_ollama(headers[0][0])
        self._stored = merged([tensors for _, tensors in headers])
        if (count := self.metadata.get("split.count") or 1) != len(self.files):
            raise CheckpointError(
                f"{self.path} is one of {count} shards; their names must end as -00001-of-{count:0>5}.gguf"
            )
        path = overrides_path(self.path)
        if overrides := read_overrides(path, self.metadata.get("general.architecture")):
            self.metadata |= overrides
            self.files.append(path)

    def expert_count(self) -> Any:
        return own_keys(self.metadata).get("expert_count")

    def expert_activation(self, layer: int) -> ExpertActivation:
        return ExpertActivation(*families.gguf_expert_activation(self.metadata, layer))

    def describe(self) -> Description:
        return self._description

    def describe_as(self, assistant: Assistant[Any]) -> HeadDescription:
        return families.read_assistant_metadata(self.metadata, self._tensors, assistant)

    @functools.cached_property
    def heads_beside(self) -> Sequence[Checkpoint]:
        return self._opened(filter(gguf_files.is_draft_head, self._sidecars), "a draft head")

    @functools.cached_property
    def towers_beside(self) -> Sequence["GgufCheckpoint"]:
        return self._opened(filter(gguf_files.is_mmproj, self._sidecars), "a vision tower")

    def _opened(self, files: Iterable[Path], kind: str) -> list["GgufCheckpoint"]:
        opened = []
        for file in files:
            try:
                opened.append(GgufCheckpoint(str(file), file, self._opener))
                opened[-1].hub = self.hub
            except HubError:  # The file may be fine, and its model must not be packed again without it.
                raise
            except CheckpointError as error:
                warn(f"{kind} is ignored: {error}")
        return opened

    def tensors(self) -> Tensors:
        return self._tensors

    def vocabulary(self) -> Vocabulary:
        from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary

        pre = self._gguf and self._gguf.pre_tokenizers.get(str(self.metadata.get("tokenizer.ggml.pre")))
        with self.blamed():
            return gguf_vocabulary(self.metadata | ({"tokenizer.ggml.pre": pre} if pre else {}))

    @property
    def _gguf(self) -> Gguf[Any] | None:
        return next((each.gguf for each in families.with_architecture(self.metadata.get("general.architecture"))), None)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        with self.blamed():
            stored = self._gguf.rename(self._stored) if self._gguf else self._stored
        return Tensors(stored, Settings(), own_keys(self.metadata))

    @functools.cached_property
    def _description(self) -> Description:  # So that it warns once.
        with self.blamed():
            return families.read_metadata(self.metadata, self._tensors)


def _headers(files: list[Path], opener: Opener, read: Callable[[OpenFile], _Header]) -> list[_Header]:
    def header(file: Path) -> _Header:
        with opener(file) as opened:
            return read(opened)

    with waiting_pool() as pool:  # A model may have hundreds of shards on the hub.
        return list((map if opener is open_local else pool.map)(header, files))
