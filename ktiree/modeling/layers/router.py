"""Routers, which choose each token's experts and weigh them."""

import abc
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ktiree.modeling.builder import Operand
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Routes
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING
from ktiree.utils.arguments import require
from ktiree.weights.pack import plan_as
from ktiree.weights.packing import padded

_WORKGROUPS = 64
_SCORING_KERNELS = {"sigmoid": "sigmoid", "sqrtsoftplus": "root_softplus"}


@dataclass(frozen=True, kw_only=True)
class Router(abc.ABC):
    num_experts: int
    top_k: int
    renormalize: bool = False  # Makes the chosen experts' weights sum to 1.
    scale: float = 1.0  # Then multiplies them.

    def __post_init__(self) -> None:
        problem = f"num_experts_per_tok is {self.top_k}, but there are only {self.num_experts} experts"
        require(self.top_k <= self.num_experts, problem)

    def add_kernels(self, kernels: Kernels) -> None:  # noqa: B027 (a softmax needs nothing)
        """Names the function that turns logits into scores."""

    @abc.abstractmethod
    def _choose(self, b: ModelBuilder, step: Step, x: Value) -> Routes: ...

    def route(self, b: ModelBuilder, step: Step, x: Value) -> Routes:
        routes = self._choose(b, step, x)
        return routes._replace(weights=b.with_shape(routes.weights, None, self.top_k))

    def load_weights(self, w: WeightLoader) -> None:
        # It stays in f32, as rounding a score can change which experts run.
        w.plans[w.name("router")] = plan_as([w.matrix("router", self.num_experts, w.hidden_size)], (), "f32")

    def _fused(self, b: ModelBuilder, x: Value, kernel: str, *operands: Operand) -> Routes:
        """Routes by `kernel`. A router has too few outputs to keep many cores busy, so its inputs are split too."""
        choice = self.num_experts, self.top_k, self.renormalize, *operands
        if not b.target.tuned:
            products = b.apply("dense_linear", x, **b.weight("router"), N=self.num_experts)
            ids, weights, *_ = b.call(kernel, products, 1, *choice)
            return Routes(ids, weights)
        outputs = padded(self.num_experts)
        slice_inputs = padded(math.ceil(b.hidden_size * outputs / (PADDING * _WORKGROUPS)))
        slices = math.ceil(padded(b.hidden_size) / slice_inputs)
        products = b.apply("multiply", *b.matmul_operands(x, "router"), slices, slice_inputs, outputs)
        ids, weights, *runs = b.call(kernel, products, slices, *choice)
        return Routes(ids, weights, runs)


@dataclass(frozen=True, kw_only=True)
class SoftmaxRouter(Router):
    bias: bool = False
    per_expert_scale: bool = False  # Each expert has a learned factor for its weight.

    def _choose(self, b: ModelBuilder, step: Step, x: Value) -> Routes:
        routes = self._fused(b, x, "softmax_routes", b.vector("router_bias") if self.bias else b.unused(), self.bias)
        weights = routes.weights if self.scale == 1 else b.apply("scale_routes", routes.weights, False, self.scale)
        if self.per_expert_scale:
            weights = b.apply("scale_by_expert", weights, routes.ids, b.vector("expert_scales"))
        return routes._replace(weights=weights)

    def load_weights(self, w: WeightLoader) -> None:
        if self.bias:
            w.add_bias("router", self.num_experts)
        if self.per_expert_scale:
            w.add_vector("expert_scales", self.num_experts)
        super().load_weights(w)


@dataclass(frozen=True, kw_only=True)
class SigmoidRouter(Router):
    """DeepSeek-V3's router. A bias corrects the scores for the choice, which is among the best groups of experts."""

    n_group: int = 1
    topk_group: int = 1
    scoring_func: Literal["sigmoid", "sqrtsoftplus"] = "sigmoid"
    has_image_bias: bool = False  # The tokens of images have a bias of their own.

    def __post_init__(self) -> None:
        super().__post_init__()
        size, rest = divmod(self.num_experts, self.n_group)
        problem = f"{self.num_experts} experts cannot form n_group = {self.n_group} equal groups of at least 2"
        require(self.n_group == 1 or (size >= 2 and not rest), problem)
        require(self.topk_group <= self.n_group, "topk_group must not exceed n_group")
        require(self.top_k <= size * self.topk_group, "topk_group leaves too few experts")

    def add_kernels(self, kernels: Kernels) -> None:
        kernels.route_score = _SCORING_KERNELS[self.scoring_func]

    def _choose(self, b: ModelBuilder, step: Step, x: Value) -> Routes:
        is_image = step.is_image() if self.has_image_bias else None
        images = bool(is_image), is_image or b.unused(element="i64")
        return self._fused(
            b, x, "sigmoid_routes", b.vector("route_bias"), self.n_group, self.topk_group, self.scale, *images
        )

    def load_weights(self, w: WeightLoader) -> None:
        biases = [w.values("route_bias", self.num_experts)]
        if self.has_image_bias and (name := w.stems("image_route_bias")[0]) not in w.tensors.stored:
            w.missing_for_images.append(name)
            biases.append(np.zeros(self.num_experts))  # It is never read, as the model then gets no tower.
        elif self.has_image_bias:
            biases.append(w.values("image_route_bias", self.num_experts))
        w.add_values("route_bias", np.stack(biases))
        super().load_weights(w)


@dataclass(frozen=True, kw_only=True)
class HashRouter(Router):
    """DeepSeek-V4's hash routing: a table gives the experts of each token id, and the scores only weigh them."""

    scoring_func = "sqrtsoftplus"

    def add_kernels(self, kernels: Kernels) -> None:
        kernels.route_score = _SCORING_KERNELS[self.scoring_func]

    def _choose(self, b: ModelBuilder, step: Step, x: Value) -> Routes:
        table = b.read("tokens"), b.integers("route_table"), self.top_k
        ids, scores = b.call("listed_routes", b.linear(x, "router"), *table)
        return Routes(ids, b.apply("scale_routes", scores, self.renormalize, self.scale))

    def load_weights(self, w: WeightLoader) -> None:
        w.add_integers("route_table", (w.vocab_size, self.top_k), range(self.num_experts))
        w.tensors.used.update(w.stems("route_bias"))  # Checkpoints may hold it, though there is no choice to correct.
        super().load_weights(w)
