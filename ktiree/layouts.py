"""The table of packed weight layouts, which `kernels_mlir/layouts.toml` holds and explains."""

import tomllib
from dataclasses import dataclass
from typing import Any

from ktiree import arguments
from ktiree.files import KERNEL_SOURCES

PANEL = 16  # Outputs per panel.
BLOCK_TOKENS = 64  # In a block of the KV cache.
PADDING = 32  # Both sides of a matrix are padded with zeros to a multiple of this.
SUPERBLOCK = 256  # The inputs that share both scales in a rotated layout.
# The rotation flips these of every 32 inputs first. They are Rudin and Shapiro's signs, under which no regular
# pattern ends up in one value.
ROTATION_SIGNS = tuple((-1) ** (index & index >> 1).bit_count() for index in range(32))


@dataclass(frozen=True)
class Layout:
    name: str
    id: int
    element: str
    bits: int
    offset: int = 0
    levels: tuple[int, ...] = ()
    scale: str | None = None
    minimum: str | None = None
    multipliers: int = 0
    group_sizes: tuple[int, ...] = ()
    unrotated: str | None = None

    @property
    def is_rotated(self) -> bool:
        return self.unrotated is not None

    @property
    def bit(self) -> int:
        """Stands for the layout in a set of them."""
        return 1 << self.id

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("i")

    @property
    def level_bits(self) -> int:
        """The width of an integer layout's levels, which decides how they are multiplied."""
        return max(map(abs, self.levels)).bit_length() + 1 if self.levels else self.bits

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where a 32-bit word holds each of its consecutive inputs, or their low four bits."""
        # Masking the low nibbles, then the high ones, must give four consecutive inputs as bytes.
        return (0, 8, 16, 24, 4, 12, 20, 28) if self.bits < 8 else tuple(range(0, 32, self.bits))

    @property
    def leading_fields(self) -> int:
        """How many 16-bit fields a group's scale and minimum take."""
        return (2 if self.scale == "f32" else 1) + (self.minimum in ("value", "zero"))

    def fields(self, group_size: int) -> int:
        """How many 16-bit fields a group has in all."""
        return self.leading_fields + (group_size // 32 if self.multipliers else 0)

    def position(self, column: Any, bit: int) -> Any:
        """Which bit of an output's words is this bit of its code in a column, or in an array of them."""
        if self.bits >= 8:
            return column * self.bits + bit
        group, quad, byte = column // 32, column % 32 // 4, column % 4
        # After a group's nibbles come their higher bits, each in the byte in which its code will be.
        in_byte = 4 * quad + bit if bit < 4 else 32 + quad * (self.bits - 4) + bit - 4
        return 32 * (group * self.bits + in_byte // 8) + 8 * byte + in_byte % 8


LAYOUTS = {
    name: Layout(name, **row | {key: tuple(value) for key, value in row.items() if isinstance(value, list)})
    for name, row in tomllib.loads((KERNEL_SOURCES / "layouts.toml").read_text()).items()
}
# Those that floats can be packed into. The others hold what was quantized elsewhere.
FORMATS = {name: layout for name, layout in LAYOUTS.items() if layout.group_sizes or not layout.scale}


def check_format(weights: object) -> None:
    """None stands for each tensor's own."""
    if weights is not None:
        arguments.choice("weights", weights, FORMATS)
