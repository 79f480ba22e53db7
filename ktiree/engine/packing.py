"""Packs a checkpoint into a bundle, as a stream."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ktiree.checkpoints.architecture import Architecture
from ktiree.checkpoints.bundle import WEIGHTS_FILE, Contents, write_manifest
from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.tensors import TensorFiles, weight_files
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.progress import Report
from ktiree.runtime.archive import create_archive, write_at
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.runtime.runtime import Kernels
from ktiree.weights.quantize import pack_pieces, plan_packing, require_finite

# In an int4 model these keep 8 bits: they are a small part of it, and rounding them costs the most accuracy.
_SENSITIVE_ROLES = {"embedding", "head", "key", "value"}


@dataclass(frozen=True)
class _Origin:
    tensor: str
    first_row: int = 0


class Packer:
    """Checks that a checkpoint is complete and fits its config, and then can write its bundle."""

    def __init__(self, folder: Path, weights: str | None) -> None:
        self._folder = folder
        architecture, self._family = read_config(folder)
        self._files = TensorFiles(weight_files(folder))
        self._origins: dict[str, _Origin] = {}
        self.contents = Contents(architecture, {}, [])
        for role, layer, shape in _parameters(architecture):
            name = role if layer is None else f"layers.{layer}.{role}"
            self._origins[name] = origin = self._locate(role, layer, shape)
            if len(shape) == 1:
                self.contents.vectors.append(name)
            else:
                format = _format_for(role, weights, self._files.tensors[origin.tensor].dtype)
                self.contents.packings[name] = plan_packing(f"the tensor {origin.tensor}", shape, format)

    def write(self, bundle: Path, kernels: Kernels, report: Report) -> None:
        sizes = self.contents.entry_sizes
        done, total = 0, sum(sizes.values())
        offsets = create_archive(bundle / WEIGHTS_FILE, sizes)
        with (bundle / WEIGHTS_FILE).open("r+b", buffering=0) as file:
            try:
                for entry, values in self._pieces(kernels):
                    offsets[entry] = write_at(file.fileno(), offsets[entry], values)
                    report(done := done + values.nbytes, total)
            except ArgumentError as error:
                raise CheckpointError(f"{self._folder}: {error}") from None
            os.fsync(file.fileno())
        write_manifest(bundle, self.contents)
        report(total, total)

    def _pieces(self, kernels: Kernels) -> Iterator[tuple[str, Array]]:
        for name in self.contents.vectors:
            tensor = self._origins[name].tensor
            gains = self._files.read(tensor, slice(None)).astype(np.float32)
            require_finite(f"the tensor {tensor}", gains)
            yield name, gains
        for name, packing in self.contents.packings.items():
            origin = self._origins[name]

            def read_rows(matrix: int, start: int, stop: int, origin: _Origin = origin) -> Array:
                rows = slice(origin.first_row + start, origin.first_row + stop)
                if len(self._files.tensors[origin.tensor].shape) == 2:
                    return self._files.read(origin.tensor, rows)
                return np.asarray(self._files.read(origin.tensor, slice(matrix, matrix + 1), rows)[0])

            for codes, scales in pack_pieces(f"the tensor {origin.tensor}", packing, read_rows, kernels):
                yield f"{name}.codes", codes
                if scales is not None:
                    yield f"{name}.scales", scales

    def _locate(self, role: str, layer: int | None, shape: tuple[int, ...]) -> _Origin:
        first_row = 0
        if role in ("gate", "up") and "gate_up" in self._family.tensors:
            first_row = shape[-2] if role == "up" else 0
            role, shape = "gate_up", (*shape[:-2], 2 * shape[-2], shape[-1])
        names = [name.format(layer=layer) for name in self._family.tensors[role]]
        if role == "embedding" and self.contents.architecture.tied_embedding:
            names += self._family.tensors["head"]  # Either of two tied tensors may be the one saved.
        name = next((name for name in names if name in self._files.tensors), None)
        if name is None:
            raise CheckpointError(f"{self._folder} has no tensor {names[0]}, which its config.json calls for")
        found = self._files.tensors[name]
        if found.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"{found.file}: {name} is {found.dtype}; only {', '.join(FLOAT_TYPES)} are supported")
        if found.shape != shape:
            raise CheckpointError(f"{found.file}: {name} is {list(found.shape)}, but config.json implies {list(shape)}")
        return _Origin(name, first_row)


def _format_for(role: str, weights: str | None, stored: str) -> str:
    if role == "router":
        return "f32"  # Rounding a score can change which experts run.
    if weights == "int4" and role in _SENSITIVE_ROLES:
        return "int8"
    return weights or stored


def _parameters(model: Architecture) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    """The role, layer and shape of each parameter, in the order of their use."""
    hidden, stack = model.hidden, (model.experts,) if model.experts else ()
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
        yield "gate", layer, (*stack, model.intermediate, hidden)
        yield "up", layer, (*stack, model.intermediate, hidden)
        yield "down", layer, (*stack, hidden, model.intermediate)
    yield "final_norm", None, (hidden,)
    if not model.tied_embedding:
        yield "head", None, (model.vocabulary, hidden)
