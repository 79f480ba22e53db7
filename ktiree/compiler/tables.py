"""Emits the layouts and their lookup tables as C and MLIR for the kernels."""

from collections.abc import Sequence
from typing import Any

from ktiree.tables.layouts import LAYOUTS, Layout

_SCALE_TYPES = ("f16", "bf16", "f32")


def layout_macro() -> str:
    """Returns the body of EACH_LAYOUT(X), for `ukernels/shared/operands.h`."""
    return " ".join(f"X({name}, {_initializer(layout)})" for name, layout in LAYOUTS.items())


def kind_macro() -> str:
    """Returns the body of EACH_KIND(X), for `ukernels/shared/integers.h`."""
    grouped = (each for each in LAYOUTS.values() if each.is_integer and not each.is_rotated)
    return " ".join(sorted({f"X({each.level_bits}, {each.span}, {int(bool(each.minimum))})" for each in grouped}))


def codebooks_header() -> str:
    """Returns a C header with each codebook in the two forms that `ukernels/shared/codebooks.h` explains."""
    import numpy as np

    from ktiree.tables.lookup_tables import codebook

    lines = ["#include <stdint.h>"]
    for name in dict.fromkeys(layout.codebook for layout in LAYOUTS.values() if layout.codebook):
        codes = codebook(name).astype(np.uint32)
        inputs = np.arange(codes.shape[1])
        words = (codes << 8 * (inputs % 4) + 4 * (inputs // 4)).sum(axis=1)
        packed = (codes << 16 // len(inputs) * inputs).sum(axis=1)
        for type, suffix, values in [
            ("uint32_t", "words", words),
            ("uint8_t", "planes", [*packed % 256, *packed // 256]),
        ]:
            lines.append(f"_Alignas(64) static const {type} {name}_{suffix}[] = {{{', '.join(map(str, values))}}};")
    return "\n".join(lines)


def described(layouts: Sequence[Layout]) -> dict[str, tuple[str, int]]:
    """Returns the constants of `portable/described.mlir`, each as an MLIR hex string and a length."""
    import numpy as np

    from ktiree.tables.lookup_tables import levels_by_key, multipliers_by_bits

    facts: list[int] = [0] * len(LAYOUTS)  # It starts with the offset of each layout's facts.
    levels: list[int] = []
    multipliers: list[float] = []
    for layout in layouts:
        facts[layout.id] = len(facts)
        facts += [layout.bits, layout.leading_fields, layout.extra_bytes, _SCALE_TYPES.index(str(layout.scale))]
        facts += [bool(layout.minimum), layout.entry, len(levels), len(multipliers)]
        for column in range(32):
            bit_ranges = *layout.key_bits(column), *layout.multiplier_places(column)
            facts += [number for bits in bit_ranges for number in bits]
        levels += levels_by_key(layout).flatten().tolist()
        multipliers += multipliers_by_bits(layout).tolist()
    tables: dict[str, Any] = {"facts": (facts, "<i4"), "levels": (levels, "i1"), "multipliers": (multipliers, "<f4")}
    return {name: (f'"0x{np.array(*table).tobytes().hex()}"', len(table[0])) for name, table in tables.items()}


def plane_moves(layout: Layout) -> dict[str, list[list[int]]]:
    """Returns the right shift, mask and left shift that move four byte-wide codes into each word of a group."""
    moves = {name: [[0] * 8 for _ in range(layout.bits)] for name in ("drops", "masks", "rises")}
    for quad in range(8):
        for drop, bits in zip((0, layout.low_bits), layout.key_bits(4 * quad), strict=False):
            word, rise = divmod(bits.start, 32)
            for name, value in zip(moves, (drop, (2**bits.width - 1) * 0x01010101, rise), strict=True):
                moves[name][word][quad] = value
    return moves


def _initializer(layout: Layout) -> str:
    """Returns the C initializer of the microkernels' layout struct."""
    numbers = "id bits level_bits span offset multipliers multiplier_bits divisor leading_fields extra_bytes"
    numbers += " is_rotated shares_loops entry index_bits signs high_bits_at shared_signs_at"
    fields: dict[str, object] = {name: int(getattr(layout, name)) for name in numbers.split()}
    fields |= {
        "element": "INTEGER" if layout.is_integer else layout.element.upper(),
        "scale": (layout.scale or "none").upper(),
        "minimum": f"MINIMUM_{layout.minimum.upper()}" if layout.minimum else "NO_MINIMUM",
        "multiplier": f"TIMES_{layout.multiplier.upper()}",
        "has_levels": int(bool(layout.levels)),
        "levels": "{" + ", ".join(map(str, layout.levels)) + "}",
    }
    if layout.codebook:
        fields |= {"entry_words": f"{layout.codebook}_words", "entry_planes": f"{layout.codebook}_planes"}
    return ", ".join(f".{name} = {value}" for name, value in fields.items())
