"""Emits the layouts and their lookup tables as C and MLIR for the kernels."""

import functools
from collections.abc import Iterable

from ktiree.tables import encodings
from ktiree.tables.layouts import LAYOUTS, ROTATION_SIGNS, Layout


@functools.cache
def headers() -> dict[str, str]:
    """Returns the generated headers that the microkernels include, by name."""
    lines = ["#pragma once", "#include <stdint.h>", *_macros(), *_codebooks(), *_trellis()]
    lines.append(_array("float", "rotation_factors", (f"{sign * 32**-0.5}f" for sign in ROTATION_SIGNS)))
    return {"generated_tables.h": "\n".join(lines) + "\n", "generated_decoders.h": "\n".join(_decoders()) + "\n"}


def _macros() -> list[str]:
    grouped = (each for each in LAYOUTS.values() if each.is_integer and not each.is_rotated)
    kinds = sorted({f"X({each.level_bits}, {each.span}, {int(bool(each.minimum))})" for each in grouped})
    return [
        "#define EACH_LAYOUT(X) " + " ".join(f"X({name}, {_initializer(each)})" for name, each in LAYOUTS.items()),
        "#define EACH_KIND(X) " + " ".join(kinds),
        *(f"#define {name} {words}" for name, words in vars(encodings).items() if name.endswith("_WORDS")),
    ]


def _codebooks() -> list[str]:
    """Returns each codebook in the two forms that `ukernels/shared/codebooks.h` explains."""
    import numpy as np

    from ktiree.tables.lookup_tables import codebook

    lines = []
    for name in dict.fromkeys(layout.codebook for layout in LAYOUTS.values() if _has_gguf_codebook(layout)):
        codes = codebook(name).astype(np.uint32)
        inputs = np.arange(codes.shape[1])
        words = (codes << 8 * (inputs % 4) + 4 * (inputs // 4)).sum(axis=1)
        packed = (codes << 16 // len(inputs) * inputs).sum(axis=1)
        lines.append(_array("uint32_t", f"{name}_words", words))
        lines.append(_array("uint8_t", f"{name}_planes", [*packed % 256, *packed // 256]))
    return lines


def _has_gguf_codebook(layout: Layout) -> bool:
    return layout.codebook not in (None, "pairs", "trellis")


def _trellis() -> list[str]:
    from ktiree.tables.lookup_tables import TRELLIS_MIDDLE, TRELLIS_OFFSET, trellis_factors

    constants = f"enum {{ TRELLIS_OFFSET = {TRELLIS_OFFSET}, TRELLIS_MIDDLE = {TRELLIS_MIDDLE} }};"
    return [constants, _array("uint32_t", "trellis_factors", trellis_factors())]


def _decoders() -> list[str]:
    """Returns the tables of `ukernels/shared/decode.h`."""
    from ktiree.tables.lookup_tables import levels_by_key, multipliers_by_bits

    lines, rows = [], []
    for name, layout in LAYOUTS.items():
        inputs = ((*layout.key_bits(column), *layout.multiplier_places(column)) for column in range(32))
        lines.append(_array("InputBits", f"{name}_inputs", (_braced(map(_braced, each)) for each in inputs)))
        has_table = layout.is_integer and not layout.is_trellis
        lines.append(_array("int8_t", f"{name}_levels", levels_by_key(layout).flat if has_table else [0]))
        lines.append(_array("float", f"{name}_multipliers", multipliers_by_bits(layout).tolist()))
        rows.append(f"[{layout.id}] = {{&layout_{name}, {name}_inputs, {name}_levels, {name}_multipliers}}")
    return [*lines, _array("Decoder", "decoders", rows)]


def _array(type: str, name: str, values: Iterable[object]) -> str:
    return f"_Alignas(64) static const {type} {name}[] = {_braced(values)};"


def _braced(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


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
    numbers += " is_rotated shares_loops is_trellis entry index_bits low_index_bits signs level_shift"
    numbers += " high_bits_at shared_bits_at"
    fields: dict[str, object] = {name: int(getattr(layout, name)) for name in numbers.split()}
    fields |= {
        "element": "INTEGER" if layout.is_integer else layout.element.upper(),
        "scale": (layout.scale or "none").upper(),
        "minimum": f"MINIMUM_{layout.minimum.upper()}" if layout.minimum else "NO_MINIMUM",
        "multiplier": f"TIMES_{layout.multiplier.upper()}",
    }
    if levels := layout.levels:
        if layout.codebook == "pairs":  # A table for each input of a pair.
            levels = levels[::2] + levels[1::2]
        fields["levels"] = f"(const int8_t[{max(len(levels), 16)}]){_braced(levels)}"
    if _has_gguf_codebook(layout):
        fields |= {"entry_words": f"{layout.codebook}_words", "entry_planes": f"{layout.codebook}_planes"}
    return ", ".join(f".{name} = {value}" for name, value in fields.items())
