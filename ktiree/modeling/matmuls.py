"""Reads a model's weights, and multiplies by them with the kernels that suit their formats."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

from ktiree.modeling.builder import Builder, Operand
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.mlir import Quantized, Value, tensor
from ktiree.modeling.parameters import NGRAM_TABLE, Parameters
from ktiree.tables import encodings
from ktiree.tables.layouts import PADDING, Layout
from ktiree.tables.targets import Target
from ktiree.weights.packing import Packing


class MatmulBuilder(Builder):
    """A builder that knows a model's weights. Methods name one by its role in the current layer, such as "query".

    A `consumer` is the role of the weight that a result will be multiplied by. A kernel that knows it can quantize
    its result for that weight, which saves a dispatch.
    """

    def __init__(self, parameters: Parameters, hidden_size: int, kernels: Kernels, target: Target) -> None:
        self.hidden_size, self.target = hidden_size, target
        self.layer_index, self._prefix, self._parameters = 0, "", parameters
        super().__init__(kernels.render(parameters, target), parameters.entry_spans)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        """Within `with`, roles name this layer's weights. Equal layers share their code."""
        self.layer_index, self._prefix = index, f"layers.{index}."
        with self.outlined():
            yield
        self._prefix = ""

    @contextlib.contextmanager
    def resized(self, hidden_size: int) -> Iterator[None]:
        """Within `with`, blocks have another hidden size, as those of a draft head may."""
        own, self.hidden_size = self.hidden_size, hidden_size
        yield
        self.hidden_size = own

    def has(self, role: str) -> bool:
        return self._prefix + role in self._parameters.packings

    def packing(self, role: str) -> Packing:
        return self._parameters.packings[self._prefix + role]

    def vector(self, role: str, *shape: int) -> Value:
        return self.parameter(self._prefix + role, tensor("f32", *shape or [self.vector_length(role)]))

    def vector_length(self, role: str) -> int:
        return self._parameters.vectors[self._prefix + role]

    def unused(self, rank: int = 1, element: str = "f32") -> Value:
        """Returns a constant for an optional operand that a kernel will not read."""
        # IREE would fill in a constant of equal values on every call.
        return self.constant([0, 1], tensor(element, *[1] * (rank - 1), 2))

    def integers(self, role: str) -> Value:
        return self.parameter(self._prefix + role, tensor("i64", self.vector_length(role) // 2))

    def weight(self, role: str, name: str = "w") -> dict[str, Operand]:
        """Returns the three operands by which kernels take a packed weight that they call `name`."""
        arrays: dict[str, Operand] = {f"{name}_{array}": self._array(role, array) for array in ("codes", "scales")}
        return arrays | {f"{name}_layout": self.packing(role).layout.id}

    def on_disk_layout(self) -> Layout:
        return self._parameters.packings[NGRAM_TABLE].layout

    def weight_shards(self) -> Value:
        """Returns the number of shards by which the routed experts are arranged in memory."""
        with self.prologue():
            return self.apply("weight_shards")

    def read_ahead(self, ids: Value, gate: str, up: str) -> Value:
        """Returns the same expert ids, after those experts have been requested from the disk if the model is paged."""
        with self.prologue():
            is_paged = self.apply("is_paged")
        weights = self.weight(gate, "gate") | self.weight(up, "up") | self.weight("down", "down")
        return self.apply("read_ahead", ids, **weights, is_paged=is_paged)

    def linear(self, x: Value, role: str, *, consumer: str | None = None) -> Value:
        """Multiplies `x` by a weight, and adds its bias if it has one. Each matrix of a stack takes its own columns."""
        has_bias = f"{self._prefix}{role}_bias" in self._parameters.vectors
        *stack, outputs, inputs = self.packing(role).shape
        count = math.prod(stack)
        if not self.is_tiled(role):
            product = self._linear_by_head(x, role) if stack else self._whole_linear(x, role)
        else:
            operands = *self.matmul_operands(x, role), count, inputs, outputs
            if not has_bias and outputs % PADDING == 0 and (words := self.words_for(consumer)):
                return only_quantized(self.apply("multiply_and_encode", *operands, words), words)
            product = self.apply("multiply", *operands)
        if has_bias:
            product = self.apply("add_bias", product, self.vector(f"{role}_bias"))
        return self.with_shape(product, None, count * outputs)

    def linear_by_groups(self, x: Value, role: str, groups: Value) -> Value:
        """Multiplies `x` by only the listed groups of 32 rows of a weight. Rows beyond the last give -infinity."""
        if not self.is_tiled(role):
            return self.apply("pick_groups", self.linear(x, role), groups)
        operands = self._quantize_for(x, role), *self.weight(role).values()
        return self.apply("multiply_groups", *operands, self.packing(role).shape[0], groups)

    def matmul_operands(self, x: Value, role: str) -> list[Operand]:
        """Returns the first operands of the kernel `multiply`: the encoded rows, their format, and the weight."""
        return [self._quantize_for(x, role), self._words(role), *self.weight(role).values()]

    def with_quantized(self, x: Value, consumer: str) -> Value:
        """Attaches the quantized form of `x` for a weight, which all weights of the same format then share."""
        words = self.words_for(consumer)
        return dataclasses.replace(x, quantized=Quantized(self._quantize_for(x, consumer), words)) if words else x

    def quantized_for_all(self, x: Value, roles: Sequence[str]) -> Value | None:
        """Returns the quantized form that `x` has already, if all of these weights can take it."""
        if x.quantized and all(self._takes(role, x.quantized.words) for role in roles):
            return x.quantized.rows
        return None

    def words_for(self, consumer: str | None) -> int | None:
        """Returns the activation format of a weight, in words per group, if another kernel can write that format."""
        if consumer is None or not self.is_tiled(consumer) or self.packing(consumer).layout.is_rotated:
            return None
        return self._words(consumer)

    def is_tiled(self, role: str) -> bool:
        """Tells whether `multiply` can take the weight. The matrices of a stack must begin and end at whole groups."""
        packing = self.packing(role)
        *stack, outputs, inputs = packing.shape
        return self.target.tuned and not packing.reordered and not (stack and (outputs % PADDING or inputs % PADDING))

    def reordered(self, x: Value, roles: Sequence[str], expert_ids: Value | None = None) -> Value:
        """For act-order weights, returns a copy of `x` for each, with the channels in that weight's order."""
        if not self.packing(roles[0]).reordered:
            return x
        orders = [self._array(role, "columns") for role in roles]
        ids = expert_ids or self.apply("single_expert", self.size(x, 0))
        return self.apply("reorder", x, ids, orders[0], orders[-1], len(orders))

    def _usual_words(self, inputs: int) -> int:
        """Returns the activation format of most weights with so many inputs. A fused norm writes only that one."""
        packings = self._parameters.packings
        if any(each.layout.is_rotated and each.shape[-1] == inputs for each in packings.values()):
            return encodings.SUPERBLOCK_WORDS
        layout = packings[min(name for name in packings if name.endswith(".output"))].layout
        if layout.is_rotated:
            return encodings.group_words(self.target)
        return encodings.activation_words(layout, self.target)

    def _whole_linear(self, x: Value, role: str) -> Value:
        return self.apply("dense_linear", self.reordered(x, [role]), **self.weight(role), N=self.packing(role).shape[0])

    def _linear_by_head(self, x: Value, role: str) -> Value:
        """Multiplies by a stack with the experts' matmul, treating each head as an expert."""
        count, outputs, inputs = self.packing(role).shape
        rows = self.apply("join_outer_axes", self.apply("swap_outer_axes", self.apply("split_heads", x, count, inputs)))
        ids = self.apply("equal_shares", self.size(rows, 0), count)
        product = self.with_shape(self.apply("linear", rows, ids, **self.weight(role), N=outputs), None, outputs)
        product = self.apply("split_outer_axis", product, count, self.size(x, 0))
        return self.apply("join_heads", self.apply("swap_outer_axes", product))

    def _quantize_for(self, x: Value, role: str) -> Value:
        """Returns `x` in the format that a weight's microkernel reads."""
        if rows := self.quantized_for_all(x, [role]):
            return rows
        if (columns := x.shape[1]) and columns % PADDING == 0 and self._takes(role, encodings.F32_WORDS):
            return self.apply("as_encoded", x, columns)
        return self.apply("encode", x, 0, 0, self._words(role), self._words(role))

    def _words(self, role: str) -> int:
        return encodings.activation_words(self.packing(role).layout, self.target)

    def _takes(self, role: str, words: int) -> bool:
        return not self.packing(role).reordered and self._words(role) == words

    def _array(self, role: str, array: str) -> Value:
        shape, dtype = self.packing(role).arrays[array]
        return self.parameter(f"{self._prefix}{role}.{array}", tensor(f"i{8 * dtype.itemsize}", *shape))


def only_quantized(rows: Value, words: int) -> Value:
    """Marks a result that exists only in quantized form, and so can only go to the weight that it was made for."""
    return dataclasses.replace(rows, quantized=Quantized(rows, words))
