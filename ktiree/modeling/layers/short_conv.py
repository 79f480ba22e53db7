"""LFM2's short convolution, between two gates."""

from dataclasses import dataclass

from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder
from ktiree.modeling.step import Step
from ktiree.utils.arguments import multiple, require

_PARTS = 3  # The gate before the convolution, the gate after it, and its input.


@dataclass(frozen=True, kw_only=True)
class ShortConv(Mixer):
    """Its state is the last inputs of its convolution."""

    kernel_size: int

    def __post_init__(self) -> None:
        require(self.kernel_size >= 2, "conv_L_cache must be at least 2")

    def state(self, residual_width: int) -> dict[str, int]:
        return {"conv": (self.kernel_size - 1) * residual_width}

    def scratch_floats(self, hidden_size: int) -> int:
        return 2 * _PARTS * hidden_size

    def mix(self, b: ModelBuilder, step: Step, x: Value) -> Value:
        y = step.scan("conv", "short_convolve", b.heads(b.linear(x, "input"), _PARTS).values, b.vector("convolution"))
        return b.with_shape(y, None, b.hidden_size)

    def load_weights(self, w: WeightLoader) -> None:
        multiple("hidden_size", size := w.hidden_size, 16)
        w.add_linear("input", _PARTS * size, size, min_bits=6)
        w.add_values("convolution", w.values("convolution", size, self.kernel_size).T)
        w.add_linear("output", size, size, min_bits=6)
