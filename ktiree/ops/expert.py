"""An expert's activation and biases: everything about it except its matrices."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.ops.operator import Operator, fused_matmuls, require_activation
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module
from ktiree.tables.activations import Activation, named_activation


@dataclass(frozen=True)
class Expert:
    activation: Activation
    operator: Operator | None = None  # Set if the activation's name is "custom".
    biases: tuple[Array, ...] = ()  # For gate, up and down, each f32 [experts, outputs], or empty.

    def module(self, formats: Collection[str], execution: ExecutionContext) -> Module:
        """Returns the matmul module that runs these experts with weights in `formats`."""
        return fused_matmuls(self.operator, formats, execution) if self.operator else execution.module("matmul")

    def activation_operands(self, intermediate: int) -> tuple[Argument, ...]:
        return *self.activation.operands.values(), intermediate

    def bias_operands(self) -> tuple[Argument, ...]:
        return *map(Buffer, self.biases or [np.zeros((1, 1), np.float32)] * 3), int(bool(self.biases))

    def with_biases(self, given: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> "Expert":
        """Checks a user's biases against the shapes of gate, up and down, and adds them. Any bias may be None."""
        if all(each is None for each in given):
            return self
        if not self.activation.gated and given[0] is not None:
            raise ArgumentError("gate_bias needs a gate")
        gate, up, down = (
            np.atleast_2d(arrays.broadcast_f32(f"{role}_bias", 0 if bias is None else bias, *shape[:-1])).copy()
            for role, bias, shape in zip(("gate", "up", "down"), given, shapes, strict=True)
        )
        return dataclasses.replace(self, biases=(gate if self.activation.gated else up, up, down))

    def only(self, experts: Sequence[int]) -> "Expert":
        return dataclasses.replace(self, biases=tuple(bias[list(experts)] for bias in self.biases))


def checked_expert(activation: object, limit: object, alpha: object, *, gated: bool) -> Expert:
    if not isinstance(activation, Operator):
        return Expert(named_activation(activation, limit, alpha, gated=gated))
    if limit or alpha is not None:
        raise ArgumentError("swiglu_limit and swiglu_alpha are for named activations; put them into the operator")
    require_activation(activation, gated=gated)
    return Expert(Activation(name="custom", gated=gated), activation)
