"""The operators that all blocks share: residual additions, norms and RoPE. Each uses the target's best kernel."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import MatmulBuilder, only_quantized
from ktiree.modeling.mlir import Quantized, Value, tensor
from ktiree.tables.layouts import MAX_EXPERTS, PADDING

_WIDEST_FUSED_HEAD = 2048  # As in `ukernels/shared/heads.h`.
_MAX_FUSED_SUM = 2**15  # One worker would take longer to add up more of a token's routed floats than a barrier costs.


@dataclass(frozen=True, kw_only=True)
class RMSNorm:
    eps: float


class Routes(NamedTuple):
    """Each token's experts and their weights, both [tokens, top_k]."""

    ids: Value
    weights: Value
    single_runs: Sequence[Value] = ()  # The routes sorted by expert. They are valid only if there is one token.


class Residual(NamedTuple):
    """The residual, and a block's results that have not been added to it yet, so that the next norm can do that.

    The results are scaled by `multiplier` or, if there are several residual streams, by each stream's weight.
    """

    value: Value
    multiplier: float = 1.0
    stream_weights: Value | None = None
    dense: Value | None = None
    routed: tuple[Value, Routes] | None = None  # One unweighted row for each route.
    dense_scales: Value | None = None  # One more factor for each row of `dense`, if there are routes too.
    next_mix: Value | None = None  # Each stream's share in the next block's input, if an earlier block decides that.


class Heads(NamedTuple):
    """Values [tokens, heads, head_dim] whose norm and RoPE have not been applied yet."""

    values: Value
    head_dim: int
    norm: tuple[Value, float] | None = None  # Its weight and epsilon.
    angles: Sequence[Value] = ()  # The cosines and sines, or nothing.


