"""The dense feed-forward network, which also describes each expert."""

import math
from dataclasses import dataclass

from ktiree.modeling.builder import Operand
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.layers.base import Op
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual
from ktiree.modeling.parameters import MLP_ROLES
from ktiree.modeling.step import Step
from ktiree.tables.activations import Activation
from ktiree.weights.experts import plan_gated

_SWIGLU = Activation()


@dataclass(frozen=True, kw_only=True)
class MLP(Op):
    """A `prefix` goes before the roles gate, up and down, as "shared_" does for a shared expert."""

    name = "ffn"

    intermediate_size: int
    activation: Activation = _SWIGLU
    bias: bool = False  # On each projection.

    @property
    def reads_only_its_row(self) -> bool:
        return True

    @property
    def roles(self) -> tuple[str, ...]:
        return MLP_ROLES if self.activation.gated else MLP_ROLES[1:]

    def scratch_floats(self, hidden_size: int) -> int:
        return 2 * (hidden_size + self.intermediate_size)

    def add_kernels(self, kernels: Kernels) -> None:
        kernels.activations.add(self.activation.function)

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        return residual._replace(dense=self.compute(b, x))

    def compute(self, b: ModelBuilder, x: Value, prefix: str = "") -> Value:
        operands, inputs = self.operands(b, prefix), self.input_roles(prefix)
        if quantized := b.quantized_for_all(x, inputs):
            y = b.apply("encoded_mlp", quantized, 0, b.hidden_size, **operands)
        else:
            y = b.apply("mlp", b.reordered(x, inputs), **operands)
        if self.bias:
            y = b.apply("add_bias", y, b.vector(f"{prefix}down_bias"))
        return b.with_shape(y, None, b.hidden_size)

    def input_roles(self, prefix: str = "") -> list[str]:
        """Lists the weights that kernels take as gate and as up. Without a gate, both are up."""
        return [prefix + ("gate" if self.activation.gated else "up"), f"{prefix}up"]

    def operands(self, b: ModelBuilder, prefix: str = "") -> dict[str, Operand]:
        """Returns the operands by which kernels take this network, or a layer's experts that it describes."""
        roles = dict(zip(MLP_ROLES, [*self.input_roles(prefix), f"{prefix}down"], strict=True))
        operands: dict[str, Operand] = {**self.activation.operands, "intermediate": self.intermediate_size}
        operands |= {"reordered": int(b.packing(roles["up"]).reordered), "shards": 1}
        for name, role in roles.items():
            operands |= b.weight(role, name)
            *stack, outputs, _ = b.packing(role).shape
            bias = b.vector(f"{role}_bias", math.prod(stack), outputs) if self.bias else b.unused(rank=2)
            operands |= {f"{name}_bias": bias, "is_biased": self.bias}
        return operands

    def load_weights(self, w: WeightLoader, prefix: str = "", width: int = 0) -> None:
        """Its input and its result are as wide as the model, unless a `width` is given."""
        widening = self.intermediate_size, width or w.hidden_size
        shapes = {"gate": widening, "up": widening, "down": widening[::-1]}
        for role in self.roles if self.bias else ():
            w.add_bias(prefix + role, shapes[role][0])
        if self.activation.gated:
            inputs = w.pair((f"{prefix}gate", f"{prefix}up"), (self.intermediate_size,) * 2, widening[1])
        else:
            inputs = [w.matrix(f"{prefix}up", *widening)]
        matrices = dict(zip(self.roles, [*inputs, w.matrix(f"{prefix}down", *shapes["down"])], strict=True))
        stacks = [[matrices.get(role, matrices["up"])] for role in MLP_ROLES]
        plans = dict(zip(MLP_ROLES, plan_gated(stacks, (), w.dense_format), strict=True))
        for role, matrix in matrices.items():
            w.plans[name := w.name(prefix + role)] = plans[role]
            if self.bias and plans[role].matrices[0] is not matrix:  # Its rows are now in the order of down's inputs.
                w.vectors[f"{name}_bias"] = w.vectors[f"{name}_bias"][matrices["down"].columns]
