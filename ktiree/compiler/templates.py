"""Renders the MLIR templates."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2

from ktiree.compiler import tables
from ktiree.tables.activations import BUILT_IN, FUNCTIONS
from ktiree.tables.layouts import LAYOUTS, ROTATION_SIGNS, Layout
from ktiree.tables.targets import Target
from ktiree.utils.files import KERNEL_SOURCES, content_hash

# The 32-bit words per 32 quantized activations, in each format. Kernels identify the format by this number.
SUPERBLOCK_WORDS, INT8_WORDS, BF16_WORDS, F32_WORDS = 10, 12, 16, 32
INT8_AND_BF16_WORDS = INT8_WORDS + BF16_WORDS  # For both AMX's vector and tile paths. It is padded to two cache lines.


def render(
    module: str,
    target: Target,
    layouts: Collection[Layout] = LAYOUTS.values(),
    *,
    activations: Collection[str] = BUILT_IN,
    custom_activation: str | None = None,
    has_biases: bool = True,
    **values: Any,
) -> str:
    """Returns the MLIR of `kernels_mlir/modules/<module>.mlir` for `target`, with matmuls for `layouts`.

    The experts support the built-in `activations`, or else only `custom_activation`, the text of a `func.func @custom`.
    """
    in_order = tuple(layout for layout in LAYOUTS.values() if layout in layouts)
    functions = ("custom",) if custom_activation else tuple(name for name in BUILT_IN if name in activations)
    environment = _environment(target, in_order, functions, custom_activation, has_biases)
    text = environment.get_template(f"modules/{module}.mlir").render(values)
    return "".join(f"{line}\n" for line in text.splitlines() if line.strip())


def sources_hash() -> str:
    """Returns a hash of everything that `render` reads, which is much faster than rendering."""
    sources = [
        *sorted(KERNEL_SOURCES.rglob("*.mlir")),
        KERNEL_SOURCES / "layouts.toml",
        Path(__file__),
        Path(tables.__file__),
    ]
    return content_hash(*(path.read_bytes() for path in sources), repr(FUNCTIONS))


def activation_words(layout: Layout, target: Target) -> int:
    """Returns the activation format, in words, that a target's microkernels use for weights of this layout."""
    if layout.is_rotated:
        return SUPERBLOCK_WORDS
    if layout.is_integer:
        return group_words(target)
    return BF16_WORDS if layout.element in ("bf16", "f8E4M3FN") and target.multiplies_bf16 else F32_WORDS


def group_words(target: Target) -> int:
    """Returns the activation format, in words, for integer weights with a scale per group."""
    return INT8_AND_BF16_WORDS if target.loads_tiles else INT8_WORDS


def loops(equation: str) -> str:
    """Returns the attributes of a `linalg.generic` for an einsum equation.

    The result's loops come first and in its order, which is how `linalg.index` counts them. The
    others are reductions.
    """
    inputs, outputs = equation.split("->")
    operands = [*(inputs.split(",") if inputs else []), *outputs.split(",")]
    order = list(dict.fromkeys((outputs + inputs).replace(",", "")))
    maps = ", ".join(f"affine_map<({', '.join(order)}) -> ({', '.join(axes)})>" for axes in operands)
    kinds = ", ".join('"parallel"' if axis in outputs else '"reduction"' for axis in order)
    return f"{{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"


@functools.lru_cache(64)
def _environment(
    target: Target,
    layouts: tuple[Layout, ...],
    activations: tuple[str, ...],
    custom_activation: str | None,
    has_biases: bool,
) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNEL_SOURCES),
        undefined=jinja2.StrictUndefined,
        # MLIR writes dynamic sizes as `{%size}`, which Jinja would take for a statement.
        block_start_string="{% ",
        keep_trailing_newline=True,
    )
    environment.globals.update(loops=loops, layouts=layouts, target=target)
    environment.globals.update(rotation_signs=ROTATION_SIGNS, has_rotated=any(each.is_rotated for each in layouts))
    environment.globals.update(encoded_words=activation_words, group_words=group_words(target), bf16_words=BF16_WORDS)
    environment.globals.update(superblock_words=SUPERBLOCK_WORDS, f32_words=F32_WORDS)
    environment.globals.update(activations=activations, activation_functions=FUNCTIONS, has_biases=has_biases)
    environment.globals.update(
        custom_activation=custom_activation, described=tables.described, plane_moves=tables.plane_moves
    )
    return environment
