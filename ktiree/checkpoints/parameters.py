"""Finds a model's parameters in its checkpoint, and plans how each is packed."""

import re
from collections.abc import Sequence

import numpy as np

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.experts import find_experts, plan_gated
from ktiree.errors import ArgumentError
from ktiree.layouts import FORMATS, PADDING
from ktiree.modeling.contents import Contents
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, as_floats, plan_as, plan_import, warn_of_widening

# In an int4 model these keep 8 bits: they are a small part of it, and rounding them costs the most accuracy.
_SENSITIVE_ROLES = {"embedding", "head", "key", "value", "latent", "rotary_key"}
_GATED_ROLES = ("gate", "up", "down")
_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
# What is derived from the config, or only says how to quantize activations.
_HARMLESS = re.compile(r"\.(inv_freq|(input|output|activation|[qkv]|kv|prob)_(scale|zero_point)(_ub)?)$")

Share = dict[int, list[int]]  # The experts of each layer that one rank holds.


class Parameters:
    """Checks that a checkpoint is complete and fits its config. It reads only the vectors."""

    def __init__(
        self, checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: Share | None
    ) -> None:
        self._weights, self._execution, self._share = weights, execution, share
        self._model, self._family = checkpoint.describe()
        self._tensors = checkpoint.tensors()
        self._layer: int | None = None
        self.vectors: dict[str, Array] = {}
        self.plans: dict[str, Plan] = {}
        with checkpoint.blamed():
            self._add_model()
            self._refuse_other_tensors()
        packings = {name: plan.packing for name, plan in self.plans.items()}
        self.contents = Contents(self._model, packings, {name: len(values) for name, values in self.vectors.items()})
        warn_of_widening(self.plans.values())

    def _add_model(self) -> None:
        model, hidden = self._model, self._model.hidden
        self._add("embedding", self._matrix("embedding", model.vocabulary, hidden))
        if self.plans["embedding"].packing.reordered:  # Its rows are looked up as they are packed.
            self.plans["embedding"] = plan_as(self.plans["embedding"].matrices, (), "f16")
        for layer in range(model.layers):
            self._layer = layer
            self._add_vector("attention_norm", hidden)
            if model.latent_rank:
                self._add_latent_attention()
            else:
                self._add_attention()
            self._add_projection(
                "output", hidden, model.query_heads * (model.value_dim or model.head_dim), model.output_bias
            )
            self._add_vector("ffn_norm", hidden)
            if layer in model.dense_layers:
                self._add_mlp("", model.intermediate)
            else:
                self._add_experts(layer)
        self._layer = None
        self._add_vector("final_norm", hidden)
        if not model.tied_embedding:
            self._add("head", self._matrix("head", model.vocabulary, hidden))

    def _add_attention(self) -> None:
        model, size = self._model, self._model.head_dim
        # The kernels pair channel i with i + size / 2. Those that do not rotate end each half, and stand still.
        still = np.arange(model.rotary_dim, size).reshape(2, -1)
        channels = np.concatenate([self._rotary_order().reshape(2, -1), still], axis=1).reshape(-1)
        for role, heads in [("query", model.query_heads), ("key", model.kv_heads)]:
            order = _of_each_head(channels, heads, size)
            self._add_projection(role, heads * size, model.hidden, model.input_biases, order)
            if model.head_norms or model.row_norms:
                norm_order = channels if model.head_norms else order
                self._add_vector(f"{role}_norm", len(norm_order), norm_order)
        self._add_projection("value", model.kv_heads * size, model.hidden, model.input_biases)

    def _add_latent_attention(self) -> None:
        model, heads, rank = self._model, self._model.query_heads, self._model.latent_rank
        size, plain = model.head_dim, model.head_dim - model.rotary_dim
        if model.query_rank:
            self._add_projection("query_latent", model.query_rank, model.hidden)
            self._add_vector("query_latent_norm", model.query_rank)
        query = self._matrix("query", heads * size, model.query_rank or model.hidden)
        self._add("query", query.rows(_of_each_head(np.arange(plain), heads, size)))
        self._add("rotary_query", query.rows(_of_each_head(plain + self._rotary_order(), heads, size)))
        latent = self._matrix("latent", rank + model.rotary_dim, model.hidden)
        self._add("latent", latent.rows(range(rank)))
        self._add("rotary_key", latent.rows(rank + self._rotary_order()))
        self._add_vector("latent_norm", rank)

        # Keys and values are never expanded. Each head's key matrix, transposed, takes its query to the latents.
        if self._tensors.first_of(self._stems("key_value")) or not self._tensors.first_of(self._stems("key")):
            both = self._matrix("key_value", heads * (step := plain + model.value_dim), rank)
            starts = range(0, heads * step, step)
            keys = [as_floats(both.rows(range(at, at + plain)), self._execution, transposed=True) for at in starts]
            values = [both.rows(range(at + plain, at + step)) for at in starts]
        else:
            keys, values = self._stack("key", heads, rank, plain), self._stack("value", heads, model.value_dim, rank)
        for role, stack in [("key", keys), ("value", values)]:
            if stack[0].columns is not None:
                stack = [as_floats(matrix, self._execution) for matrix in stack]
            format = self._format(role)
            if format and FORMATS[format].scale and stack[0].shape[1] % PADDING:
                format = None
            self.plans[self._name(role)] = plan_import(stack, (heads,), format)

    def _add_experts(self, layer: int) -> None:
        model = self._model
        # Rounding a score can change which experts run.
        self.plans[self._name("router")] = plan_as([self._matrix("router", model.experts, model.hidden)], (), "f32")
        if model.sigmoid_routes:
            self._add_vector("route_bias", model.experts)
        stacks = find_experts(self._tensors, layer, model.experts)
        _require_shape(stacks[0][0].name, stacks[0][0].shape, (model.expert_intermediate, model.hidden))
        if self._share is not None:
            stacks = [[stack[expert] for expert in self._share[layer]] for stack in stacks]
        self._add_gated("", stacks, (len(stacks[0]),))
        if model.shared_intermediate:
            self._add_mlp("shared_", model.shared_intermediate)
            if model.gates_shared:
                self._add_vector("shared_router", model.hidden)

    def _add_mlp(self, prefix: str, intermediate: int) -> None:
        shapes = [(intermediate, self._model.hidden)] * 2 + [(self._model.hidden, intermediate)]
        self._add_gated(
            prefix,
            [[self._matrix(prefix + role, *shape)] for role, shape in zip(_GATED_ROLES, shapes, strict=True)],
            (),
        )

    def _add_gated(self, prefix: str, stacks: Sequence[Sequence[Matrix]], stack: tuple[int, ...]) -> None:
        for role, plan in zip(_GATED_ROLES, plan_gated(stacks, stack, self._weights), strict=True):
            self.plans[self._name(prefix + role)] = plan

    def _add_projection(
        self, role: str, outputs: int, inputs: int, biased: bool = False, order: Array | None = None
    ) -> None:
        if biased:
            self._add_vector(f"{role}_bias", outputs, order, [f"{self._stem(role)}.bias"])
        matrix = self._matrix(role, outputs, inputs)
        self._add(role, matrix if order is None or (np.diff(order) == 1).all() else matrix.rows(order))

    def _add(self, role: str, matrix: Matrix) -> None:
        self.plans[self._name(role)] = plan_import([matrix], (), self._format(role))

    def _add_vector(self, role: str, size: int, order: Array | None = None, names: Sequence[str] = ()) -> None:
        names = names or [stem + suffix for stem in self._stems(role) for suffix in (".weight", ".bias", "")]
        name = next((name for name in names if name in self._tensors.stored), None)
        if name is None:
            raise ArgumentError(
                f"there is no tensor {names[-1] if role == 'route_bias' else names[0]}, which the config calls for"
            )
        values = self._tensors.vector(name)
        _require_shape(f"the tensor {name}", values.shape[values.shape == (1, size) :], (size,))
        self.vectors[self._name(role)] = values.reshape(size)[slice(None) if order is None else order]

    def _matrix(self, role: str, outputs: int, inputs: int) -> Matrix:
        return self._stack(role, 1, outputs, inputs)[0]

    def _stack(self, role: str, count: int, *shape: int) -> list[Matrix]:
        stack = self._tensors.matrices(self._stem(role))
        skipped = len(stack) == count == 1
        _require_shape(stack[0].name, (len(stack), *stack[0].shape)[skipped:], (count, *shape)[skipped:])
        return stack

    def _stem(self, role: str) -> str:
        stems = self._stems(role)
        if role == "embedding" and self._model.tied_embedding:
            stems += self._stems("head")  # Either of two tied tensors may be the one saved.
        if stem := self._tensors.first_of(stems):
            return stem
        raise ArgumentError(f"there is no tensor {stems[0]}.weight, which the config calls for")

    def _stems(self, role: str) -> list[str]:
        return [stem.format(layer=self._layer) for stem in self._family.tensors[role]]

    def _name(self, role: str) -> str:
        return role if self._layer is None else f"layers.{self._layer}.{role}"

    def _format(self, role: str) -> str | None:
        return "int8" if self._weights == "int4" and role in _SENSITIVE_ROLES else self._weights

    def _rotary_order(self) -> Array:
        """The first channel of each rotary pair, and then the second of each."""
        channels = np.arange(self._model.rotary_dim)
        return channels.reshape(-1, 2).T.reshape(-1) if self._family.interleaves_rope else channels

    def _refuse_other_tensors(self) -> None:
        # Layers past the last are for speculation, and other heads than the language model's are not run.
        for name in sorted(self._tensors.stored.keys() - self._tensors.used):
            matters = int(match[1]) < self._model.layers if (match := _LAYER.search(name)) else "norm" in name
            if matters and not _HARMLESS.search(name):
                raise ArgumentError(
                    f"the tensor {name} belongs to a feature that ktiree lacks, or that the config leaves out"
                )


def _of_each_head(channels: Array, heads: int, size: int) -> Array:
    return np.asarray(size * np.arange(heads)[:, None] + channels).reshape(-1)


def _require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"{name} is {list(found)}, but the config implies {list(shape)}")
