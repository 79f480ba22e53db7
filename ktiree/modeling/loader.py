"""Finds a checkpoint's tensors by their roles, checks their shapes, and plans how each is packed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import FORMATS, PADDING, formats_of
from ktiree.utils.arguments import require
from ktiree.weights.experts import FoundExperts, find_experts
from ktiree.weights.matrix import Matrix, concatenate_rows
from ktiree.weights.pack import Plan, as_floats, plan_import, require_finite, without_rotation
from ktiree.weights.tensors import Tensors

# The format that replaces the requested one, by a matrix's `min_bits`. Small matrices whose rounding costs the most
# accuracy keep 8 bits. Those that every token reads keep 6, as they gain more from a bit than a few experts do.
_WIDER_FORMATS = {8: {"int4": "int8", "int5": "int8", "int6": "int8", "w4a8": "w8a8"}, 6: {"int4": "int6"}}
_WRAPPED = "language_model."
_MODEL_PREFIXES = (f"model.{_WRAPPED}", "model.text_model.", "backbone.", "")

TensorNames = Mapping[str, str | list[str]]
ExpertShare = dict[int, list[int]]  # The experts of each layer that one rank holds.


@dataclass(frozen=True)
class TensorMap:
    """Says how one file format stores a family's weights.

    Attributes:
        names: For each role, its tensor's name without `.weight`, or a list of alternatives. A name that starts with
            a dot follows the name of its layer.
        rope_interleaved: RoPE pairs neighbouring channels, and not the two halves of a head.
        index_rope_interleaved: The indexer's RoPE does so.
        norms_add_one: A norm multiplies by 1 plus its tensor.
        has_log_decay: A recurrent layer's decay rates are stored as `A_log`, the logarithm of their negatives.
        qkv_by_rank: A fused FP8 projection holds the queries, keys and values of each tensor-parallel rank in turn.
        channel_order: For a vision tower, the channels of a query or key head in the order of its `AxialRope`.
        patch_frames: The frames of a video that a tower's patch embedding takes.
        patch_channels_last: That embedding takes each pixel's colours together.
    """

    names: TensorNames = field(default_factory=dict)
    layer_prefix: str = "model.layers."
    rope_interleaved: bool = False
    index_rope_interleaved: bool = False
    norms_add_one: bool = False
    has_log_decay: bool = True
    qkv_by_rank: bool = False
    channel_order: tuple[int, ...] = ()
    patch_frames: int = 1
    patch_channels_last: bool = False


class WeightLoader:
    """Collects a model's parameters. Methods name one by its role in the current `layer`, such as "query".

    Attributes:
        vectors: The norm weights, biases and other small tensors that have been added, by their names in the model.
        plans: How each matrix that has been added will be packed.
        first_layer: The `layer` that the file numbers 0. Some files number a draft head's layers apart.
        missing_for_images: The tensors that the file lacks, and that the text layers need only for images.
    """

    def __init__(
        self,
        tensors: Tensors,
        tensor_map: TensorMap,
        sizes: tuple[int, int, int],
        weights: str | None,
        execution: ExecutionContext,
        expert_share: ExpertShare | None,
    ) -> None:
        self.tensors, self.map, self.execution, self.expert_share = tensors, tensor_map, execution, expert_share
        self.hidden_size, self.residual_width, self.vocab_size = sizes
        self.expert_format, self.dense_format = formats_of(weights)
        self.layer: int | None = None
        self.first_layer = 0
        self.missing_for_images: list[str] = []
        self.vectors: dict[str, Array] = {}
        self.plans: dict[str, Plan] = {}
        # A multimodal checkpoint has its text model at one of two depths, and some checkpoints leave out "model.".
        self._outer_prefix = _WRAPPED if any(name.startswith(_WRAPPED) for name in tensors.stored) else ""
        present = (
            each for each in _MODEL_PREFIXES if any(name.startswith(f"{each}layers.") for name in tensors.stored)
        )
        self._model_prefix = next(present, "model.")
        self._mtp_prefix = next((name.partition("mtp.")[0] for name in tensors.stored if ".mtp." in name), "")

    def add(self, role: str, matrix: Matrix, *, min_bits: int = 0) -> None:
        self.plans[self.name(role)] = plan_import([matrix], (), self.format(min_bits))

    def add_linear(self, role: str, outputs: int, inputs: int, *, bias: bool = False, min_bits: int = 0) -> None:
        if bias:
            self.add_bias(role, outputs)
        self.add(role, self.matrix(role, outputs, inputs), min_bits=min_bits)

    def add_stack(self, role: str, stack: list[Matrix], *, min_bits: int) -> None:
        """Adds the diagonal blocks of a matrix, such as one for each head."""
        if stack[0].columns is not None:
            stack = [as_floats(matrix, self.execution) for matrix in stack]
        self.plans[self.name(role)] = plan_import(stack, (len(stack),), self.unrotated_format(stack[0], min_bits))

    def add_bias(self, role: str, size: int) -> None:
        self.add_values(f"{role}_bias", self.values(role, size, names=[f"{self.stem(role)}.bias"]))

    def add_norm(self, role: str, size: int, order: Array | None = None) -> None:
        values = self.values(role, size)[slice(None) if order is None else order]
        self.add_values(role, values + 1 if self.map.norms_add_one else values)

    def add_vector(self, role: str, size: int) -> None:
        self.add_values(role, self.values(role, size))

    def add_values(self, role: str, values: Array) -> None:
        self.vectors[self.name(role)] = np.ascontiguousarray(values, np.float32).reshape(-1)

    def add_integers(self, role: str, shape: tuple[int, ...], allowed: range) -> Array | None:
        """Adds a table of integers and returns it, or returns None if only the file's header has been downloaded."""
        names = [stem + suffix for stem in self.stems(role) for suffix in ("", ".weight")]
        name = next((name for name in names if name in self.tensors.stored or name in self.tensors.lists), None)
        if name is None:
            raise ArgumentError(f"there is no {names[0]}, which the config calls for")
        values = self.tensors.integers(name)
        require_shape(name, values.shape, shape)
        self.vectors[self.name(role)] = values.reshape(-1).view(np.float32)
        if name in self.tensors.stored and self.tensors.stored[name].is_blank:
            return None
        if int(values.min()) not in allowed or int(values.max()) not in allowed:
            raise ArgumentError(f"{name} must hold numbers from {allowed.start:,} to {allowed.stop - 1:,}")
        return values

    def dequantized(self, role: str, outputs: int, inputs: int) -> Array:
        """Reads a small matrix as float32, even if the file has quantized it."""
        matrix = self.matrix(role, outputs, inputs)
        values, _ = (as_floats(matrix, self.execution) if matrix.layout.scale else matrix).open()(slice(0, outputs))
        require_finite(matrix.name, values)
        return values.astype(np.float32)

    def values(self, role: str, *shape: int, names: Sequence[str] = ()) -> Array:
        """Reads a small tensor of floats, which may have further axes of size 1."""
        name, values = self._floats(role, names)
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            require_shape(f"the tensor {name}", values.shape, shape)
        return values.reshape(shape)

    def decay_rates(self, heads: int) -> Array:
        """Reads the negative rates by which a recurrent layer's heads forget."""
        rates = self.values("decay_rate", heads)
        return -np.exp(np.minimum(rates, 80)) if self.map.has_log_decay else rates

    def reshaped(self, role: str, *shape: int) -> Array:
        """Reads a small tensor of floats, whose axes a file may have joined or split."""
        name, values = self._floats(role, ())
        if values.size != math.prod(shape):
            require_shape(f"the tensor {name}", values.shape, shape)
        return values.reshape(shape)

    def _floats(self, role: str, names: Sequence[str]) -> tuple[str, Array]:
        names = names or [stem + suffix for stem in self.stems(role) for suffix in (".weight", ".bias", "")]
        name = next((name for name in names if name in self.tensors.stored), None)
        if name is None:
            usual = names[0] if role.endswith(("norm", "router")) else names[-1]
            raise ArgumentError(f"there is no tensor {usual}, which the config calls for")
        return name, self.tensors.vector(name)

    def flatten(self, role: str) -> None:
        """Has a convolution's weight read as a matrix."""
        if (tensor := self.tensors.stored.get(name := f"{self.stem(role)}.weight")) and len(tensor.shape) == 4:
            self.tensors.stored[name] = dataclasses.replace(
                tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:]))
            )

    def matrix(self, role: str, outputs: int, inputs: int) -> Matrix:
        return self.stack(role, 1, outputs, inputs)[0]

    def pair(self, roles: tuple[str, str], outputs: tuple[int, int], inputs: int) -> list[Matrix]:
        """Finds two matrices that are stored separately, or fused under the role `<first>_and_<second>`."""
        if not self.has(fused := "_and_".join(roles)):
            return [self.matrix(role, size, inputs) for role, size in zip(roles, outputs, strict=True)]
        both = self.matrix(fused, sum(outputs), inputs)
        return [both.rows(range(outputs[0])), both.rows(range(outputs[0], sum(outputs)))]

    def part_of_qkv(self, role: str, rows: range, outputs: int, *, has_bias: bool) -> tuple[Matrix, Array | None]:
        """Finds a matrix and its bias. Each is stored alone, or as `rows` of a fused one with so many `outputs`."""
        fused = self.stems("query_key_value")[0] if self.has("query_key_value") else None
        own, bias = self.stems(role)[0], None
        if has_bias and fused and f"{fused}.bias" in self.tensors.stored:
            bias = self.values(role, outputs, names=[f"{fused}.bias"])[rows.start : rows.stop]
            self.tensors.used.add(f"{own}.bias")
        elif has_bias:
            bias = self.values(role, len(rows), names=[f"{own}.bias"])
        if not fused:
            return self.matrix(role, len(rows), self.hidden_size), bias
        self.tensors.ignore_duplicates(own)
        if self.map.qkv_by_rank and (ranks := self.tensors.by_rank(fused)):
            require_shape(
                ranks[0].name, (len(ranks) * ranks[0].shape[0], ranks[0].shape[1]), (outputs, self.hidden_size)
            )
            share = range(rows.start // len(ranks), rows.stop // len(ranks))
            require(
                len(share) * len(ranks) == len(rows), f"{len(ranks)} ranks cannot share the heads of {ranks[0].name}"
            )
            return concatenate_rows([rank.rows(share) for rank in ranks]), bias
        return self.matrix("query_key_value", outputs, self.hidden_size).rows(rows), bias

    def stack(self, role: str, count: int, *shape: int) -> list[Matrix]:
        stack = self.tensors.matrices(self.stem(role))
        if len(stack) == 1 < count and stack[0].shape == (count * shape[0], shape[1]):  # As ik_llama.cpp stores heads.
            return [stack[0].rows(range(at, at + shape[0])) for at in range(0, count * shape[0], shape[0])]
        skipped = len(stack) == count == 1
        require_shape(stack[0].name, (len(stack), *stack[0].shape)[skipped:], (count, *shape)[skipped:])
        return stack

    def table(self, role: str, inputs: int) -> Matrix:
        """Finds a matrix of any number of rows, which may be stored in several parts, with one scale for all."""
        stem, stored = self.stems(role)[0], self.tensors.stored
        numbered = (f"{stem}.shard_{index}" for index in itertools.count())
        stems = list(itertools.takewhile(lambda part: f"{part}.weight" in stored, numbered))
        if stems and (scale := f"{stem}.weight_scale") in stored:
            stored |= {f"{part}.weight_scale": stored[scale] for part in stems}
            self.tensors.used.add(scale)
        parts = [matrix for each in stems or [self.stem(role)] for matrix in self.tensors.matrices(each)]
        require_shape(parts[0].name, parts[0].shape, (parts[0].shape[0], inputs))
        return concatenate_rows(parts)

    def experts(self, count: int, shape: tuple[int, int], *, has_gate: bool, has_biases: bool) -> FoundExperts:
        """Finds the layer's routed experts, or this rank's share of them. `shape` is that of an up projection."""
        assert self.layer is not None
        stem = self.stems("experts")[0] if "experts" in self.map.names else self.layer_stem
        found = find_experts(
            self.tensors, self.layer, count, with_biases=has_biases, layer_stem=stem, has_gate=has_gate
        )
        require_shape(found.matrices[0][0].name, found.matrices[0][0].shape, shape)
        require(
            found.biases or not has_biases, f"layer {self.layer}'s experts lack the biases that the config calls for"
        )
        return found if self.expert_share is None else found.only(self.expert_share[self.layer])

    def has(self, role: str) -> bool:
        return role in self.map.names and bool(self.tensors.find_stem(self.stems(role)))

    def stem(self, role: str) -> str:
        """Returns the name, without its suffix, under which the checkpoint holds a role's matrix."""
        stems = self.stems(role)
        if stem := self.tensors.find_stem(stems):
            return stem
        raise ArgumentError(f"there is no tensor {stems[0]}.weight, which the config calls for")

    def stems(self, role: str) -> list[str]:
        if (names := self.map.names.get(role)) is None:
            raise ArgumentError(f"the family names no tensor for the role {role!r}")
        listed = [names] if isinstance(names, str) else names
        return [self.layer_stem + name if name[0] == "." else self.in_file(name) for name in listed]

    @property
    def layer_stem(self) -> str:
        """Returns what the names of the current layer's tensors begin with, up to the dot."""
        return self.in_file(f"{self.map.layer_prefix}{(self.layer or 0) - self.first_layer}")

    def in_file(self, name: str) -> str:
        if name.startswith("mtp."):
            return self._mtp_prefix + name
        return self._outer_prefix + name.replace("model.", self._model_prefix, 1)

    def name(self, role: str) -> str:
        return role if self.layer is None else f"layers.{self.layer}.{role}"

    def format(self, min_bits: int) -> str | None:
        return self.dense_format and _WIDER_FORMATS.get(min_bits, {}).get(self.dense_format, self.dense_format)

    def unrotated_format(self, matrix: Matrix, min_bits: int) -> str | None:
        """Returns a format without rotation, which would have to span whole rows, or None if its groups do not fit."""
        format = self.format(min_bits)
        if format is None or (FORMATS[format].scale and matrix.shape[1] % PADDING):
            return None
        return without_rotation(format)


def require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"{name} is {list(found)}, but the config implies {list(shape)}")


def in_each_head(channels: Array, num_heads: int, head_dim: int) -> Array:
    """Returns the rows of a projection that hold these channels of every head."""
    return np.asarray(head_dim * np.arange(num_heads)[:, None] + channels).reshape(-1)
