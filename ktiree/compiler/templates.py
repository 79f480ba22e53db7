"""Renders the MLIR templates."""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2

from ktiree.compiler import bitcode, declarations, dispatches, size_expressions, tables
from ktiree.tables import encodings
from ktiree.tables.activations import BUILT_IN, FUNCTIONS
from ktiree.tables.layouts import LAYOUTS, Layout
from ktiree.tables.targets import Target
from ktiree.utils.files import KERNEL_SOURCES, content_hash

_FUNCTION = re.compile(r"util\.func private @(\w+)\(([^)]*)\)\s*-> ([^{]+) \{")
_CALL = re.compile(r"ktiree\.call @(\w+)\(([^)]*)\)")


def render(
    module: str,
    target: Target,
    layouts: Collection[Layout] = LAYOUTS.values(),
    *,
    activations: Collection[str] = BUILT_IN,
    custom_activation: str | None = None,
    route_score: str = "sigmoid",
    in_model: bool = False,
) -> str:
    """Returns the MLIR of `kernels_mlir/modules/<module>.mlir` for `target`, with matmuls for `layouts`.

    The experts support the built-in `activations`, or else only `custom_activation`, the text of a `func.func @custom`.
    The text defines the microkernels that it calls or, `in_model`, all that the target has.
    """
    values: dict[str, Any] = {
        "target": target,
        "layouts": [layout for layout in LAYOUTS.values() if layout in layouts],
        "has_rotated": any(layout.is_rotated for layout in layouts),
        "activations": ["custom"] if custom_activation else [name for name in BUILT_IN if name in activations],
        "custom_activation": custom_activation,
        "route_score": route_score,
        "in_model": in_model,
    }
    text = render_file(f"modules/{module}.mlir", values)
    wanted = {name for name, _ in _CALL.findall(text)} - {name for name, _, _ in _FUNCTION.findall(text)}
    constants = {"possible_layouts": sum(layout.bit for layout in values["layouts"])}
    for name, kernel in bitcode.declared_microkernels(target).items():
        if in_model or name in wanted:
            text += dispatches.definition(kernel, functools.partial(render_callback, values=values), constants)
    return _with_typed_calls(text)


def render_file(path: str, values: Mapping[str, Any]) -> str:
    text = _environment().get_template(path).render(values)
    return "".join(f"{line}\n" for line in text.splitlines() if line.strip())


def render_callback(name: str, values: Mapping[str, Any]) -> str:
    """Returns the function that a microkernel takes as ELEMENTWISE(name)."""
    return render_file("ops/callbacks.mlir", {**values, "name": name})


def sources_hash() -> str:
    """Returns a hash of everything but the C that `render` reads, which is much faster than rendering."""
    generators = __file__, *(each.__file__ for each in (tables, declarations, dispatches, size_expressions))
    sources = [*sorted(KERNEL_SOURCES.rglob("*.mlir")), *(Path(str(each)) for each in generators)]
    return content_hash(*(path.read_bytes() for path in sources), repr(FUNCTIONS))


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


def _with_typed_calls(text: str) -> str:
    """Turns each `ktiree.call` into a `util.call`, with the types that the function's definition has."""
    signatures = {
        name: f"({', '.join(re.findall(r': ([^,]+)', arguments))}) -> {results}"
        for name, arguments, results in _FUNCTION.findall(text)
    }
    return _CALL.sub(lambda call: f"util.call @{call[1]}({call[2]}) : {signatures[call[1]]}", text)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNEL_SOURCES),
        undefined=jinja2.StrictUndefined,
        # MLIR writes dynamic sizes as `{%size}`, which Jinja would take for a statement.
        block_start_string="{% ",
        keep_trailing_newline=True,
    )
    environment.globals.update(loops=loops, plane_moves=tables.plane_moves, activation_functions=FUNCTIONS)
    environment.globals.update(activation_words=encodings.activation_words, superblock_words=encodings.SUPERBLOCK_WORDS)
    # Turns a function's arguments into the operands that pass them on.
    environment.filters["names"] = lambda arguments: ", ".join(re.findall(r"(%\w+):", arguments))
    return environment
