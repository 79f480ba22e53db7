"""Packs a checkpoint into a bundle, as a stream."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ktiree.checkpoints.architecture import Architecture
from ktiree.checkpoints.bundle import WEIGHTS_FILE, Contents, write_manifest
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.experts import find_experts, plan_gated
from ktiree.errors import ArgumentError
from ktiree.progress import Report
from ktiree.runtime.archive import create_archive, write_at
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import Kernels
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, pieces, plan_as, plan_import, warn_of_widening

# In an int4 model these keep 8 bits: they are a small part of it, and rounding them costs the most accuracy.
_SENSITIVE_ROLES = {"embedding", "head", "key", "value"}
_GATED_ROLES = ("gate", "up", "down")


class Packer:
    """Checks that a checkpoint is complete and fits its config, and then can write its bundle."""

    def __init__(self, checkpoint: Checkpoint, weights: str | None) -> None:
        self._checkpoint, self._weights = checkpoint, weights
        self._model, self._family = checkpoint.describe()
        self._tensors = checkpoint.tensors()
        self._vectors: dict[str, Array] = {}
        self._plans: dict[str, Plan] = {}
        with checkpoint.blamed():
            for role, layer, shape in _parameters(self._model):
                self._add(role, layer, shape)
            if self._family.refuses_other_tensors and (
                unused := sorted(self._tensors.stored.keys() - self._tensors.used)
            ):
                raise ArgumentError(f"the tensor {unused[0]} belongs to a feature that ktiree lacks")
        packings = {name: plan.packing for name, plan in self._plans.items()}
        self.contents = Contents(self._model, packings, list(self._vectors))
        warn_of_widening(self._plans.values())

    def write(self, bundle: Path, kernels: Kernels, report: Report) -> None:
        sizes = self.contents.entry_sizes
        done, total = 0, sum(sizes.values())
        offsets = create_archive(bundle / WEIGHTS_FILE, sizes)
        with (bundle / WEIGHTS_FILE).open("r+b", buffering=0) as file, self._checkpoint.blamed():
            for entry, values in self._pieces(kernels):
                offsets[entry] = write_at(file.fileno(), offsets[entry], values)
                report(done := done + values.nbytes, total)
            os.fsync(file.fileno())
        write_manifest(bundle, self.contents)
        report(total, total)

    def _pieces(self, kernels: Kernels) -> Iterator[tuple[str, Array]]:
        yield from self._vectors.items()
        for name, plan in self._plans.items():
            yield from ((f"{name}.{array}", piece) for array, piece in pieces(plan, kernels))

    def _add(self, role: str, layer: int | None, shape: tuple[int, ...]) -> None:
        prefix = "" if layer is None else f"layers.{layer}."
        if len(shape) == 1:
            name = f"{self._stem(role, layer)}.weight"
            self._vectors[prefix + role] = gains = self._tensors.vector(name)
            _require_shape(f"the tensor {name}", gains.shape, shape)
        elif role == "ffn":
            if self._model.experts:
                stacks = find_experts(self._tensors, layer or 0, self._model.experts)
                _require_shape(stacks[0][0].name, stacks[0][0].shape, shape)
            else:
                stacks = [self._matrix(each, layer, shape[::-1] if each == "down" else shape) for each in _GATED_ROLES]
            plans = plan_gated(stacks, (self._model.experts,) if self._model.experts else (), self._weights)
            self._plans |= {prefix + each: plan for each, plan in zip(_GATED_ROLES, plans, strict=True)}
        elif role == "router":  # Rounding a score can change which experts run.
            self._plans[prefix + role] = plan_as(self._matrix(role, layer, shape), (), "f32")
        else:
            format = "int8" if self._weights == "int4" and role in _SENSITIVE_ROLES else self._weights
            plan = plan_import(self._matrix(role, layer, shape), (), format)
            if role == "embedding" and plan.packing.reordered:  # Its rows are looked up as they are packed.
                plan = plan_as(plan.matrices, (), "f16")
            self._plans[prefix + role] = plan

    def _matrix(self, role: str, layer: int | None, shape: tuple[int, ...]) -> list[Matrix]:
        matrix, *more = self._tensors.matrices(self._stem(role, layer))
        _require_shape(matrix.name, (1 + len(more), *matrix.shape) if more else matrix.shape, shape)
        if role in ("query", "key") and self._family.interleaves_rope:
            pairs = np.arange(shape[0]).reshape(-1, self._model.head_dim // 2, 2)
            matrix = matrix.rows(pairs.swapaxes(1, 2).reshape(-1))
        return [matrix]

    def _stem(self, role: str, layer: int | None) -> str:
        stems = [stem.format(layer=layer) for stem in self._family.tensors[role]]
        if role == "embedding" and self._model.tied_embedding:
            stems += self._family.tensors["head"]  # Either of two tied tensors may be the one saved.
        if stem := self._tensors.first_of(stems):
            return stem
        raise ArgumentError(f"there is no tensor {stems[0]}.weight, which the config calls for")


def _require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"{name} is {list(found)}, but the config implies {list(shape)}")


def _parameters(model: Architecture) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    """The role, layer and shape of each parameter, in the order of their use."""
    hidden = model.hidden
    queries, keys = model.query_heads * model.head_dim, model.kv_heads * model.head_dim
    yield "embedding", None, (model.vocabulary, hidden)
    for layer in range(model.layers):
        yield "attention_norm", layer, (hidden,)
        yield "query", layer, (queries, hidden)
        yield "key", layer, (keys, hidden)
        yield "value", layer, (keys, hidden)
        yield "output", layer, (hidden, queries)
        yield "ffn_norm", layer, (hidden,)
        if model.experts:
            yield "router", layer, (model.experts, hidden)
        yield "ffn", layer, (model.intermediate, hidden)  # Gate, up and down are planned together.
    yield "final_norm", None, (hidden,)
    if not model.tied_embedding:
        yield "head", None, (model.vocabulary, hidden)
