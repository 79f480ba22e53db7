"""The operators that a forward pass is written in. Each picks the kernels that suit the target."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import MatmulBuilder, input_roles, only_encoded
from ktiree.modeling.mixer_specs import RmsNorm
from ktiree.modeling.mlir import Encoded, Value, tensor
from ktiree.modeling.spec import Mlp, SigmoidRouter, SoftmaxRouter
from ktiree.tables.layouts import MAX_EXPERTS, PADDING
from ktiree.weights.packing import padded

_WIDEST_FUSED_HEAD = 2048  # The buffer of `tiled/head_macros.mlir`.
_ROUTER_WORKGROUPS = 64


class Routes(NamedTuple):
    """Each token's experts and their weights, both [tokens, top_k]."""

    ids: Value
    weights: Value
    single_runs: Sequence[Value] = ()  # Their order and runs, which hold if there is only one token.


class Update(NamedTuple):
    """What is still to be added to the residual: times `multiplier` or, to several streams, times their `shares`."""

    multiplier: float = 1.0
    shares: Value | None = None
    dense: Value | None = None
    routed: tuple[Value, Routes] | None = None  # The result of each slot.
    parts: Value | None = None  # The shards' partial sums, instead of all else.


class Heads(NamedTuple):
    """Values [tokens, heads, channels] whose norm and RoPE are still to be applied."""

    values: Value
    channels: int
    norm: tuple[Value, float] | None = None  # Its weight and epsilon.
    angles: Sequence[Value] = ()  # Cosines and sines, or nothing.


