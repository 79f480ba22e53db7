"""Reads the tensors of a safetensors or GGUF checkpoint as matrices and vectors."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array
from ktiree.tables.layouts import MAX_EXPERTS
from ktiree.weights.gguf_types import SCALED_TYPES, gguf_matrix
from ktiree.weights.matrix import Matrix, Tensor, Transposed
from ktiree.weights.pack import require_finite
from ktiree.weights.schemes import CODE_PARTS, PARTS, Settings, import_matrix
from ktiree.weights.stored_tensor import StoredTensor

_ACT_ORDER_PARTS = ("g_idx", "weight_g_idx")
_COMPARED_BYTES = 2**22
_GGUF_INTEGERS = {"I32": np.int32, "I64": np.int64}
# Tensors that are derived from the config, or that only say how to quantize activations.
_IGNORED = re.compile(
    r"\.inv_freq$"
    r"|\.(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?$"
    r"|_proj_(input|activation)_(global_)?(scale|zero_point)(_ub)?$"  # Stacked experts' names have no dot there.
)


class Tensors:
    """A checkpoint's tensors. A matrix is named by its stem, without `.weight`, `.qweight`, `.scales` and so on."""

    def __init__(
        self, stored: dict[str, StoredTensor], settings: Settings, lists: dict[str, Any] | None = None
    ) -> None:
        """`lists` holds small tables that are no tensors: those in GGUF's metadata, or functions that derive one."""
        self.stored, self.settings, self.lists = stored, settings, lists or {}
        self.used: set[str] = set()

    def find_stem(self, stems: Iterable[str]) -> str | None:
        return next((stem for stem in stems if self._names(stem).keys() & CODE_PARTS), None)

    def matrices(self, stem: str, *, transposed: bool = False) -> list[Matrix]:
        """Returns the matrices of a stacked tensor, which may be `transposed`, or a list of one matrix."""
        names = self._names(stem)
        self.used.update(names.values())
        parts = {part: self.stored[name] for part, name in names.items()}
        if (declared := parts.get("weight_shape")) and declared.fetch:
            parts["weight_shape"] = dataclasses.replace(declared, is_blank=False)
            if self.settings.packed_bits:  # Then it only repeats the config, and would cost a request.
                del parts["weight_shape"]
        parts = {key: part for key, part in parts.items() if not (part.is_blank and key in _ACT_ORDER_PARTS)}
        main = next(part for part in CODE_PARTS if part in parts)
        if names[main].endswith("_blocks") and len(shape := parts[main].shape) == 4:  # [experts, rows, groups, 16]
            parts[main] = dataclasses.replace(parts[main], shape=(*shape[:2], shape[2] * shape[3]))
        label, codes = f"the tensor {names[main]}", parts[main]
        # GPTQ's tools save a bias of zeros for layers that have none.
        unread = (name for name in (f"{stem}.bias", f"{stem}_bias") if name in self.stored and name not in self.used)
        if any(self.vector(name).any() for name in unread):
            raise ArgumentError(f"{label} has a bias, which is not supported there")
        if codes.gguf_type:
            return self._gguf_matrices(label, codes, [name for part, name in names.items() if part != main])
        if len(codes.shape) != 3:
            return [import_matrix(label, parts, self.settings)]
        count = codes.shape[0]
        parts.pop("weight_shape", None)
        if not 0 < count <= MAX_EXPERTS or any(part.shape[:1] != (count,) for part in parts.values()):
            raise ArgumentError(f"{label} stacks {count} matrices; up to {MAX_EXPERTS} may be, each with its scales")
        turned: Callable[[StoredTensor], Tensor] = Transposed if transposed else lambda part: part
        items = ({key: turned(part.item(index)) for key, part in parts.items()} for index in range(count))
        return [import_matrix(label, each, self.settings) for each in items]

    def by_rank(self, stem: str) -> list[Matrix]:
        """Splits an FP8 matrix that was quantized for 8 or 4 tensor-parallel ranks. Only its scales show which."""
        parts = {part: self.stored[name] for part, name in self._names(stem).items()}
        if parts.keys() != {"weight", "weight_scale_inv"} or any(len(each.shape) != 2 for each in parts.values()):
            return []
        (rows, scale_rows), height = (parts[key].shape[0] for key in sorted(parts)), self.settings.block[0]
        fitting = [n for n in (8, 4) if rows % n == 0 and scale_rows == n * -(-rows // (n * height))]
        if len(fitting) != 1:
            raise ArgumentError(
                f"the scales of {stem}.weight do not show whether it is for 4 or 8 tensor-parallel ranks"
            )
        (ranks,) = fitting
        self.ignore_duplicates(stem)
        shares = zip(*(part.split(ranks) for part in parts.values()), strict=True)
        return [
            import_matrix(f"the tensor {stem}.weight", dict(zip(parts, each, strict=True)), self.settings)
            for each in shares
        ]

    def bias(self, stem: str) -> Array | None:
        return next((self.vector(name) for name in (f"{stem}.bias", f"{stem}_bias") if name in self.stored), None)

    def ignore_duplicates(self, *stems: str) -> None:
        """Marks matrices as used because they duplicate, in another arrangement, matrices that are read."""
        for stem in stems:
            self.used.update(self._names(stem).values())

    def are_equal(self, first: str, second: str) -> bool:
        """Tells whether two matrices have the same bytes."""
        names, other_names = self._names(first), self._names(second)
        return names.keys() == other_names.keys() and all(
            _are_equal(self.stored[name], self.stored[other_names[part]]) for part, name in names.items()
        )

    def unread(self) -> list[str]:
        return sorted(name for name in self.stored.keys() - self.used if not _IGNORED.search(name))

    def vector(self, name: str) -> Array:
        tensor = self.stored[name]
        self.used.add(name)
        dtype = FLOAT_TYPES.get(tensor.gguf_type.lower()) if tensor.gguf_type else tensor.dtype
        if dtype not in FLOAT_NAMES or not tensor.nbytes:
            raise ArgumentError(
                f"the tensor {name} must hold floats, and is {tensor.gguf_type or dtype} {list(tensor.shape)}"
            )
        values = tensor[:].view(dtype).astype(np.float32)
        require_finite(f"the tensor {name}", values)
        return values

    def listed(self, name: str) -> Any:
        return table() if callable(table := self.lists[name]) else table

    def integers(self, name: str) -> Array:
        if name in self.lists:
            values = np.atleast_1d(self.listed(name))
        else:
            tensor = self.stored[name]
            self.used.add(name)
            if tensor.gguf_type and tensor.gguf_type not in _GGUF_INTEGERS:
                raise ArgumentError(f"{name} must hold integers")
            values = tensor[:].view(_GGUF_INTEGERS[tensor.gguf_type]) if tensor.gguf_type else tensor[:]
        if values.dtype.kind not in "iu":
            raise ArgumentError(f"{name} must hold integers")
        return values.astype(np.int64)

    def _gguf_matrices(self, label: str, codes: StoredTensor, others: list[str]) -> list[Matrix]:
        type, count = str(codes.gguf_type), codes.shape[0] if len(codes.shape) == 3 else 1
        if len(codes.shape) not in (2, 3) or count > MAX_EXPERTS:
            raise ArgumentError(f"{label} is no matrix, nor a stack of up to {MAX_EXPERTS}")
        if others and not (type in SCALED_TYPES and len(others) == 1 and others[0].endswith(".scale")):
            raise ArgumentError(f"{label} has separate scales, which {type} does not take")
        scales = self.vector(others[0]).reshape(-1) if others else np.ones(1)
        if len(scales) not in (1, count):
            raise ArgumentError(f"the tensor {others[0]} has {len(scales)} values for {count} matrices")
        items = map(codes.item, range(count)) if len(codes.shape) == 3 else [codes]
        return [
            gguf_matrix(label, item, type, float(scale))
            for item, scale in zip(items, np.broadcast_to(scales, count), strict=True)
        ]

    def _names(self, stem: str) -> dict[str, str]:
        # Stacked experts are parameters, not modules, so they and their scales have no `.weight`.
        bare = {part: stem + part.removeprefix("weight") for part in PARTS if part.startswith("weight")}
        mxfp4 = {"weight": f"{stem}_blocks", "scales": f"{stem}_scales"}
        spellings = [*bare.items(), *mxfp4.items(), *((part, f"{stem}.{part}") for part in PARTS)]
        return {part: name for part, name in spellings if name in self.stored}


def unexplained(name: str) -> ArgumentError:
    return ArgumentError(f"the tensor {name} belongs to a feature that ktiree lacks, or that the config leaves out")


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.dtype, first.gguf_type) != (second.shape, second.dtype, second.gguf_type):
        return False
    if first.is_blank or second.is_blank or not first.nbytes:
        return True
    count = first.shape[0] if first.shape else 1
    step = max(1, count * _COMPARED_BYTES // first.nbytes)
    return all(first[at : at + step].tobytes() == second[at : at + step].tobytes() for at in range(0, count, step))
