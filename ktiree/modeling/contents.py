"""A model's description together with the list of its parameters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling.parameters import Parameters, expert_names
from ktiree.modeling.spec import ModelSpec


@dataclass(frozen=True)
class Contents(Parameters):
    model: ModelSpec

    def to_json(self) -> dict[str, Any]:
        weights = {name: vars(packing) | {"layout": packing.layout.name} for name, packing in self.packings.items()}
        return {"model": self.model.to_json(), "weights": weights, "vectors": self.vectors}

    def without_experts(self) -> "Contents":
        routed = {name for layer in self.model.moe_layers for name in expert_names(layer)}
        return dataclasses.replace(
            self, packings={name: each for name, each in self.packings.items() if name not in routed}
        )
