"""The table of packed weight layouts, which `kernels_mlir/layouts.toml` holds."""

import tomllib
from dataclasses import dataclass

from ktiree.files import KERNEL_SOURCES

PANEL = 16  # Outputs per panel.
PADDING = 32  # Both sides of a matrix are padded with zeros to a multiple of this.


@dataclass(frozen=True)
class Layout:
    name: str
    id: int
    element: str
    bits: int
    offset: int
    group_sizes: tuple[int, ...]  # Empty for floats, which have no scales.

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where a 32-bit word holds each of its consecutive inputs."""
        in_order = tuple(range(0, 32, self.bits))
        # Masking the low nibbles, then the high ones, must give four consecutive inputs as bytes.
        return in_order[0::2] + in_order[1::2] if self.bits == 4 else in_order


LAYOUTS = {
    name: Layout(name, row["id"], row["element"], row["bits"], row.get("offset", 0), tuple(row.get("group_sizes", ())))
    for name, row in tomllib.loads((KERNEL_SOURCES / "layouts.toml").read_text()).items()
}
