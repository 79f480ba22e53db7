"""A model's description together with the list of its parameters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.buffers import ALIGNMENT, Array
from ktiree.weights.packing import Packing

WHOLE_ENTRY = "weights"  # The parameter that spans all entries, and that modules read.
NGRAM_TABLE = "ngram_table"


@dataclass(frozen=True)
class Contents:
    """The parameters of a model. A packed weight has an entry for each of its arrays, such as `<name>.codes`."""

    model: ModelSpec
    packings: dict[str, Packing]
    vectors: dict[str, int]  # The lengths of norm weights and biases, which are float32. An int64 counts as two.

    @property
    def entry_sizes(self) -> dict[str, int]:
        sizes = {name: 4 * length for name, length in sorted(self.vectors.items())}
        for name, packing in sorted(self.packings.items()):
            sizes |= {f"{name}.{array}": size for array, size in packing.sizes.items()}
        return sizes

    @property
    def entry_spans(self) -> dict[str, range]:
        """The bytes of each entry within the whole, in which they follow each other, aligned."""
        spans, end = {}, 0
        for name, size in self.entry_sizes.items():
            start = end + -end % ALIGNMENT
            spans[name] = range(start, start + size)
            end = start + size
        return spans

    @property
    def on_disk(self) -> dict[str, str]:
        """The n-gram table's entries, by their names as a module's arguments. A token reads only a few rows."""
        arrays = self.packings[NGRAM_TABLE].arrays if NGRAM_TABLE in self.packings else {}
        return {f"ngram_{array}": f"{NGRAM_TABLE}.{array}" for array in arrays}

    @property
    def resident_bytes(self) -> int:
        """The size of all entries that do not stay on disk."""
        on_disk = self.on_disk.values()
        return sum(size for name, size in self.entry_sizes.items() if name not in on_disk)

    def entries(self, whole: Array) -> dict[str, Array]:
        """Views of the bytes of each entry."""
        return {name: whole[span.start : span.stop] for name, span in self.entry_spans.items()}

    def to_json(self) -> dict[str, Any]:
        weights = {name: vars(packing) | {"layout": packing.layout.name} for name, packing in self.packings.items()}
        return {"model": self.model.to_json(), "weights": weights, "vectors": self.vectors}

    def without_experts(self) -> "Contents":
        routed = {name for layer in self.model.routed_layers for name in expert_names(layer)}
        return dataclasses.replace(
            self, packings={name: each for name, each in self.packings.items() if name not in routed}
        )


def expert_names(layer: int) -> list[str]:
    return [f"layers.{layer}.{role}" for role in ("gate", "up", "down")]
