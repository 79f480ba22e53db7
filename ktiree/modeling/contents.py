"""A model's description together with the list of its parameters."""

import dataclasses
from dataclasses import dataclass

from ktiree.modeling.architecture import Architecture
from ktiree.weights.packing import Packing


@dataclass(frozen=True)
class Contents:
    """The parameters of a model. A packed weight has an entry for each of its arrays, such as `<name>.codes`."""

    architecture: Architecture
    packings: dict[str, Packing]
    vectors: dict[str, int]  # The lengths of gains and biases, which are float32.

    @property
    def entry_sizes(self) -> dict[str, int]:
        sizes = {name: 4 * length for name, length in sorted(self.vectors.items())}
        for name, packing in sorted(self.packings.items()):
            sizes |= {f"{name}.{array}": size for array, size in packing.sizes.items()}
        return sizes

    def without_experts(self) -> "Contents":
        routed = {name for layer in self.architecture.routed_layers for name in expert_names(layer)}
        return dataclasses.replace(
            self, packings={name: each for name, each in self.packings.items() if name not in routed}
        )


def expert_names(layer: int) -> list[str]:
    return [f"layers.{layer}.{role}" for role in ("gate", "up", "down")]
