"""Loads a model's weights, and multiplies by them with the kernels that suit their formats."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ktiree.compiler import templates
from ktiree.modeling.builder import Builder, Operand
from ktiree.modeling.contents import NGRAM_TABLE, Contents
from ktiree.modeling.mixer_specs import CompressedAttention, GroupedAttention
from ktiree.modeling.mlir import Encoded, Type, Value, tensor
from ktiree.modeling.spec import Mlp, ModelSpec, SigmoidRouter, SoftmaxRouter
from ktiree.tables.layouts import PADDING
from ktiree.tables.targets import Target
from ktiree.weights.packing import Packing


class MatmulBuilder(Builder):
    """A builder that knows a model's weights. Methods name one by its role in the current layer, such as "query"."""

    def __init__(self, contents: Contents, target: Target, *, sparse: bool) -> None:
        self.target, self._contents, self._prefix = target, contents, ""
        self.hidden = contents.model.hidden
        lookups = {"embed": "embedding", "ngram_rows": NGRAM_TABLE}
        networks = [each for layer in contents.model.layers for each in layer.networks]
        self._has_biases = any(each.biases for each in networks)
        kernels = templates.render(
            "model_kernels",
            target,
            {packing.layout for packing in contents.packings.values()},
            activations={each.activation.function for each in networks},
            has_biases=self._has_biases,
            lookups={key: contents.packings[name].layout for key, name in lookups.items() if name in contents.packings},
            sparse=sparse,
            **_optional_kernels(contents.model),
        )
        super().__init__(kernels, contents.entry_spans)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        """Within `with`, roles name this layer's weights. Equal layers share their code."""
        self._prefix = f"layers.{index}."
        with self.block():
            yield
        self._prefix = ""

    def has(self, role: str) -> bool:
        return self._prefix + role in self._contents.packings

    def vector(self, role: str) -> Value:
        name = self._prefix + role
        return self.parameter(name, tensor("f32", self._contents.vectors[name]))

    def integers(self, role: str) -> Value:
        name = self._prefix + role
        return self.parameter(name, tensor("i64", self._contents.vectors[name] // 2))

    def on_disk_types(self) -> dict[str, Type]:
        """The types of the arguments that stay on disk, with all their sizes."""
        arrays = self._contents.packings[NGRAM_TABLE].arrays if self._contents.on_disk else {}
        return {f"ngram_{name}": tensor(f"i{8 * dtype.itemsize}", *shape) for name, (shape, dtype) in arrays.items()}

    def also_encoded(self, x: Value, reader: str) -> Value:
        """`x` with its encoding for a weight attached, which all weights of that format then share."""
        words = self.words_for(reader)
        if not words:
            return x
        return dataclasses.replace(x, encoded=Encoded(self._encoded_for(x, self._packing(reader)), words))

    def linear(self, x: Value, role: str, *, reader: str | None = None) -> Value:
        """`x` times a weight, plus its bias if it has one. The matrices of a stack take equal shares of the columns."""
        packing, has_bias = self._packing(role), f"{self._prefix}{role}_bias" in self._contents.vectors
        *stack, outputs, inputs = packing.shape
        parts = math.prod(stack)
        if not self._is_tiled(packing):
            product = self._linear_by_head(x, role) if stack else self._whole_linear(x, role)
        else:
            operands = self._encoded_for(x, packing), *self._weight("w", role).values(), parts, inputs, outputs
            if not has_bias and outputs % PADDING == 0 and (words := self.words_for(reader)):
                return only_encoded(self.apply("multiply_and_encode", *operands, words), words)
            product = self.apply("multiply", *operands)
        if has_bias:
            product = self.apply("add_bias", product, self.vector(f"{role}_bias"))
        return self.with_shape(product, None, parts * outputs)

    def mlp(self, x: Value, spec: Mlp, prefix: str = "") -> Value:
        """The network of the roles gate, up and down after `prefix`."""
        hidden, ffn, inputs = self.hidden, self._ffn(spec, prefix), input_roles(spec, prefix)
        if encoded := self._encoded_for_all(x, inputs):
            y = self.apply("encoded_mlp", encoded, 0, hidden, **ffn)
        else:
            y = self.apply("mlp", self._reordered(x, self._single_expert(x), inputs), **ffn)
        if spec.biases:
            y = self.apply("add_bias", y, self.vector(f"{prefix}down_bias"))
        return self.with_shape(y, None, hidden)

    def words_for(self, reader: str | None) -> int | None:
        """The encoding in which a weight can be given rows of whole groups, with no other form beside it."""
        if reader is None or not self._is_tiled(packing := self._packing(reader)) or packing.layout.is_rotated:
            return None
        return templates.encoded_words(packing.layout, self.target)

    def _usual_words(self, inputs: int) -> int:
        """The encoding that most weights with so many inputs take. A fused norm makes only that one."""
        packings = self._contents.packings
        layout = packings["layers.0.output"].layout
        if any(each.layout.is_rotated and each.shape[-1] == inputs for each in packings.values()):
            return templates.SUPERBLOCK_WORDS
        return templates.group_words(self.target) if layout.is_rotated else templates.encoded_words(layout, self.target)

    def _is_tiled(self, packing: Packing) -> bool:
        """Whether `multiply` can take the weight. The matrices of a stack must begin and end at whole groups."""
        *stack, outputs, inputs = packing.shape
        return self.target.tuned and not packing.reordered and not (stack and (outputs % PADDING or inputs % PADDING))

    def _whole_linear(self, x: Value, role: str) -> Value:
        rows = self._reordered(x, self._single_expert(x), [role])
        return self.apply("dense_linear", rows, **self._weight("w", role), N=self._packing(role).shape[0])

    def _linear_by_head(self, x: Value, role: str) -> Value:
        """As a routed matmul, with a head for each expert."""
        count, outputs, inputs = self._packing(role).shape
        rows = self.apply("join_outer_axes", self.apply("swap_outer_axes", self.apply("split_heads", x, count, inputs)))
        ids = self.apply("equal_shares", self.size(rows, 0), count)
        product = self.with_shape(self.apply("linear", rows, ids, **self._weight("w", role), N=outputs), None, outputs)
        product = self.apply("split_outer_axis", product, count, self.size(x, 0))
        return self.apply("join_heads", self.apply("swap_outer_axes", product))

    def _ffn(self, spec: Mlp, prefix: str = "") -> dict[str, Operand]:
        """The operands by which kernels take a network, or a layer's experts."""
        roles = dict(zip(("gate", "up", "down"), [*input_roles(spec, prefix), f"{prefix}down"], strict=True))
        operands: dict[str, Operand] = {**spec.activation.operands, "intermediate": spec.intermediate}
        operands["reordered"] = int(self._packing(roles["up"]).reordered)
        for name, role in roles.items():
            operands |= self._weight(name, role)
            if self._has_biases:
                operands |= {f"{name}_bias": self._bias_rows(role if spec.biases else None), "is_biased": spec.biases}
        return operands

    def _bias_rows(self, role: str | None) -> Value:
        """A row for each matrix of a role, or a single zero."""
        if role is None:
            return self.constant([0.0], tensor("f32", 1, 1))
        *stack, outputs, _ = self._packing(role).shape
        return self.parameter(f"{self._prefix}{role}_bias", tensor("f32", math.prod(stack), outputs))

    def _encoded_for_all(self, x: Value, roles: Sequence[str]) -> Value | None:
        if x.encoded and all(self._takes(self._packing(role), x.encoded.words) for role in roles):
            return x.encoded.rows
        return None

    def _encoded_for(self, x: Value, packing: Packing) -> Value:
        """`x` in the form that a weight's microkernel reads."""
        if x.encoded and self._takes(packing, x.encoded.words):
            return x.encoded.rows
        if (columns := x.shape[1]) and columns % PADDING == 0 and self._takes(packing, templates.F32_WORDS):
            return self.apply("as_encoded", x, columns)
        return self.call("encode", x, 0, packing.layout.id, packing.layout.id)[0]

    def _takes(self, packing: Packing, words: int) -> bool:
        return not packing.reordered and templates.encoded_words(packing.layout, self.target) == words

    def _single_expert(self, x: Value) -> Value:
        return self.apply("single_expert", self.size(x, 0))

    def _reordered(self, x: Value, ids: Value, roles: Sequence[str]) -> Value:
        """For act-order weights: a copy of `x` for each, with the channels in its order."""
        if not self._packing(roles[0]).reordered:
            return x
        orders = [self._array(role, "columns") for role in roles]
        return self.apply("reorder", x, ids, orders[0], orders[-1], len(orders))

    def _weight(self, name: str, role: str) -> dict[str, Operand]:
        """The three operands by which kernels take a packed weight that they call `name`."""
        arrays: dict[str, Operand] = {f"{name}_{array}": self._array(role, array) for array in ("codes", "scales")}
        return arrays | {f"{name}_layout": self._packing(role).layout.id}

    def _array(self, role: str, array: str) -> Value:
        shape, dtype = self._packing(role).arrays[array]
        return self.parameter(f"{self._prefix}{role}.{array}", tensor(f"i{8 * dtype.itemsize}", *shape))

    def _packing(self, role: str) -> Packing:
        return self._contents.packings[self._prefix + role]


def _optional_kernels(model: ModelSpec) -> dict[str, Any]:
    """What `model_kernels.mlir` leaves out unless a model needs it."""
    grouped = [layer.mixer for layer in model.layers if isinstance(layer.mixer, GroupedAttention)]
    routers = [ffn.router for ffn in model.routed_layers.values()]
    has_ngrams = any(layer.ngrams for layer in model.layers)
    pooled_parts = {"index", "entries"}.intersection(part for _, part in model.state_parts)
    files = {
        "tiled/delta_net.mlir": model.recurrent_layers or has_ngrams,
        "tiled/gate.mlir": model.recurrent_layers or any(each.gates_output for each in grouped),
        "tiled/entries.mlir": any(shape.pool for shape in model.cache_groups),
        "tiled/indexer.mlir": model.indexer,
        "tiled/pooling.mlir": pooled_parts,
        "tiled/compressed.mlir": any(isinstance(layer.mixer, CompressedAttention) for layer in model.layers),
        "tiled/streams.mlir": model.streams,
        "tiled/ngrams.mlir": has_ngrams,
    }
    return {
        "optional_files": [file for file, is_needed in files.items() if is_needed],
        "route_score": next((each.score for each in routers if isinstance(each, SigmoidRouter)), "sigmoid"),
        "has_sinks": any(each.sinks for each in grouped),
        "has_router_bias": any(isinstance(each, SoftmaxRouter) and each.bias for each in routers),
    }


def input_roles(spec: Mlp, prefix: str = "") -> list[str]:
    """The weights that kernels take as gate and as up."""
    return [prefix + ("gate" if spec.activation.gated else "up"), f"{prefix}up"]


def only_encoded(rows: Value, words: int) -> Value:
    """A result that exists in no other form, and so can only go to the weight that it was made for."""
    return dataclasses.replace(rows, encoded=Encoded(rows, words))