class ModelBuilder(MatmulBuilder):
    """Adds norms, heads and routed experts to the matmuls."""

    def embed(self, tokens: Value, multiplier: float) -> Value:
        codes, scales = self._array("embedding", "codes"), self._array("embedding", "scales")
        rows = self.apply("embed", tokens, codes, scales, self.hidden, multiplier)
        return self.with_shape(rows, *tokens.shape, self.hidden)

    def add(self, x: Value, update: Update) -> Value:
        terms = [update.dense] if update.dense else []
        if update.routed:
            slots, routes = update.routed
            terms.append(self.apply("sum_routes", slots, routes.ids, routes.weights, MAX_EXPERTS))
        if update.parts:
            terms.append(self.apply("merge", update.parts, self.size(x, 0), self.hidden))
        for term in terms:
            if update.shares:
                streams = self.heads(x, (x.shape[1] or 0) // self.hidden).values
                total = self.apply("join_heads", self.apply("add_to_streams", streams, term, update.shares))
            else:
                total = self.apply("add_residual", x, term, update.multiplier)
            x = self.convert(total, x.type)
        return x

    def rms_norm(self, x: Value, role: str, norm: RmsNorm) -> Value:
        return self.add_and_norm(x, Update(), role, norm)[1]

    def layer_norm(self, x: Value, role: str, norm: RmsNorm) -> Value:
        normed = self.rms_norm(self.convert(self.apply("centre", x), x.type), role, norm)
        return self.convert(self.apply("add_bias", normed, self.vector(f"{role}_bias")), x.type)

    def filled(self, x: Value, columns: int, value: float = 0.0) -> Value:
        """As many rows as `x` has."""
        return self.with_shape(self.apply("filled", self.size(x, 0), columns, value), None, columns)

    def filled_vector(self, size: int, value: float = 0.0) -> Value:
        return self.constant([value], tensor("f32", size))

    def side_by_side(self, *parts: Value) -> Value:
        heads = (self.heads(part, 1).values for part in parts)
        return self.apply("join_heads", functools.reduce(functools.partial(self.apply, "join_channels"), heads))

    def gated(
        self,
        x: Value,
        gates: Value,
        channels: int,
        *,
        norm: RmsNorm | None = None,
        is_silu: bool = False,
        reader: str | None = "output",
    ) -> Value:
        """Heads times the sigmoid or the SiLU of their gates."""
        normalizing = (self.vector("output_norm"), channels, norm.epsilon) if norm else (self._any_vector(), 0, 1.0)
        if words := self.words_for(reader):
            return only_encoded(self.apply("gate_and_encode", x, gates, channels, is_silu, *normalizing, words), words)
        return self.convert(self.apply("gate_heads", x, gates, channels, is_silu, *normalizing), gates.type)

    def add_and_norm(self, x: Value, update: Update, role: str, norm: RmsNorm) -> tuple[Value, Value]:
        """The sum and its norm. Where it can, that is one dispatch, which also encodes the norm for matmuls."""
        weight, size = self.vector(role), self._contents.vectors[self._prefix + role]
        if not (self.target.tuned and size % PADDING == 0):
            x = self.add(x, update)
            return x, self.with_shape(self.apply("rms_norm", x, weight, norm.epsilon), None, size)
        kernel, operands = "normalize", list[Operand]()
        if update.dense:
            kernel, operands = "add_and_normalize", [update.dense]
        if update.routed:
            kernel = "add_both_and_normalize" if update.dense else "add_routes_and_normalize"
            operands += [update.routed[0], update.routed[1].weights]
        if update.parts:
            kernel, operands = "add_parts_and_normalize", [update.parts]
        added = [update.multiplier, *operands] if operands else []
        words = self._usual_words(size)
        total, normed, encoded = self.call(kernel, x, *added, weight, norm.epsilon, words)
        normed = dataclasses.replace(self.with_shape(normed, None, size), encoded=Encoded(encoded, words))
        return self.convert(total, x.type) if added else x, normed

    def linear_then(self, x: Value, role: str, tail: Heads) -> Value:
        """Heads that hold the product with their own matrix of a stack, and then their channels of `tail`."""
        packing = self._packing(role)
        count, outputs, inputs = packing.shape
        if not (self._is_tiled(packing) and self.can_fuse(tail)):
            products = self.heads(self.linear(x, role), count).values
            return self.apply("join_channels", products, self.finished(tail))
        pitch = outputs + tail.channels
        rows = self.apply(
            "multiply", self._encoded_for(x, packing), *self._weight("w", role).values(), count, inputs, pitch
        )
        return self.apply(
            "rotate_into", self.apply("split_heads", rows, count, pitch), tail.values, **self.finishing(tail)
        )

    def route(self, x: Value, router: SoftmaxRouter | SigmoidRouter) -> Routes:
        routes = self._choose_experts(x, router)
        weights = routes.weights
        if isinstance(router, SoftmaxRouter) and router.scale != 1:
            weights = self.apply("scale_routes", weights, False, router.scale)
        if isinstance(router, SoftmaxRouter) and router.scales_experts:
            weights = self.apply("scale_by_expert", weights, routes.ids, self.vector("expert_scales"))
        return routes._replace(weights=self.with_shape(weights, None, router.top_k))

    def expert_outputs(self, x: Value, spec: Mlp, routes: Routes, *, is_one_token: bool) -> Value:
        """Each slot's result, which is not yet weighted."""
        hidden, ffn, inputs = self.hidden, self._ffn(spec), input_roles(spec)
        if routes.single_runs and (encoded := self._encoded_for_all(x, inputs)):
            runs = routes.single_runs
            if not is_one_token:
                runs = self.call("sort_routes", *runs, routes.ids, self._packing("up").shape[0])
            slots = self.apply("encoded_expert_outputs", encoded, 0, hidden, routes.ids, *runs, is_one_token, **ffn)
        else:
            slots = self.apply("expert_outputs", self._reordered(x, routes.ids, inputs), routes.ids, **ffn)
        return self.with_shape(slots, None, hidden)

    def heads(
        self, x: Value, count: int, *, norm: RmsNorm | None = None, norm_role: str = "", angles: Sequence[Value] = ()
    ) -> Heads:
        channels = (x.shape[1] or 0) // count
        values = self.apply("split_heads", x, count, channels)
        return Heads(values, channels, (self.vector(norm_role), norm.epsilon) if norm else None, angles)

    def finished(self, heads: Heads) -> Value:
        """The values after their norm and RoPE."""
        x = heads.values
        if heads.angles and self.can_fuse(heads):
            return self.apply("rotate_into", self.apply("empty_like", x), x, **self.finishing(heads))
        if heads.norm:
            normed = self.apply("rms_norm", self.apply("join_outer_axes", x), *heads.norm)
            x = self.apply("split_outer_axis", normed, self.size(x, 0), self.size(x, 1))
        return self.apply("rope", x, *heads.angles) if heads.angles else x

    def with_neighbours_rotated(
        self, heads: Heads, norm_weight: Value | None, norm: RmsNorm, angles: Sequence[Value]
    ) -> Value:
        """DeepSeek-V4's RoPE, with an angle for each of the last channels. A norm comes first if it has a weight."""
        normalizing = (norm_weight, heads.channels) if norm_weight else (self._any_vector(), 0)
        return self.apply("rotate_neighbours", heads.values, *normalizing, norm.epsilon, *angles)

    def can_fuse(self, *parts: Heads) -> bool:
        """Whether a hand-tiled dispatch can finish heads that consist of these parts."""
        fits = sum(part.channels for part in parts) <= _WIDEST_FUSED_HEAD
        return self.target.tuned and fits and all(part.channels % 16 == 0 for part in parts)

    def finishing(self, heads: Heads, rotated: Heads | None = None) -> dict[str, Operand]:
        """The operands by which such a dispatch applies the norm of `heads`, and the RoPE of those or of `rotated`."""
        weight, epsilon = heads.norm or (self._any_vector(), 1.0)
        cosines, sines = (rotated or heads).angles
        norm: dict[str, Operand] = {"norm_weight": weight, "norm_size": heads.channels if heads.norm else 0}
        return norm | {"epsilon": epsilon, "cosines": cosines, "sines": sines}

    def pick_rows(self, x: Value, picks: Value) -> Value:
        if x.encoded and x.type == x.encoded.rows.type:
            return only_encoded(self.apply("pick_encoded_rows", x, picks), x.encoded.words)
        return self.with_shape(self.apply("pick_rows", x, picks), None, x.shape[1])

    def _any_vector(self) -> Value:
        """Stands in for an operand that will not be read."""
        return self.vector("attention_norm" if self._prefix else "final_norm")

    def _choose_experts(self, x: Value, router: SoftmaxRouter | SigmoidRouter) -> Routes:
        packing = self._packing("router")
        if isinstance(router, SigmoidRouter) and router.is_listed:
            listed = self.read("tokens"), self.integers("route_table"), router.top_k
            ids, scores = self.call("listed_routes", self.linear(x, "router"), *listed)
            return Routes(ids, self.apply("scale_routes", scores, router.renormalize, router.scale))
        if not self.target.tuned:
            return self._route_in_steps(self.linear(x, "router"), router)
        # A router has too few outputs to keep many cores busy, so its inputs are cut into slices as well.
        experts, inputs = packing.shape
        slice_inputs = padded(math.ceil(inputs * padded(experts) / (PADDING * _ROUTER_WORKGROUPS)))
        slices = math.ceil(padded(inputs) / slice_inputs)
        weight = self._weight("w", "router").values()
        products = self.apply("multiply", self._encoded_for(x, packing), *weight, slices, slice_inputs, padded(experts))
        operands = products, slices, experts, router.top_k, router.renormalize
        if isinstance(router, SoftmaxRouter):
            ids, weights, *runs = self.call(
                "softmax_routes", *operands, *([self.vector("router_bias")] if router.bias else [])
            )
        else:
            steering = self.vector("route_bias"), router.groups, router.chosen_groups, router.scale
            ids, weights, *runs = self.call("sigmoid_routes", *operands, *steering)
        return Routes(ids, weights, runs)

    def _route_in_steps(self, logits: Value, router: SoftmaxRouter | SigmoidRouter) -> Routes:
        if isinstance(router, SoftmaxRouter):
            ids, weights = self.call("top_k", logits, router.top_k, router.renormalize)
            return Routes(ids, weights)
        scores, steered = self.call("sigmoid_scores", logits, self.vector("route_bias"))
        if router.chosen_groups < router.groups:
            steered = self.apply("keep_best_groups", steered, router.groups, router.chosen_groups)
        ids, weights = self.call("pick", steered, scores, router.top_k)
        return Routes(ids, self.apply("scale_routes", weights, router.renormalize, router.scale))
