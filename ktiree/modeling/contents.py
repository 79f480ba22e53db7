"""A model's description together with the list of its parameters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling.parameters import VISION, Parameters
from ktiree.modeling.spec import ModelSpec


@dataclass(frozen=True)
class Contents(Parameters):
    model: ModelSpec

    def to_json(self) -> dict[str, Any]:
        weights = {name: vars(packing) | {"layout": packing.layout.name} for name, packing in self.packings.items()}
        return {"model": self.model.to_json(), "weights": weights, "vectors": self.vectors}

    def without_tower(self) -> "Contents":
        """Keeps the text model's parameters, which lie where they did."""
        packings = {name: each for name, each in self.packings.items() if not name.startswith(VISION)}
        return Contents(
            packings, {name: n for name, n in self.vectors.items() if not name.startswith(VISION)}, self.model
        )

    def tower(self) -> "Contents":
        """Keeps the vision tower's parameters, without the prefix of their names."""
        packings = {name.removeprefix(VISION): each for name, each in self.packings.items() if name.startswith(VISION)}
        vectors = {name.removeprefix(VISION): each for name, each in self.vectors.items() if name.startswith(VISION)}
        return Contents(packings, vectors, self.model)

    def without_experts(self) -> "Contents":
        routed = self.model.expert_weights
        return dataclasses.replace(
            self, packings={name: each for name, each in self.packings.items() if name not in routed}
        )

    def is_of_draft_head(self, name: str) -> bool:
        """Tells whether a weight, a vector or an entry belongs to the draft head."""
        return name.startswith("layers.") and int(name.split(".")[1]) >= len(self.model.layers)
