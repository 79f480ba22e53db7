"""The mixture of experts."""

from dataclasses import dataclass

from ktiree.modeling.kernels import Kernels
from ktiree.modeling.layers.base import Op
from ktiree.modeling.layers.mlp import MLP
from ktiree.modeling.layers.router import HashRouter, Router
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm, Routes
from ktiree.modeling.parameters import MLP_ROLES
from ktiree.modeling.step import Step
from ktiree.utils.arguments import require
from ktiree.weights.experts import plan_gated


@dataclass(frozen=True, kw_only=True)
class MoE(Op):
    name = "ffn"
    has_dense_result = False

    router: Router
    expert: MLP
    shared_expert: MLP | None = None
    shared_expert_gate: bool = False  # A learned sigmoid scales the shared expert's result.

    @property
    def reads_only_its_row(self) -> bool:
        return not isinstance(self.router, HashRouter)

    @property
    def _expert_width(self) -> int:
        """Returns the width of an expert's input and result, or 0 if that is the model's."""
        return 0

    def require_separable(self) -> None:
        """Raises unless its experts can run apart from the model, in the operator `MoE`."""
        require(self.expert.activation.gated, "experts without a gate run only within a whole model on one host")
        require(not self._expert_width, "latent experts run only within a whole model on one host")

    def scratch_floats(self, hidden_size: int) -> int:
        shared = self.shared_expert.scratch_floats(hidden_size) if self.shared_expert else 0
        return self.router.top_k * self.expert.scratch_floats(hidden_size) + shared + 8 * self.router.num_experts

    def add_kernels(self, kernels: Kernels) -> None:
        self.router.add_kernels(kernels)
        for mlp in filter(None, (self.expert, self.shared_expert)):
            mlp.add_kernels(kernels)

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        shared = self.shared_expert.compute(b, x, "shared_") if self.shared_expert else None
        gates = b.apply("row_gates", x, b.vector("shared_router")) if shared and self.shared_expert_gate else None
        return self._add_experts(
            b, step, residual._replace(dense=shared, dense_scales=gates), x, self.router.route(b, step, x)
        )

    def _add_experts(self, b: ModelBuilder, step: Step, residual: Residual, x: Value, routes: Routes) -> Residual:
        if b.has("up"):  # A staged module has no routed experts.
            routes = routes._replace(ids=b.read_ahead(routes.ids, *self.expert.input_roles()))

        def compute() -> Value:
            operands, inputs = self.expert.operands(b) | {"shards": b.weight_shards()}, self.expert.input_roles()
            if (runs := routes.single_runs) and (quantized := b.quantized_for_all(x, inputs)):
                runs = b.call("sort_routes", *runs, routes.ids, b.packing("up").shape[0])
                routing: list[Value | bool] = [routes.ids, *runs, True]
                rows = b.apply("encoded_expert_outputs", quantized, 0, b.hidden_size, *routing, **operands)
            else:
                rows = b.apply("expert_outputs", b.reordered(x, inputs, routes.ids), routes.ids, **operands)
            return b.with_shape(rows, None, b.hidden_size)

        return step.add_experts(residual, x, routes, compute)

    def load_weights(self, w: WeightLoader) -> None:
        self.router.load_weights(w)
        shape, has_gate = (
            (self.expert.intermediate_size, self._expert_width or w.hidden_size),
            self.expert.activation.gated,
        )
        found = w.experts(self.router.num_experts, shape, has_gate=has_gate, has_biases=self.expert.bias)
        plans = plan_gated(found.matrices, (len(found.matrices[0]),), w.expert_format)
        w.plans |= {
            w.name(role): plan for role, plan in zip(MLP_ROLES, plans, strict=True) if role in self.expert.roles
        }
        for role, bias in zip(MLP_ROLES, found.biases, strict=False):
            w.add_values(f"{role}_bias", bias)
        if self.shared_expert:
            self.shared_expert.load_weights(w, "shared_")
            if self.shared_expert_gate:
                w.add_vector("shared_router", w.hidden_size)


@dataclass(frozen=True, kw_only=True)
class ParallelMoE(MoE):
    """Gemma 4's experts. The router, the routed experts and the shared one each normalize the residual themselves.

    The block's `pre_norm` is that of the routed experts. Both results are normalized, and so is their sum.
    """

    has_dense_result = True

    shared_expert: MLP
    norm: RMSNorm

    @property
    def pre_norm_role(self) -> str:
        return "experts_norm"

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        routes = self.router.route(b, step, b.rms_norm(residual.value, "router_norm", self.norm))
        experts = self._add_experts(b, step, Residual(residual.value), x, routes)
        unchanged, zeros = experts.value, b.filled(experts.value, b.hidden_size)
        _, routed = b.add_and_norm(experts._replace(value=zeros), "experts_post_norm", self.norm)
        shared = self.shared_expert.compute(b, b.rms_norm(unchanged, "ffn_norm", self.norm), "shared_")
        both = Residual(b.rms_norm(shared, "shared_post_norm", self.norm), dense=routed)
        return residual._replace(value=unchanged, dense=b.add_and_norm(both, "ffn_post_norm", self.norm)[1])

    def load_weights(self, w: WeightLoader) -> None:
        for role in ("ffn_norm", "ffn_post_norm", "experts_post_norm", "shared_post_norm"):
            w.add_norm(role, w.hidden_size)
        w.add_values("router_norm", w.values("router_norm", w.hidden_size) * w.hidden_size**-0.5)
        super().load_weights(w)


@dataclass(frozen=True, kw_only=True)
class LatentMoE(MoE):
    """Nemotron's experts, which work on a narrower projection of the input. The router and the shared one do not."""

    has_dense_result = True

    shared_expert: MLP
    latent_size: int

    @property
    def _expert_width(self) -> int:
        return self.latent_size

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        shared, routes = self.shared_expert.compute(b, x, "shared_"), self.router.route(b, step, x)
        latents = b.with_quantized(b.linear(x, "latent_down"), "up")
        with b.resized(self.latent_size):
            total = b.add(self._add_experts(b, step, Residual(b.filled(x, self.latent_size)), latents, routes))
        return residual._replace(dense=b.add(Residual(shared, dense=b.linear(total, "latent_up"))))

    def load_weights(self, w: WeightLoader) -> None:
        w.add_linear("latent_down", self.latent_size, w.hidden_size, min_bits=6)
        w.add_linear("latent_up", w.hidden_size, self.latent_size, min_bits=6)
        super().load_weights(w)
