"""The list of a model's parameters, and where each lies among the packed weights."""

from dataclasses import dataclass

from ktiree.runtime.buffers import ALIGNMENT, Array
from ktiree.weights.packing import Packing

WHOLE_ENTRY = "weights"  # The IREE parameter that spans all entries. Modules read only this one.
NGRAM_TABLE = "ngram_table"
VISION = "vision."  # The names of a vision tower's parameters begin with this.
MLP_ROLES = ("gate", "up", "down")


@dataclass(frozen=True)
class Parameters:
    """An entry is one array of the weights file: a vector, or a part of a packed matrix, such as `<name>.codes`."""

    packings: dict[str, Packing]
    vectors: dict[str, int]  # The lengths of norm weights and biases, which are float32. An int64 counts as two.

    @property
    def entry_sizes(self) -> dict[str, int]:
        sizes = {name: 4 * length for name, length in sorted(self.vectors.items())}
        for name, packing in sorted(self.packings.items()):
            sizes |= {f"{name}.{array}": size for array, size in packing.sizes.items()}
        # A tower's come last, so that each of the two modules reads one range.
        return dict(sorted(sizes.items(), key=lambda entry: entry[0].startswith(VISION)))

    @property
    def size(self) -> int:
        """Counts the bytes of all entries, with the gaps between them."""
        return max(span.stop for span in self.entry_spans.values())

    @property
    def entry_spans(self) -> dict[str, range]:
        """Gives the range of bytes that each entry takes among all weights, where they follow each other, aligned."""
        spans, end = {}, 0
        for name, size in self.entry_sizes.items():
            start = end + -end % ALIGNMENT
            spans[name] = range(start, start + size)
            end = start + size
        return spans

    @property
    def on_disk(self) -> dict[str, str]:
        """Maps a module's arguments to the n-gram table's entries, which stay on disk as a token reads few rows."""
        arrays = self.packings[NGRAM_TABLE].arrays if NGRAM_TABLE in self.packings else {}
        return {f"ngram_{array}": f"{NGRAM_TABLE}.{array}" for array in arrays}

    @property
    def resident_bytes(self) -> int:
        """Counts the bytes of all entries that are always in memory. A tower's are read with the first image."""
        on_disk = self.on_disk.values()
        return sum(size for name, size in self.entry_sizes.items() if not (name in on_disk or name.startswith(VISION)))

    def entries(self, whole: Array) -> dict[str, Array]:
        """Returns a view of the bytes of each entry."""
        return {name: whole[span.start : span.stop] for name, span in self.entry_spans.items()}


def expert_names(layer: int, roles: tuple[str, ...] = MLP_ROLES) -> list[str]:
    return [f"layers.{layer}.{role}" for role in roles]
