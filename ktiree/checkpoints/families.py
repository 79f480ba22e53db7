"""Finds the family of a checkpoint among the files in `models/`, which are imported as this module's submodules."""

import functools
import importlib
from pathlib import Path
from typing import Any

from ktiree.checkpoints.family import Assistant, Description, Family, HeadDescription
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.safetensors.quantization import read_settings
from ktiree.checkpoints.small_files import read_json
from ktiree.checkpoints.vision import Vision
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.utils import arguments
from ktiree.utils.files import MODEL_FAMILIES
from ktiree.weights.tensors import Tensors

__path__ = [str(MODEL_FAMILIES)]


@functools.cache
def by_model_type() -> dict[str, Family[Any]]:
    return {name: family for family in _declared("FAMILY") for name in family.model_types}


def towers() -> list[Vision[Any]]:
    return _declared("VISION")


def _declared(name: str) -> list[Any]:
    modules = (importlib.import_module(f"{__name__}.{file.stem}") for file in sorted(MODEL_FAMILIES.glob("[!_.]*.py")))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def with_architecture(name: object) -> list[Family[Any]]:
    return [family for family in by_model_type().values() if family.gguf and family.gguf.architecture == name]


def from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    """Translates the metadata of a file in Ollama's dialect of GGUF to llama.cpp's. Any other stays as it is."""
    name = str(keys.get("general.architecture"))
    for gguf in (family.gguf for family in by_model_type().values()):
        if gguf and name in gguf.ollama:
            own = {gguf.architecture + key.removeprefix(name): keys[key] for key in keys if key.startswith(f"{name}.")}
            keys = keys | own | {"general.architecture": gguf.architecture}
            return keys | gguf.ollama[name](keys)
    return keys


def read_config(folder: Path) -> Description:
    whole = read_json(path := folder / "config.json")
    try:
        config = _text_config(whole)
        _refuse_assistant(whole.get("model_type"))
        family = by_model_type()[arguments.choice("model_type", config.get("model_type"), by_model_type())]
        read_settings(folder, whole)
        return family.describe(config)
    except ArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from None


def read_metadata(keys: dict[str, Any], tensors: Tensors) -> Description:
    _refuse_assistant(keys.get("general.architecture"))
    known = dict.fromkeys(family.gguf.architecture for family in by_model_type().values() if family.gguf)
    name = arguments.choice("general.architecture", keys.get("general.architecture"), known)
    metadata = Metadata(keys, tensors)
    matching = (each for each in with_architecture(name) if each.gguf and each.gguf.has_experts == metadata.has_experts)
    return next(matching, with_architecture(name)[0]).describe_gguf(metadata)


def read_assistant_config(folder: Path, assistant: Assistant[Any]) -> HeadDescription:
    whole = read_json(folder / "config.json")
    arguments.choice("model_type", whole.get("model_type"), assistant.model_types)
    return assistant.describe(_text_config(whole))


def read_assistant_metadata(keys: dict[str, Any], tensors: Tensors, assistant: Assistant[Any]) -> HeadDescription:
    name = arguments.choice("general.architecture", keys.get("general.architecture"), [assistant.gguf.architecture])
    # All of its layers are for prediction, and none may be left out as those of a model are.
    return assistant.describe_gguf(Metadata(keys | {f"{name}.nextn_predict_layers": 0}, tensors))


def gguf_expert_activation(keys: dict[str, Any], layer: int) -> tuple[Any, Any]:
    """Returns the name and the limit of the experts' activation, also in an architecture that has no family."""
    name, limit = importlib.import_module(f"{__name__}._expert_activations").expert_activation(keys, layer)
    return name, limit


def _refuse_assistant(name: object) -> None:
    for assistant in filter(None, (family.assistant for family in by_model_type().values())):
        if name in (*assistant.model_types, assistant.gguf.architecture):
            raise ArgumentError(f"{name} only drafts for another model; load that, with --draft-head or draft_head=")


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the text model, which a multimodal config holds inside it."""
    if (text := config.get("text_config")) is None:
        return config
    if not isinstance(text, dict):
        raise ArgumentError(f"text_config must be an object, not {text!r}")
    tied = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
    return {"model_type": config.get("model_type")} | text | tied
