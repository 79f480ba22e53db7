"""The small steps before and after a tower's layers. A family lists them to describe its projector."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ktiree.modeling.kernels import Kernels
from ktiree.modeling.layers import MLP
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm
from ktiree.runtime.buffers import Array
from ktiree.tables.activations import Activation
from ktiree.utils.arguments import require

NormRole = Literal["embedding_norm", "final_norm", "projector_norm"]
LinearRole = Literal["merger", "projector_up", "projector_down", "merged_up", "merged_down"]


@dataclass(frozen=True, kw_only=True)
class Norm:
    eps: float
    is_layer_norm: bool = False  # Otherwise it is an RMSNorm.

    def load_weights(self, w: WeightLoader, role: str, width: int) -> None:
        w.add_norm(role, width)
        if self.is_layer_norm:
            w.add_bias(role, width)

    def apply(self, b: ModelBuilder, residual: Residual, role: str) -> tuple[Value, Value]:
        """Returns the residual with what is pending added, and the norm of that."""
        if not self.is_layer_norm:
            return b.add_and_norm(residual, role, RMSNorm(eps=self.eps))
        x = b.add(residual)
        normed = b.apply("rms_norm", b.apply("centre", x), b.vector(role), self.eps)
        return x, b.convert(b.apply("add_bias", normed, b.vector(f"{role}_bias")), x.type)


class Stage(abc.ABC):
    """Subclasses are frozen dataclasses. A `prefix` goes before the roles of their weights."""

    def load_weights(self, w: WeightLoader, prefix: str, width: int) -> None:  # noqa: B027 (some have none)
        """Loads its weights for rows of this width."""

    def output_width(self, width: int) -> int:
        return width

    @abc.abstractmethod
    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value: ...

    def add_kernels(self, kernels: Kernels) -> None:  # noqa: B027 (most stages have nothing to add)
        """Names the elementwise functions that it needs compiled into the microkernels."""

    @property
    def merged_rows(self) -> int:
        """Counts the rows of its input that become one."""
        return 1


@dataclass(frozen=True)
class Normalize(Stage):
    role: NormRole
    norm: Norm
    has_weight: bool = True

    def load_weights(self, w: WeightLoader, prefix: str, width: int) -> None:
        if self.has_weight:
            self.norm.load_weights(w, prefix + self.role, width)
        else:
            w.add_values(prefix + self.role, np.ones(width))

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        return self.norm.apply(b, Residual(x), prefix + self.role)[1]


@dataclass(frozen=True)
class Linear(Stage):
    role: LinearRole
    outputs: int
    bias: bool = True

    def load_weights(self, w: WeightLoader, prefix: str, width: int) -> None:
        w.flatten(prefix + self.role)
        w.add_linear(prefix + self.role, self.outputs, width, bias=self.bias)

    def output_width(self, width: int) -> int:
        return self.outputs

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        return b.linear(x, prefix + self.role)


@dataclass(frozen=True)
class Activate(Stage):
    activation: Activation

    def add_kernels(self, kernels: Kernels) -> None:
        kernels.activations.add(self.activation.function)

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        operands = self.activation.operands | {"gated": 0, "intermediate": x.shape[1] or 0}
        return b.convert(b.apply("activate_rows", x, x, **operands), x.type)


@dataclass(frozen=True)
class FeedForward(Stage):
    """Its roles are those of an MLP, after "projector_"."""

    mlp: MLP

    def load_weights(self, w: WeightLoader, prefix: str, width: int) -> None:
        self.mlp.load_weights(w, f"{prefix}projector_", width)

    def add_kernels(self, kernels: Kernels) -> None:
        self.mlp.add_kernels(kernels)

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        with b.resized(x.shape[1] or 0):
            return self.mlp.compute(b, x, f"{prefix}projector_")


@dataclass(frozen=True)
class Merge(Stage):
    """Joins the rows of each square of patches, which follow each other."""

    count: int
    channel_first: bool = False  # As a convolution takes them. Otherwise each patch's channels stay together.

    @property
    def merged_rows(self) -> int:
        return self.count

    def output_width(self, width: int) -> int:
        return self.count * width

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        joined = b.with_shape(b.apply("join_rows", x, self.count), None, self.count * (x.shape[1] or 0))
        if not self.channel_first:
            return joined
        swapped = b.apply("swap_inner_axes", b.heads(joined, self.count).values)
        return b.convert(b.apply("join_heads", swapped), joined.type)


@dataclass(frozen=True, kw_only=True)
class Unfold(Stage):
    """torch's `unfold`, or im2col: joins each square neighbourhood of rows into one, channel first.

    With a `Linear` after it, it makes a convolution. Neighbourhoods may reach into other chunks, so the runner gathers
    them between two calls.
    """

    size: int
    stride: int
    padding: int = 0  # Of zeros, above and on the left. The other two sides get as many as the last squares need.

    def __post_init__(self) -> None:
        require(
            min(self.size, self.stride) > 0 and self.padding < self.size <= 64, "the tower's convolution is invalid"
        )

    def output_width(self, width: int) -> int:
        return self.size**2 * width

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        return x

    def gather(self, grid: Array) -> Array:
        """Turns [rows, columns, channels] into a view [fewer rows, fewer columns, channels, size, size]."""
        padded = np.pad(grid, [(self.padding, self.size - 1 - self.padding)] * 2 + [(0, 0)])
        return sliding_window_view(padded, (self.size, self.size), (0, 1))[:: self.stride, :: self.stride]


@dataclass(frozen=True)
class Pool(Stage):
    """Gemma's: the mean of each square of patches, times the root of the width."""

    count: int
    standardize: bool = False  # Then subtracts a learned bias, and multiplies by a learned scale.

    @property
    def merged_rows(self) -> int:
        return self.count

    def load_weights(self, w: WeightLoader, prefix: str, width: int) -> None:
        scale = w.values("pool_scale", width) if self.standardize else np.ones(width)
        bias = w.values("pool_shift", width) if self.standardize else np.zeros(width)
        w.add_values(f"{prefix}pool_scale", scale * width**0.5 / self.count)
        w.add_values(f"{prefix}pool_shift", -bias * scale)

    def apply(self, b: ModelBuilder, prefix: str, x: Value) -> Value:
        sums = b.apply("sum_heads", b.heads(Merge(self.count).apply(b, prefix, x), self.count).values)
        scaled = b.apply("scale_columns", sums, b.vector(f"{prefix}pool_scale"))
        return b.convert(b.apply("add_bias", scaled, b.vector(f"{prefix}pool_shift")), x.type)


class Section(NamedTuple):
    """The stages of a projector that one entry point computes. Only the first can be an `Unfold`."""

    entry_point: str
    stages: tuple[Stage, ...]
    input_width: int  # After that `Unfold`.
    output_width: int


def split_into_sections(stages: Sequence[Stage], name: str, width: int) -> list[Section]:
    """Cuts a projector before each `Unfold`. It takes rows of this `width`."""
    sections: list[Section] = []
    for stage in stages:
        before, width = width, stage.output_width(width)
        if isinstance(stage, Unfold):
            sections.append(Section(f"{name}_{len(sections)}" if sections else name, (stage,), width, width))
        else:
            last = sections.pop() if sections else Section(name, (), before, width)
            sections.append(last._replace(stages=(*last.stages, stage), output_width=width))
    return sections
