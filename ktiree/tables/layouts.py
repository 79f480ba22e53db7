"""The packed weight layouts, as `kernels_mlir/layouts.toml` defines and explains them."""

import tomllib
from dataclasses import dataclass
from typing import Any, NamedTuple

from ktiree.utils import arguments
from ktiree.utils.files import KERNEL_SOURCES

PANEL = 16  # Outputs per panel.
BLOCK_TOKENS = 64  # Tokens per block of the KV cache.
MAX_EXPERTS = 2**14
PADDING = 32  # Both dimensions of a matrix are zero-padded to a multiple of this.
SUPERBLOCK = 256  # In a rotated layout, the inputs that share one weight scale and one activation scale.
# The signs applied to every 32 inputs before the Hadamard transform. With the Rudin-Shapiro sequence, no regular
# pattern is concentrated in a single value.
ROTATION_SIGNS = tuple((-1) ** (index & index >> 1).bit_count() for index in range(32))
_ONLY_EXPERTS = "-experts"


class Bits(NamedTuple):
    """A bit range in the data of 32 inputs, which is their code words followed by their extra bytes."""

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
    spare_bytes: int = 0
    multiplier: str = "signed"
    multiplier_bits: int = 8
    divisor: int = 1
    codebook: str | None = None
    entry: int = 1
    index_bits: int = 0
    signs: int = 0
    level_shift: int = 0

    @property
    def is_rotated(self) -> bool:
        return self.unrotated is not None

    @property
    def bit(self) -> int:
        """Returns this layout's bit in a bitmask of layouts."""
        return 1 << self.id

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("i")

    @property
    def has_own_linalg(self) -> bool:
        """Tells whether the generic target's matmul inlines this layout. It can do that for whole nibbles and bytes."""
        is_plain = self.bits >= 4 and (self.multiplier, self.multiplier_bits, self.divisor) == ("signed", 8, 1)
        return is_plain and not self.shares_loops

    @property
    def is_trellis(self) -> bool:
        return self.codebook == "trellis"

    @property
    def span(self) -> int:
        """Returns how many integer products are summed before scaling. With 6 bits, more than 16 could overflow."""
        return 16 if self.multipliers == 16 or self._needed_bits == 6 else 32

    @property
    def level_bits(self) -> int:
        """Returns the bit width at which integer levels are multiplied. Few widths let layouts share kernel loops."""
        needed = self._needed_bits
        if self.span == 16 and not self.minimum:
            needed = max(needed, 6)
        return max(needed, 8 if needed > 6 else 4)

    @property
    def _needed_bits(self) -> int:
        if self.is_trellis:
            return 8
        if not self.levels:
            return self.bits
        return max(-min(self.levels), max(self.levels) + self.level_shift).bit_length() + 1

    @property
    def shifts(self) -> tuple[int, ...]:
        """Returns the bit offset in a 32-bit word of each consecutive input, or of its low four bits."""
        # Masking the low nibbles, then the high ones, must give four consecutive inputs as bytes.
        return (0, 8, 16, 24, 4, 12, 20, 28) if self.bits < 8 else tuple(range(0, 32, self.bits))

    @property
    def low_bits(self) -> int:
        """Returns how many low bits of a narrow code are stored together. The high bits follow in separate words."""
        return 4 if self.bits >= 4 else 2

    @property
    def leading_fields(self) -> int:
        """Returns the number of 16-bit fields that hold a group's scale and minimum."""
        return (2 if self.scale == "f32" else 1) + (self.minimum in ("value", "zero"))

    @property
    def extra_bytes(self) -> int:
        """Returns the bytes per 32 inputs, among the fields, for multipliers, high index bits, signs and shifts."""
        shared_bits = 32 // self.signs if self.signs > 1 else 32 // self.multipliers if self.level_shift else 0
        return -(-(self.shared_bits_at + shared_bits) // 8) + self.spare_bytes

    @property
    def low_index_bits(self) -> int:
        """Returns how many bits of a codebook index are in the words. The others are among the extra bytes."""
        return 16 if self.index_bits == 16 else 8 if self.index_bits >= 8 else 4 if self.index_bits else 0

    @property
    def high_bits_at(self) -> int:
        """Returns the bit offset, within the extra bytes, of the high bits of the codebook indices."""
        return self.multipliers and 32 // self.multipliers * self.multiplier_bits * (2 if self.minimum else 1)

    @property
    def shared_bits_at(self) -> int:
        """Returns the bit offset, within the extra bytes, of the signs or level shifts that several inputs share."""
        return self.high_bits_at + 32 // self.entry * (self.index_bits - self.low_index_bits)

    def fields(self, group_size: int) -> int:
        return self.leading_fields + group_size // 32 * self.extra_bytes // 2

    def position(self, column: Any, bit: int) -> Any:
        """Returns where `bit` of the code in `column` is in an output's words. `column` may be an array.

        A codebook layout has no code per input, so `bit` selects one of the group's words and `column` a bit in it.
        """
        if self.bits >= 8:
            return column * self.bits + bit
        group, quad, byte, low = column // 32, column % 32 // 4, column % 4, self.low_bits
        if self.codebook:
            return 32 * (group * self.bits + bit) + column % 32
        # The high bits follow a group's low bits, each in the same byte of its word as the unpacked code.
        in_byte = low * quad + bit if bit < low else 8 * low + quad * (self.bits - low) + bit - low
        return 32 * (group * self.bits + in_byte // 8) + 8 * byte + in_byte % 8

    def key_bits(self, column: int) -> tuple[Bits, Bits, Bits]:
        """Returns the bits that select an input's level.

        They are the low and the high part of its code or index, and its sign or the bit that shifts its level.
        """
        extra, nothing = 32 * self.bits, Bits(0, 0)
        if self.bits >= 8:
            return Bits(self.position(column, 0), self.bits), nothing, nothing
        if not self.codebook:
            low, high = self.low_bits, self.bits - self.low_bits
            shift = Bits(extra + self.shared_bits_at + column // self.multipliers, 1) if self.level_shift else nothing
            return Bits(self.position(column, 0), low), Bits(high and self.position(column, low), high), shift
        number, low, high = column // self.entry, self.low_index_bits, self.index_bits - self.low_index_bits
        if self.codebook == "pairs":  # Masking a word's nibbles gives the pairs of one quad in its even bytes.
            nibble, pair = divmod(number, 4)
            start = 32 * (nibble // 2) + 8 * (0, 2, 1, 3)[pair] + 4 * (nibble % 2)
            return Bits(start, low), Bits(extra + self.high_bits_at + 4 * pair + nibble, high), nothing
        sign = nothing
        if self.signs == 1:
            sign = Bits(extra - 32 + 8 * (column % 4) + column // 4, 1)
        elif self.signs:
            sign = Bits(extra + self.shared_bits_at + column // self.signs, 1)
        return Bits(low * number, low), Bits(extra + self.high_bits_at + high * number, high), sign

    def multiplier_places(self, column: int) -> tuple[Bits, Bits]:
        """Returns the bits of the multipliers for an input's scale and for its minimum."""
        if not self.multipliers:
            return Bits(0, 0), Bits(0, 0)
        width, has_minimum = self.multiplier_bits, bool(self.minimum)
        start = 32 * self.bits + column // self.multipliers * width * (1 + has_minimum)
        return Bits(start, width), Bits(start + width * has_minimum, width)


LAYOUTS = {
    name: Layout(name, **row | {key: tuple(value) for key, value in row.items() if isinstance(value, list)})
    for name, row in tomllib.loads((KERNEL_SOURCES / "layouts.toml").read_text()).items()
}
# The layouts that ktiree can quantize floats to. The others only hold weights that were quantized elsewhere.
FORMATS = {name: layout for name, layout in LAYOUTS.items() if layout.group_sizes or not layout.scale}
RECIPES = [*FORMATS, *(name + _ONLY_EXPERTS for name in FORMATS)]  # The valid values of `weights=`.


def check_format(weights: object) -> None:
    """Checks a `weights=` argument. None keeps each tensor's own format."""
    if weights is not None and weights not in RECIPES:
        arguments.choice("weights", weights, [*FORMATS, f"or any of those with {_ONLY_EXPERTS} after it"])


def formats_of(weights: str | None) -> tuple[str | None, str | None]:
    """Returns the format of the routed experts and the format of all other weights."""
    experts = weights and weights.removesuffix(_ONLY_EXPERTS)
    return experts, weights if experts == weights else None
