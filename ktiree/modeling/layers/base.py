"""What every kind of block provides, and how a block reads the residual."""

import abc
from dataclasses import dataclass
from typing import ClassVar

from ktiree.modeling.arguments import CacheShape
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm
from ktiree.modeling.step import Step


class Op(abc.ABC):
    """The operation of a block, between its norms. Subclasses are frozen dataclasses."""

    name: ClassVar[str]  # The roles of its block's norms start with this.
    reads_all_streams: ClassVar[bool] = False  # Its input is the whole residual, and not a mix of the streams.
    has_dense_result: ClassVar[bool] = True  # Routed experts are only summed while they are added to the residual.

    @abc.abstractmethod
    def load_weights(self, w: WeightLoader) -> None: ...

    @abc.abstractmethod
    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        """Emits the operation on `x`, and returns `residual` with the result pending."""

    @abc.abstractmethod
    def scratch_floats(self, hidden_size: int) -> int:
        """Gives an upper estimate of the temporary floats for each token of a step, not counting its caches'."""

    def add_kernels(self, kernels: Kernels) -> None:  # noqa: B027 (most blocks have nothing to add)
        """Names the elementwise functions that it needs compiled into the microkernels."""

    @property
    def pre_norm_role(self) -> str:
        return f"{self.name}_norm"

    @property
    def reads_only_its_row(self) -> bool:
        """Tells whether a token's result depends on nothing but that token's row of the residual."""
        return False

    @property
    def caches(self) -> list[CacheShape]:
        return []

    def state(self, residual_width: int) -> dict[str, int]:
        """Gives the floats in each part of its recurrent state."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ResidualConnection:
    """The usual residual: one vector for each token. Subclasses keep several streams."""

    num_streams: int = 1

    def load_weights(self, w: WeightLoader, name: str, norm_role: str) -> None:
        """Loads what `read` needs for the block called `name`, or for the output head if that is "final"."""
        w.add_norm(norm_role, w.hidden_size)

    def expand(self, b: ModelBuilder, embeddings: Value) -> Value:
        """Returns the first layer's residual, in which the streams follow each other in each row."""
        if self.num_streams == 1:
            return embeddings
        rows = b.apply("join_heads", b.apply("repeat_streams", embeddings, self.num_streams))
        return b.with_shape(rows, embeddings.shape[0], self.num_streams * b.hidden_size)

    def read(
        self, b: ModelBuilder, residual: Residual, name: str, norm_role: str, norm: RMSNorm | None
    ) -> tuple[Residual, Value]:
        """Adds what is pending to the residual, and returns that and the input of the block called `name`."""
        total, x = b.add_and_norm(residual, norm_role, norm) if norm else [b.add(residual)] * 2
        return Residual(total, next_mix=residual.next_mix), x
