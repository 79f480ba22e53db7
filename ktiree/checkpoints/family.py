"""What a file in `models/` declares about its family."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.tensor_names import GGUF_MTP_NAMES, GGUF_NAMES, MTP_NAMES, SAFETENSORS_NAMES
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.text.tokenizer import Tokenizer
from ktiree.weights.stored_tensor import StoredTensor

_Config = TypeVar("_Config", bound=DecoderConfig)
_USUAL = TensorMap()


@dataclass(frozen=True)
class Gguf(Generic[_Config]):
    """Says how llama.cpp stores a family.

    Attributes:
        config: Translates a file's metadata to the family's config.
        tensors: Where its tensors differ from `GGUF_NAMES`.
        has_experts: Tells two families with one architecture apart.
        rename: Changes the names of tensors that would be mistaken for others.
        pre_tokenizers: Corrects the `tokenizer.ggml.pre` that the converter writes.
        ollama: Maps each name that Ollama has for the architecture to a function, which gives the keys that must be
            added or replaced. It sees a file's keys under `architecture`, and may see llama.cpp's files too.
    """

    architecture: str
    config: Callable[[Metadata], _Config]
    tensors: TensorMap = _USUAL
    has_experts: bool | None = None
    rename: Callable[[dict[str, StoredTensor]], dict[str, StoredTensor]] = dict
    pre_tokenizers: Mapping[str, str] = field(default_factory=dict)
    ollama: Mapping[str, Callable[[dict[str, Any]], dict[str, Any]]] = field(default_factory=dict)


class HeadDescription(NamedTuple):
    head: DraftHead
    tensors: TensorMap
    counts_from_zero: bool  # Otherwise the file numbers its layers on from the model's.


class Description(NamedTuple):
    model: ModelSpec  # Without a draft head, as only the tensors tell whether a checkpoint has one.
    tensors: TensorMap
    mtp: HeadDescription | None = None  # What its head for multi-token prediction would be.
    assistant: "Assistant[Any] | None" = None


@dataclass(frozen=True)
class Mtp(Generic[_Config]):
    """Describes a family's head for multi-token prediction.

    Attributes:
        names: Where its safetensors differ from the family's and from `MTP_NAMES`.
        layer_prefix: What comes before the number of its layer, if that is counted from zero.
    """

    head: Callable[[_Config], DraftHead]
    names: TensorNames = field(default_factory=dict)
    layer_prefix: str = ""
    gguf_names: TensorNames = field(default_factory=dict)


@dataclass(frozen=True)
class Assistant(Generic[_Config]):
    """Describes a draft head that is a checkpoint of its own, with its own config."""

    model_types: list[str]
    config: type[_Config]
    head: Callable[[_Config], DraftHead]
    tensors: TensorMap
    gguf: Gguf[_Config]

    def describe(self, values: Mapping[str, object]) -> HeadDescription:
        return HeadDescription(self.head(self.config.parse(values)), _with_names(self.tensors, SAFETENSORS_NAMES), True)

    def describe_gguf(self, metadata: Metadata) -> HeadDescription:
        return HeadDescription(self.head(self.gguf.config(metadata)), _in_gguf(self.gguf.tensors), True)


@dataclass(frozen=True)
class Family(Generic[_Config]):
    """Each file in `models/` has one, called `FAMILY`.

    Attributes:
        model_types: The values of `model_type` in its `config.json`.
        tensors: Where its safetensors differ from `SAFETENSORS_NAMES`, or a function that tells that from the config.
        expert_activation: For reading the experts of a single layer, if `hidden_act` does not name their activation.
        gate_up_interleaved: The rows of the experts' gate and up projections alternate in one tensor.
        from_tokenizer: Derives the tables that its safetensors lack, by their tensors' names.
    """

    model_types: list[str]
    config: type[_Config]
    spec: Callable[[_Config], ModelSpec]
    tensors: TensorMap | Callable[[_Config], TensorMap] = _USUAL
    gguf: Gguf[_Config] | None = None
    expert_activation: str | None = None
    gate_up_interleaved: bool = False
    mtp: Mtp[_Config] | None = None
    assistant: Assistant[Any] | None = None
    from_tokenizer: Mapping[str, Callable[[Tokenizer], list[int]]] = field(default_factory=dict)

    def describe(self, values: Mapping[str, object]) -> Description:
        config = self.config.parse(values)
        tensors = _with_names(self.tensors(config) if callable(self.tensors) else self.tensors, SAFETENSORS_NAMES)
        model, head = self.spec(config), None
        if mtp := self.mtp:
            names, prefix = {**tensors.names, **MTP_NAMES, **mtp.names}, mtp.layer_prefix or tensors.layer_prefix
            own = dataclasses.replace(tensors, names=names, layer_prefix=prefix)
            head = HeadDescription(mtp.head(config), own, bool(mtp.layer_prefix))
        return Description(model, tensors, head, self.assistant)

    def describe_gguf(self, metadata: Metadata) -> Description:
        assert self.gguf
        config, tensors = self.gguf.config(metadata), _in_gguf(self.gguf.tensors)
        model, head = self.spec(config), None
        metadata.refuse_unread_keys(model)
        if (mtp := self.mtp) and mtp.layer_prefix and metadata.has_tensors_under(mtp.layer_prefix):
            # Ollama's converter keeps a head's own names, and does not add 1 to its norms.
            stored = self.tensors(config) if callable(self.tensors) else self.tensors
            names, adds_one = {**tensors.names, **mtp.names}, stored.norms_add_one
            own = dataclasses.replace(tensors, names=names, layer_prefix=mtp.layer_prefix, norms_add_one=adds_one)
            head = HeadDescription(mtp.head(config), own, counts_from_zero=True)
        elif mtp:
            own = dataclasses.replace(tensors, names={**tensors.names, **GGUF_MTP_NAMES, **mtp.gguf_names})
            head = HeadDescription(mtp.head(config), own, counts_from_zero=False)
        return Description(model, tensors, head, self.assistant)


def _with_names(own: TensorMap, usual: TensorNames) -> TensorMap:
    return dataclasses.replace(own, names={**usual, **own.names})


def _in_gguf(own: TensorMap) -> TensorMap:
    return dataclasses.replace(_with_names(own, GGUF_NAMES), layer_prefix="blk.", has_log_decay=False)
