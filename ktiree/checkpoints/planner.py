"""Finds a checkpoint's tensors by their roles, and notes how each is to be packed."""

from collections.abc import Sequence

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.modeling.families import Family
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import FORMATS, PADDING
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, as_floats, plan_import, require_finite, without_rotation
from ktiree.weights.tensors import Tensors

# In a model of fewer bits these keep 8 bits: they are a small part of it, and rounding them costs the most accuracy.
_SENSITIVE_ROLES = {"embedding", "head", "key", "value", "latent", "rotary_key", "beta", "step"}
_SENSITIVE_ROLES |= {"index_query", "index_key", "index_gate", "index_weights", "entry_key", "entry_gate"}
_SENSITIVE_ROLES |= {"step_latent", "output_gate_latent", "ngram_table", "ngram_key", "ngram_value"}
_SENSITIVE_ROLES |= {
    f"{part}_stream_{role}" for part in ("attention", "ffn", "final") for role in ("down", "up", "shares")
}
_WITH_8_BITS = {"int4": "int8", "int5": "int8", "int6": "int8", "w4a8": "w8a8"}
# In an int4 model these have 6. Every token reads them, and they gain more from a bit than its few experts do.
_IN_6_BITS = {"query", "rotary_query", "output", "output_groups", "output_gate"}
_IN_6_BITS |= {"mixed", "mixed_query", "mixed_key", "mixed_value"}
_WRAPPED = "language_model."


