"""What a file in `models/` declares about its family."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.tensor_names import GGUF_NAMES, SAFETENSORS_NAMES
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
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
    """

    architecture: str
    config: Callable[[Metadata], _Config]
    tensors: TensorMap = _USUAL
    has_experts: bool | None = None
    rename: Callable[[dict[str, StoredTensor]], dict[str, StoredTensor]] = dict
    pre_tokenizers: Mapping[str, str] = field(default_factory=dict)


class Description(NamedTuple):
    model: ModelSpec
    tensors: TensorMap


@dataclass(frozen=True)
class Family(Generic[_Config]):
    """Each file in `models/` has one, called `FAMILY`.

    Attributes:
        model_types: The values of `model_type` in its `config.json`.
        tensors: Where its safetensors differ from `SAFETENSORS_NAMES`, or a function that tells that from the config.
        expert_activation: For reading the experts of a single layer, if `hidden_act` does not name their activation.
        gate_up_interleaved: The rows of the experts' gate and up projections alternate in one tensor.
    """

    model_types: list[str]
    config: type[_Config]
    spec: Callable[[_Config], ModelSpec]
    tensors: TensorMap | Callable[[_Config], TensorMap] = _USUAL
    gguf: Gguf[_Config] | None = None
    expert_activation: str | None = None
    gate_up_interleaved: bool = False

    def describe(self, values: Mapping[str, object]) -> Description:
        config = self.config.parse(values)
        own = self.tensors(config) if callable(self.tensors) else self.tensors
        return Description(self.spec(config), dataclasses.replace(own, names={**SAFETENSORS_NAMES, **own.names}))

    def describe_gguf(self, metadata: Metadata) -> Description:
        assert self.gguf
        model, own = self.spec(self.gguf.config(metadata)), self.gguf.tensors
        metadata.refuse_unread_keys(model)
        names = {**GGUF_NAMES, **own.names}
        return Description(model, dataclasses.replace(own, names=names, layer_prefix="blk.", has_log_decay=False))
