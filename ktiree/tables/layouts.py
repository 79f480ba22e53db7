"""The table of packed weight layouts, which `kernels_mlir/layouts.toml` holds and explains."""

import tomllib
from dataclasses import dataclass
from typing import Any, NamedTuple

from ktiree.utils import arguments
from ktiree.utils.files import KERNEL_SOURCES

PANEL = 16  # Outputs per panel.
BLOCK_TOKENS = 64  # In a block of the KV cache.
MAX_EXPERTS = 2**14
PADDING = 32  # Both sides of a matrix are padded with zeros to a multiple of this.
SUPERBLOCK = 256  # The inputs that share both scales in a rotated layout.
# The rotation flips these of every 32 inputs first. They are Rudin and Shapiro's signs, under which no regular
# pattern ends up in one value.
ROTATION_SIGNS = tuple((-1) ** (index & index >> 1).bit_count() for index in range(32))
_ONLY_EXPERTS = "-experts"


class Bits(NamedTuple):
    """Some of the bits of 32 inputs, which are their words and then their extra bytes."""

    start: int
    width: int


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
    shares_loops: bool = False
    multiplier: str = "signed"
    multiplier_bits: int = 8
    divisor: int = 1
    codebook: str | None = None
    entry: int = 1
    index_bits: int = 0
    signs: int = 0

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
    def span(self) -> int:
        """The inputs whose integer products are summed before they are scaled. More of 6 bits could overflow."""
        return 16 if self.multipliers == 16 or self.bits == 6 else 32

    @property
    def level_bits(self) -> int:
        """The width at which an integer layout's levels are multiplied. Layouts share loops by having few widths."""
        needed = max(map(abs, self.levels)).bit_length() + 1 if self.levels else self.bits
        if self.span == 16 and not self.minimum:
            needed = max(needed, 6)
        return max(needed, 8 if needed > 6 else 4)

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where a 32-bit word holds each of its consecutive inputs, or their low four bits."""
        # Masking the low nibbles, then the high ones, must give four consecutive inputs as bytes.
        return (0, 8, 16, 24, 4, 12, 20, 28) if self.bits < 8 else tuple(range(0, 32, self.bits))

    @property
    def low_bits(self) -> int:
        """The bits of a narrow code that lie together. Its others follow in words of their own."""
        return 4 if self.bits >= 4 else 2

    @property
    def leading_fields(self) -> int:
        """How many 16-bit fields a group's scale and minimum take."""
        return (2 if self.scale == "f32" else 1) + (self.minimum in ("value", "zero"))

    @property
    def extra_bytes(self) -> int:
        """What each 32 inputs have among the fields: multipliers, high bits of indices, and shared signs."""
        if not self.shares_loops:
            return 2 * bool(self.multipliers)
        return -(-(self.shared_signs_at + (32 // self.signs if self.signs > 1 else 0)) // 8)

    @property
    def high_bits_at(self) -> int:
        """Where among the extra bits the high ones of a codebook's indices begin."""
        return self.multipliers and 32 // self.multipliers * self.multiplier_bits * (2 if self.minimum else 1)

    @property
    def shared_signs_at(self) -> int:
        return self.high_bits_at + 32 // self.entry * max(self.index_bits - 8, 0)

    def fields(self, group_size: int) -> int:
        """How many 16-bit fields a group has in all."""
        return self.leading_fields + group_size // 32 * self.extra_bytes // 2

    def position(self, column: Any, bit: int) -> Any:
        """Which bit of an output's words is this bit of its code in a column, or in an array of them.

        With a codebook, no input has a code. Then that is simply the bits of each word in turn.
        """
        if self.bits >= 8:
            return column * self.bits + bit
        group, quad, byte, low = column // 32, column % 32 // 4, column % 4, self.low_bits
        if self.codebook:
            return 32 * (group * self.bits + bit) + column % 32
        # After a group's low bits come its higher ones, each in the byte in which its code will be.
        in_byte = low * quad + bit if bit < low else 8 * low + quad * (self.bits - low) + bit - low
        return 32 * (group * self.bits + in_byte // 8) + 8 * byte + in_byte % 8

    def key_bits(self, column: int) -> tuple[Bits, Bits, Bits]:
        """What selects an input's level, lowest first: the two parts of its code or index, and its sign."""
        if not self.codebook:
            low, high = self.low_bits, self.bits - self.low_bits
            return Bits(self.position(column, 0), low), Bits(high and self.position(column, low), high), Bits(0, 0)
        extra, number, high = 32 * self.bits, column // self.entry, self.index_bits - 8
        own_sign = extra - 32 + 8 * (column % 4) + column // 4
        sign = own_sign if self.signs == 1 else extra + self.shared_signs_at + column // self.signs
        return Bits(8 * number, 8), Bits(extra + self.high_bits_at + high * number, high), Bits(sign, 1)

    def multiplier_places(self, column: int) -> tuple[Bits, Bits]:
        """Those of an input's scale and of its minimum."""
        if not self.multipliers:
            return Bits(0, 0), Bits(0, 0)
        width, has_minimum = self.multiplier_bits, bool(self.minimum)
        start = 32 * self.bits + column // self.multipliers * width * (1 + has_minimum)
        return Bits(start, width), Bits(start + width * has_minimum, width)


LAYOUTS = {
    name: Layout(name, **row | {key: tuple(value) for key, value in row.items() if isinstance(value, list)})
    for name, row in tomllib.loads((KERNEL_SOURCES / "layouts.toml").read_text()).items()
}
# Those that floats can be packed into. The others hold what was quantized elsewhere.
FORMATS = {name: layout for name, layout in LAYOUTS.items() if layout.group_sizes or not layout.scale}
RECIPES = [*FORMATS, *(name + _ONLY_EXPERTS for name in FORMATS)]  # What `weights=` may name.


def check_format(weights: object) -> None:
    """None stands for each tensor's own."""
    if weights is not None and weights not in RECIPES:
        arguments.choice("weights", weights, [*FORMATS, f"or any of those with {_ONLY_EXPERTS} after it"])


def formats_of(weights: str | None) -> tuple[str | None, str | None]:
    """That of the routed experts, and that of all else."""
    experts = weights and weights.removesuffix(_ONLY_EXPERTS)
    return experts, weights if experts == weights else None