class Planner:
    """Its methods name a parameter by its role in the current `layer`, such as "query".

    Attributes:
        vectors: What has been added, by its name in the model. So are the `plans` of matrices.
    """

    def __init__(self, tensors: Tensors, family: Family, weights: str | None, execution: ExecutionContext) -> None:
        self.tensors, self.family, self.weights, self.execution = tensors, family, weights, execution
        self.layer: int | None = None
        self.vectors: dict[str, Array] = {}
        self.plans: dict[str, Plan] = {}
        # A multimodal checkpoint has its text model at one of two depths.
        self._outer_prefix = _WRAPPED * any(name.startswith(_WRAPPED) for name in tensors.stored)
        self._inner_prefix = _WRAPPED * any(name.startswith(f"model.{_WRAPPED}") for name in tensors.stored)
        self._is_bare = any(name.startswith("layers.") for name in tensors.stored)  # As DeepSeek publishes V4.

    def add(self, role: str, matrix: Matrix) -> None:
        self.plans[self.name(role)] = plan_import([matrix], (), self.format(role))

    def add_stack(self, role: str, stack: list[Matrix]) -> None:
        """Matrices that each take their own share of the inputs."""
        if stack[0].columns is not None:
            stack = [as_floats(matrix, self.execution) for matrix in stack]
        self.plans[self.name(role)] = plan_import(stack, (len(stack),), self._plain_format(role, stack[0]))

    def add_table(self, name: str, matrix: Matrix) -> None:
        """A matrix whose rows are looked up as they are packed."""
        if matrix.columns is not None:
            raise ArgumentError(f"{matrix.name} is in act-order, which a table cannot be")
        self.plans[name] = plan_import([matrix], (), self._plain_format(name, matrix))

    def add_projection(self, role: str, outputs: int, inputs: int, biased: bool = False) -> None:
        if biased:
            self.add_bias(role, outputs)
        self.add(role, self.matrix(role, outputs, inputs))

    def add_bias(self, role: str, size: int) -> None:
        self.add_vector(f"{role}_bias", size, names=[f"{self.stem(role)}.bias"])

    def add_norm(self, role: str, size: int, order: Array | None = None) -> None:
        self.add_vector(role, size, order)
        if self.family.norms_add_one:
            self.vectors[self.name(role)] += 1

    def add_vector(self, role: str, size: int, order: Array | None = None, names: Sequence[str] = ()) -> None:
        self.add_values(role, self.values(role, size, names=names)[slice(None) if order is None else order])

    def add_values(self, role: str, values: Array) -> None:
        self.vectors[self.name(role)] = np.ascontiguousarray(values, np.float32).reshape(-1)

    def add_integers(self, role: str, shape: tuple[int, ...], allowed: range) -> Array | None:
        """Gives them, unless only the file's header is here."""
        names = [stem + suffix for stem in self.stems(role) for suffix in ("", ".weight")]
        name = next((name for name in names if name in self.tensors.stored or name in self.tensors.lists), None)
        if name is None:
            raise ArgumentError(f"there is no {names[0]}, which the config calls for")
        values = self.tensors.integers(name)
        require_shape(name, values.shape, shape)
        self.vectors[self.name(role)] = values.reshape(-1).view(np.float32)
        if name in self.tensors.stored and not self.tensors.stored[name].is_local:
            return None
        if int(values.min()) not in allowed or int(values.max()) not in allowed:
            raise ArgumentError(f"{name} must hold numbers from {allowed.start:,} to {allowed.stop - 1:,}")
        return values

    def small_matrix(self, role: str, outputs: int, inputs: int) -> Array:
        """Its values, though a file may have quantized them."""
        matrix = self.matrix(role, outputs, inputs)
        values, _ = (as_floats(matrix, self.execution) if matrix.layout.scale else matrix).open()(slice(0, outputs))
        require_finite(matrix.name, values)
        return values.astype(np.float32)

    def values(self, role: str, *shape: int, names: Sequence[str] = ()) -> Array:
        """A small tensor of floats, which may have further axes of size 1."""
        names = names or [stem + suffix for stem in self.stems(role) for suffix in (".weight", ".bias", "")]
        name = next((name for name in names if name in self.tensors.stored), None)
        if name is None:
            usual = names[0] if role.endswith(("norm", "router")) else names[-1]
            raise ArgumentError(f"there is no tensor {usual}, which the config calls for")
        values = self.tensors.vector(name)
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            require_shape(f"the tensor {name}", values.shape, shape)
        return values.reshape(shape)

    def matrix(self, role: str, outputs: int, inputs: int) -> Matrix:
        return self.stack(role, 1, outputs, inputs)[0]

    def pair(self, roles: tuple[str, str], outputs: tuple[int, int], inputs: int) -> list[Matrix]:
        """Two matrices that may be stored apart, or one above the other."""
        if not self.has(joined := "_and_".join(roles)):
            return [self.matrix(role, size, inputs) for role, size in zip(roles, outputs, strict=True)]
        both = self.matrix(joined, sum(outputs), inputs)
        return [both.rows(range(outputs[0])), both.rows(range(outputs[0], sum(outputs)))]

    def stack(self, role: str, count: int, *shape: int) -> list[Matrix]:
        stack = self.tensors.matrices(self.stem(role))
        if len(stack) == 1 < count and stack[0].shape == (count * shape[0], shape[1]):  # As ik_llama.cpp stores heads.
            return [stack[0].rows(range(at, at + shape[0])) for at in range(0, count * shape[0], shape[0])]
        skipped = len(stack) == count == 1
        require_shape(stack[0].name, (len(stack), *stack[0].shape)[skipped:], (count, *shape)[skipped:])
        return stack

    def has(self, role: str) -> bool:
        return role in self.family.tensors and bool(self.tensors.first_of(self.stems(role)))

    def stem(self, role: str) -> str:
        stems = self.stems(role)
        if stem := self.tensors.first_of(stems):
            return stem
        raise ArgumentError(f"there is no tensor {stems[0]}.weight, which the config calls for")

    def stems(self, role: str) -> list[str]:
        stems = (stem.format(layer=self.layer) for stem in self.family.tensors[role])
        model = "" if self._is_bare else f"model.{self._inner_prefix}"
        return [self._outer_prefix + stem.replace("model.", model, 1) for stem in stems]

    def name(self, role: str) -> str:
        return role if self.layer is None else f"layers.{self.layer}.{role}"

    def format(self, role: str) -> str | None:
        if self.weights is None:
            return None
        if self.weights == "int4" and role in _IN_6_BITS:
            return "int6"
        format = _WITH_8_BITS.get(self.weights, self.weights) if role in _SENSITIVE_ROLES else self.weights
        return without_rotation(format) if role == "embedding" else format  # Its rows are looked up as they are.

    def _plain_format(self, role: str, matrix: Matrix) -> str | None:
        """Without rotation, which would have to span whole rows of inputs, and only if its groups fit."""
        format = self.format(role)
        if format is None or (FORMATS[format].scale and matrix.shape[1] % PADDING):
            return None
        return without_rotation(format)


def require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"{name} is {list(found)}, but the config implies {list(shape)}")
