"""The operators that a forward pass is written in. Each loads its weights, and picks the kernels that suit them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ktiree.compiler import templates
from ktiree.layouts import PADDING
from ktiree.modeling.builder import Builder, Operand
from ktiree.modeling.contents import Contents
from ktiree.modeling.mlir import Encoded, Value, tensor
from ktiree.modeling.spec import RmsNorm
from ktiree.targets import Target
from ktiree.weights.packing import Packing


class Routes(NamedTuple):
    """Each token's experts and their weights, both [tokens, top_k]."""

    ids: Value
    weights: Value


class ModelBuilder(Builder):
    """A builder that knows a model's weights. Methods name one by its role in the current layer, such as "query"."""

    def __init__(self, contents: Contents, target: Target, *, sparse: bool) -> None:
        self.target, self._contents, self._prefix = target, contents, ""
        self._fuses_norms = target.tuned and contents.model.hidden % PADDING == 0
        # A fused norm encodes its result once, in the form that most weights take.
        self._usual_words = templates.encoded_words(contents.packings["layers.0.output"].layout, target)
        kernels = templates.render(
            "model_kernels",
            target,
            {packing.layout for packing in contents.packings.values()},
            embedding_layout=contents.packings["embedding"].layout,
            sparse=sparse,
        )
        super().__init__(kernels, contents.entry_spans)

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[None]:
        """Within `with`, roles name this layer's weights. Equal layers share their code."""
        self._prefix = f"layers.{index}."
        with self.block():
            yield
        self._prefix = ""

    def vector(self, role: str) -> Value:
        name = self._prefix + role
        return self.parameter(name, tensor("f32", self._contents.vectors[name]))

    def embed(self, tokens: Value, multiplier: float) -> Value:
        codes, scales = self._array("embedding", "codes"), self._array("embedding", "scales")
        hidden = self._contents.model.hidden
        return self.with_shape(self.apply("embed", tokens, codes, scales, hidden, multiplier), *tokens.shape, hidden)

    def add(self, residual: Value, update: Value, multiplier: float) -> Value:
        return self.convert(self.apply("add_residual", residual, update, multiplier), residual.type)

    def rms_norm(self, x: Value, role: str, norm: RmsNorm) -> Value:
        return self.apply("rms_norm", x, self.vector(role), norm.epsilon)

    def residual_norm(self, x: Value, role: str, norm: RmsNorm) -> Value:
        """`rms_norm` of the residual stream. Where it can, it also encodes the result for the matmuls that follow."""
        if not self._fuses_norms:
            return self.rms_norm(x, role, norm)
        _, normed, encoded = self.call("normalize", x, self.vector(role), norm.epsilon, self._usual_words)
        return dataclasses.replace(normed, encoded=Encoded(encoded, self._usual_words))

    def add_and_norm(self, x: Value, update: Value, multiplier: float, role: str, norm: RmsNorm) -> tuple[Value, Value]:
        """`add` and the `residual_norm` of its result, in one dispatch where that can be."""
        if not self._fuses_norms:
            x = self.add(x, update, multiplier)
            return x, self.rms_norm(x, role, norm)
        operands = x, update, multiplier, self.vector(role), norm.epsilon, self._usual_words
        total, normed, encoded = self.call("add_and_normalize", *operands)
        return self.convert(total, x.type), dataclasses.replace(normed, encoded=Encoded(encoded, self._usual_words))

    def linear(self, x: Value, role: str) -> Value:
        """`x` times a weight, plus its bias if it has one. The matrices of a stack take equal shares of the rows."""
        packing = self._packing(role)
        *stack, outputs, _ = packing.shape
        encoded = self._encoded_for(x, packing)
        if packing.reordered:
            x = self._reordered(x, self._single_expert(x), [role])
        ids = self.apply("equal_shares", self.size(x, 0), stack[0]) if stack else self._single_expert(x)
        kernel, rows = ("encoded_linear", encoded) if encoded else ("linear", x)
        product = self.apply(kernel, rows, ids, **self._weight("w", role), N=outputs)
        product = self.with_shape(product, None, outputs)
        if f"{self._prefix}{role}_bias" in self._contents.vectors:
            return self.apply("add_bias", product, self.vector(f"{role}_bias"))
        return product

    def linear_by_head(self, x: Value, role: str) -> Value:
        """Each head of `x` times its own matrix of a stack."""
        by_head = self.apply("swap_outer_axes", x)
        product = self.linear(self.apply("join_outer_axes", by_head), role)
        product = self.apply("split_outer_axis", product, self._packing(role).shape[0], self.size(x, 0))
        return self.apply("swap_outer_axes", product)

    def mlp(self, x: Value, prefix: str = "", routes: Routes | None = None) -> Value:
        """The SwiGLU network of the roles gate, up and down after `prefix` or, given routes, the sum of its experts."""
        gate, up, down = (prefix + role for role in ("gate", "up", "down"))
        hidden, is_reordered = self._contents.model.hidden, self._packing(gate).reordered
        ffn = self._weight("gate", gate) | self._weight("up", up) | self._weight("down", down)
        ffn |= {"limit": math.inf, "reordered": int(is_reordered)}
        ids = routes.ids if routes else self._single_expert(x)
        if x.encoded and all(self._takes(self._packing(role), x.encoded.words) for role in (gate, up)):
            y = self.apply("encoded_expert_outputs", x.encoded.rows, 0, hidden, ids, **ffn)
        else:
            rows = self._reordered(x, ids, [gate, up]) if is_reordered else x
            y = self.apply("expert_outputs", rows, ids, **ffn)
        if routes:
            y = self.apply("sum_routes", y, *routes, self._packing(gate).shape[0])
        return self.with_shape(y, None, hidden)

    def split_heads(self, x: Value, heads: int, channels: int) -> Value:
        return self.apply("split_heads", x, heads, channels)

    def head_norm(self, x: Value, role: str, norm: RmsNorm) -> Value:
        """Normalizes each head of `x` on its own."""
        normed = self.rms_norm(self.apply("join_outer_axes", x), role, norm)
        return self.apply("split_outer_axis", normed, self.size(x, 0), self.size(x, 1))

    def _encoded_for(self, x: Value, packing: Packing) -> Value | None:
        """`x` in the form that a weight's microkernel reads, if that takes no dispatch."""
        if x.encoded and self._takes(packing, x.encoded.words):
            return x.encoded.rows
        if x.encoded and self._takes(packing, templates.F32_WORDS):  # Such rows are whole groups, so need no padding.
            return self.apply("as_encoded", x, self._contents.model.hidden)
        return None

    def _takes(self, packing: Packing, words: int) -> bool:
        return not packing.reordered and templates.encoded_words(packing.layout, self.target) == words

    def _single_expert(self, x: Value) -> Value:
        return self.apply("single_expert", self.size(x, 0))

    def _reordered(self, x: Value, ids: Value, roles: Sequence[str]) -> Value:
        """For act-order weights: a copy of `x` for each, with the channels in its order."""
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
