"""The base of attention and recurrent blocks, in which a sequence's tokens meet."""

import abc
from dataclasses import dataclass

from ktiree.modeling.layer_cache import Selected
from ktiree.modeling.layers.base import Op
from ktiree.modeling.layers.indexer import Indexer
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual
from ktiree.modeling.step import Step


@dataclass(frozen=True, kw_only=True)
class Mixer(Op):
    name = "attention"

    indexer: Indexer | None = None

    @abc.abstractmethod
    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        """Emits everything before the output projection."""

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        residual, mixed = step.after_mixer(residual, self.mix(b, step, x))
        return residual._replace(dense=b.linear(mixed, "output"))

    def scratch_floats(self, hidden_size: int) -> int:
        return sum(3 * shape.query_heads * (shape.key_dim + shape.value_dim) for shape in self.caches)

    def state(self, residual_width: int) -> dict[str, int]:
        return self.indexer.state if self.indexer else {}

    def selected(self, b: ModelBuilder, step: Step) -> Selected | None:
        """Returns the choice of this layer's indexer, or of the earlier one that it shares."""
        if not self.indexer:
            return None
        return Selected(step.selected or b.read("selected"), self.indexer.tokens_per_key)
