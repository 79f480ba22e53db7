"""Checks a stranger's description of a model, which will become MLIR, and whose sizes the kernels will trust."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from types import GenericAlias
from typing import Any

import numpy as np
import pydantic

from ktiree.checkpoints.model_weights import load_all_weights
from ktiree.errors import ArgumentError
from ktiree.modeling.contents import Contents
from ktiree.modeling.loader import TensorMap, WeightLoader
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import execution_of
from ktiree.tables.activations import NAMES, Activation
from ktiree.tables.layouts import MAX_EXPERTS
from ktiree.utils.arguments import require
from ktiree.weights.experts import FoundExperts
from ktiree.weights.matrix import Matrix, float_matrix
from ktiree.weights.schemes import Settings
from ktiree.weights.tensors import Tensors

# The limits of a config, by the end of a field's name. docs/models.md lists them.
_LIMITS = {"Indexer.head_dim": 512, "head_dim": 4096, "lora_rank": 4096, "num_streams": 16, "num_experts": MAX_EXPERTS}
_LIMITS |= {"vocab_size": 2**22, "token_id": 2**22, "layers": 1024, "inv_freq": 2048}
_LIMITS |= dict.fromkeys(("max_positions", "sliding_window", "temperature_length"), 2**31 - 1)
_LIMITS |= {"_pixels": 2**40, "patch_size": 64, "merge_size": 64, "tile_size": 4096, "first_row": 2**40}
_USUAL_LIMIT = 2**18
_STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)


def check_contents(contents: Contents) -> None:
    """Raises `ArgumentError` unless the description is well formed, and the weights are exactly those that it needs."""
    _check_fields(contents.model)

    def loader(hidden_size: int, residual_width: int, prefix: str) -> WeightLoader:
        return _Shapes(
            contents.tower() if prefix else contents, (hidden_size, residual_width, contents.model.vocab_size)
        )

    try:
        needed = load_all_weights(contents.model, loader)
    except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
        raise ArgumentError(f"its sizes contradict each other: {error}") from None
    shapes: dict[str, Any] = {name: plan.packing.shape for name, plan in needed.plans.items()}
    shapes |= {name: len(values) for name, values in needed.vectors.items()}
    found = {name: packing.shape for name, packing in contents.packings.items()} | contents.vectors
    for name in sorted(shapes.keys() | found.keys()):
        require(repr(found.get(name)) == repr(shapes.get(name)), f"{name} is {found.get(name)}, not {shapes.get(name)}")
    for name, packing in contents.packings.items():
        require(type(packing.group_size) in (int, type(None)), f"{name} has groups of {packing.group_size!r}")
        require(needed.plans[name].packing.layout.name != "f32" or packing.layout.name == "f32", f"{name} is not f32")


def _check_fields(part: Any) -> None:
    """Checks the types and the limits of a dataclass's fields, and of those within them."""
    types = typing.get_type_hints(type(part))
    for field in dataclasses.fields(part):
        name, value = f"{type(part).__name__}.{field.name}", getattr(part, field.name)
        wrapped: Any = GenericAlias(tuple, types[field.name])  # A bare dataclass would not take the config.
        try:
            pydantic.TypeAdapter(wrapped, config=_STRICT).validate_python((value,))
        except pydantic.ValidationError:
            raise ArgumentError(f"{name} has the wrong type") from None
        limit = next((limit for end, limit in _LIMITS.items() if name.endswith(end)), _USUAL_LIMIT)
        items = value if isinstance(value, tuple) else (value,)
        require(len(items) <= limit, f"{name} has over {limit:,} entries")
        for item in set(items):
            if dataclasses.is_dataclass(item):
                _check_fields(item)
            elif types[field.name] is int:
                require(0 <= item <= limit, f"{name} must be from 0 to {limit:,}")
            elif isinstance(item, float):
                require(math.isfinite(item), f"{name} is not finite")
    require(not isinstance(part, Activation) or part.name in NAMES, "its activation is unknown")


class _Shapes(WeightLoader):
    """A loader that makes up whatever tensors it is asked for, and so finds the shapes that a description needs."""

    def __init__(self, contents: Contents, sizes: tuple[int, int, int]) -> None:
        super().__init__(Tensors({}, Settings()), TensorMap(), sizes, None, execution_of(None), None)
        self._packings = contents.packings

    def has(self, role: str) -> bool:
        return self.name(role) in self._packings

    def stems(self, role: str) -> list[str]:
        return [role]

    def stem(self, role: str) -> str:
        return role

    def values(self, role: str, *shape: int, names: Sequence[str] = ()) -> Array:
        return np.zeros(shape, np.float32)

    def reshaped(self, role: str, *shape: int) -> Array:
        return self.values(role, *shape)

    def add_integers(self, role: str, shape: tuple[int, ...], allowed: range) -> None:
        self.add_values(role, self.values(role, *shape, 2))

    def stack(self, role: str, count: int, *shape: int) -> list[Matrix]:
        return [float_matrix(role, np.broadcast_to(np.float16(0), shape))] * count

    def table(self, role: str, inputs: int) -> Matrix:
        return self.matrix(role, self._packings[role].shape[0], inputs)

    def experts(self, count: int, shape: tuple[int, int], *, has_gate: bool, has_biases: bool) -> FoundExperts:
        shapes = [shape, shape, shape[::-1]]
        biases = [self.values("bias", count, outputs) for outputs, _ in shapes if has_biases]
        return FoundExperts([self.stack("experts", count, *each) for each in shapes], biases)
