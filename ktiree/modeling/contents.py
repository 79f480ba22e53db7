"""A model's description together with the list of its parameters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling.parameters import Parameters
from ktiree.modeling.spec import ModelSpec


@dataclass(frozen=True)
class Contents(Parameters):
    model: ModelSpec

    def to_json(self) -> dict[str, Any]:
        weights = {name: vars(packing) | {"layout": packing.layout.name} for name, packing in self.packings.items()}
        return {"model": self.model.to_json(), "weights": weights, "vectors": self.vectors}

    def without_experts(self) -> "Contents":
        routed = self.model.expert_weights
        return dataclasses.replace(
            self, packings={name: each for name, each in self.packings.items() if name not in routed}
        )

    def is_of_draft_head(self, name: str) -> bool:
        """Tells whether a weight, a vector or an entry belongs to the draft head."""
        return name.startswith("layers.") and int(name.split(".")[1]) >= len(self.model.layers)