class ModelBuilder(MatmulBuilder):
    """Adds norms, RoPE and the residual to the matmuls."""

    def embed(self, tokens: Value, multiplier: float) -> Value:
        rows = self.apply("embed", tokens, *self.weight("embedding").values(), self.hidden_size, multiplier)
        return self.with_shape(rows, *tokens.shape, self.hidden_size)

    def add(self, residual: Residual) -> Value:
        """Returns the residual with its pending results added."""
        x, terms = residual.value, [residual.dense] if residual.dense else []
        if residual.dense_scales:
            terms = [self.apply("scale_rows", terms[0], residual.dense_scales)]
        if residual.routed:
            rows, routes = residual.routed
            terms.append(self.apply("sum_routes", rows, routes.ids, routes.weights, MAX_EXPERTS))
        for term in terms:
            if residual.stream_weights:
                streams = self.heads(x, (x.shape[1] or 0) // self.hidden_size).values
                total = self.apply("join_heads", self.apply("add_to_streams", streams, term, residual.stream_weights))
            else:
                total = self.apply("add_residual", x, term, residual.multiplier)
            x = self.convert(total, x.type)
        return x

    def rms_norm(self, x: Value, role: str, norm: RMSNorm) -> Value:
        return self.add_and_norm(Residual(x), role, norm)[1]

    def add_and_norm(self, residual: Residual, role: str, norm: RMSNorm) -> tuple[Value, Value]:
        """Returns the sum and its norm. Where it can, that is one dispatch, which also quantizes the norm."""
        weight = self.vector(role)
        x, size = residual.value, weight.shape[0] or 0
        if not (self.target.tuned and size % PADDING == 0):
            x = self.add(residual)
            return x, self.with_shape(self.apply("rms_norm", x, weight, norm.eps), None, size)
        if residual.routed and size * (residual.routed[1].weights.shape[1] or 0) > _MAX_FUSED_SUM:
            residual = Residual(x := self.add(residual))
        kernel, operands = "normalize", list[Operand]()
        if residual.dense:
            kernel, operands = "add_and_normalize", [residual.dense]
        if residual.routed:
            kernel = "add_both_and_normalize" if residual.dense else "add_routes_and_normalize"
            if residual.dense:
                operands += [residual.dense_scales or self.unused(), bool(residual.dense_scales)]
            operands += [residual.routed[0], residual.routed[1].weights]
        added = [residual.multiplier, *operands] if operands else []
        words = self._usual_words(size)
        *total, normed, quantized = self.call(kernel, x, *added, weight, norm.eps, words)
        normed = dataclasses.replace(self.with_shape(normed, None, size), quantized=Quantized(quantized, words))
        return self.convert(total[0], x.type) if added else x, normed

    def filled(self, like: Value, columns: int, value: float = 0.0) -> Value:
        """Returns a constant matrix with as many rows as `like` has."""
        return self.with_shape(self.apply("filled", self.size(like, 0), columns, value), None, columns)

    def filled_vector(self, size: int, value: float = 0.0) -> Value:
        return self.constant([value], tensor("f32", size))

    def gated(
        self,
        x: Value,
        gates: Value,
        head_dim: int,
        *,
        norm: tuple[Value, float] | None = None,
        is_silu: bool = False,
        consumer: str | None = "output",
    ) -> Value:
        """Multiplies each head, after its optional norm, by the sigmoid or the SiLU of its gates."""
        if words := self.words_for(consumer):
            operands = x, gates, head_dim, is_silu, *self.norm_operands(norm, head_dim)
            return only_quantized(self.apply("gate_and_encode", *operands, words), words)
        if norm:
            heads = self.heads(self.convert(x, gates.type), (gates.shape[1] or 0) // head_dim)
            x = self.apply("join_heads", self.apply_norm_and_rope(heads._replace(norm=norm)))
        return self.convert(self.apply("gate_heads", x, gates, is_silu), gates.type)

    def heads(
        self, x: Value, count: int, *, norm: RMSNorm | None = None, norm_role: str = "", angles: Sequence[Value] = ()
    ) -> Heads:
        head_dim = (x.shape[1] or 0) // count
        values = self.apply("split_heads", x, count, head_dim)
        return Heads(values, head_dim, (self.vector(norm_role), norm.eps) if norm else None, angles)

    def apply_norm_and_rope(self, heads: Heads) -> Value:
        x = heads.values
        if heads.angles and self.can_fuse(heads):
            return self.apply("rotate_into", self.apply("empty_like", x), x, **self.norm_and_rope_operands(heads))
        if heads.norm:
            normed = self.apply("rms_norm", self.apply("join_outer_axes", x), *heads.norm)
            x = self.apply("split_outer_axis", normed, self.size(x, 0), self.size(x, 1))
        return self.apply("rope", x, *heads.angles) if heads.angles else x

    def can_fuse(self, *parts: Heads) -> bool:
        """Tells whether one dispatch can apply the norm and RoPE to heads that consist of these parts."""
        fits = sum(part.head_dim for part in parts) <= _WIDEST_FUSED_HEAD
        return self.target.tuned and fits and all(part.head_dim % 16 == 0 for part in parts)

    def norm_and_rope_operands(self, heads: Heads, rotated: Heads | None = None) -> dict[str, Operand]:
        """Returns the operands by which a kernel applies the norm of `heads`, and their RoPE or that of `rotated`."""
        operands: list[Operand] = [*self.norm_operands(heads.norm, heads.head_dim), *(rotated or heads).angles]
        return dict(zip(("norm_weight", "norm_size", "epsilon", "cosines", "sines"), operands, strict=True))

    def norm_operands(self, norm: tuple[Value, float] | None, size: int) -> tuple[Value, int, float]:
        """Returns the weight, size and epsilon of a kernel's optional norm. With a size of 0, it reads no weight."""
        return (norm[0], size, norm[1]) if norm else (self.unused(), 0, 1.0)

    def take_rows(self, x: Value, indices: Value) -> Value:
        if x.quantized and x.type == x.quantized.rows.type:
            return only_quantized(self.apply("pick_encoded_rows", x, indices), x.quantized.words)
        return self.with_shape(self.apply("pick_rows", x, indices), None, x.shape[1])
