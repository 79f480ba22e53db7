"""Finds a model's vision tower, in its own files or in an mmproj file beside them, and plans its weights."""

import dataclasses
from typing import NamedTuple

from ktiree.checkpoints import families
from ktiree.checkpoints.checkpoint import Checkpoint, GgufCheckpoint
from ktiree.checkpoints.small_files import read_json
from ktiree.checkpoints.vision import PROCESSOR_FILES, Mmproj, TowerDescription
from ktiree.modeling.loader import TensorMap, WeightLoader
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import FORMATS, LAYOUTS, PADDING, formats_of
from ktiree.weights.pack import Plan, plan_import
from ktiree.weights.packing import Packing
from ktiree.weights.tensors import Tensors, unexplained


class FoundTower(NamedTuple):
    checkpoint: Checkpoint
    description: TowerDescription


def find_tower(checkpoint: Checkpoint) -> FoundTower | None:
    """Raises `CheckpointError` if the checkpoint has a tower of a known kind, but describes it wrongly."""
    model = checkpoint.describe().model
    if isinstance(checkpoint, GgufCheckpoint):
        return next(filter(None, (_in_mmproj(each, checkpoint, model) for each in checkpoint.towers_beside)), None)
    config = read_json(checkpoint.path / "config.json")
    vision = next((each for each in families.towers() if config.get("model_type") in each.model_types), None)
    older, newer = (read_json(checkpoint.path / name, optional=True) for name in PROCESSOR_FILES)
    processor = own if isinstance(own := newer.get("image_processor"), dict) else older
    if not (vision and (processor or not vision.needs_processor) and isinstance(config.get("vision_config"), dict)):
        return None
    with checkpoint.blamed():
        return FoundTower(checkpoint, vision.describe(config, processor, model))


def plan_tower(found: FoundTower, model: ModelSpec, weights: str | None, execution: ExecutionContext) -> WeightLoader:
    (tower, tensor_map), tensors = found.description, found.checkpoint.tensors()
    w = _TowerLoader(tensors, tensor_map, tower.hidden_size, execution)
    with found.checkpoint.blamed():
        tower.load_weights(w, model.hidden_size)
        for name in (
            each for each in tensors.unread() if each.removeprefix("model.").startswith(tensor_map.layer_prefix)
        ):
            raise unexplained(name)
    if format := formats_of(weights)[1]:
        w.plans |= {name: _converted(plan, format) for name, plan in w.plans.items() if name != "patches"}
    return w


def _converted(plan: Plan, format: str) -> Plan:
    """A tower is small and all its time is arithmetic, so any quantized format means int8, at any width."""
    if not FORMATS[format].scale:
        return plan_import(plan.matrices, (), format)
    if plan.matrices[0].layout.scale:
        return plan
    return dataclasses.replace(plan, packing=Packing(LAYOUTS["int8"], plan.packing.shape, PADDING))


def _in_mmproj(file: GgufCheckpoint, text: GgufCheckpoint, model: ModelSpec) -> FoundTower | None:
    keys = file.metadata
    kind = keys.get("clip.vision.projector_type", keys.get("clip.projector_type"))
    for vision in families.towers():
        is_for_model = text.metadata.get("general.architecture") in vision.architectures
        if is_for_model and (kind, keys.get("clip.vision.projection_dim")) == (
            vision.projector_type,
            model.hidden_size,
        ):
            with file.blamed():
                header = Mmproj(keys, file.tensors().stored, text.tensors().lists)
                return FoundTower(file, vision.describe_gguf(header, model))
    return None


class _TowerLoader(WeightLoader):
    """Finds tensors with or without "model." before their names."""

    def __init__(self, tensors: Tensors, tensor_map: TensorMap, width: int, execution: ExecutionContext) -> None:
        super().__init__(tensors, tensor_map, (width, width, 0), None, execution, None)
        # torch's MultiheadAttention has an underscore where other modules have a dot.
        for name in [name for name in tensors.stored if name.endswith((".in_proj_weight", ".in_proj_bias"))]:
            tensors.stored[name.replace(".in_proj_", ".in_proj.")] = tensors.stored.pop(name)
        self._prefix = "model." * any(name.startswith(f"model.{tensor_map.layer_prefix}") for name in tensors.stored)

    def in_file(self, name: str) -> str:
        return self._prefix + name
