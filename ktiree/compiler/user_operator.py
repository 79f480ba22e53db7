"""Turns a user's StableHLO or linalg into the MLIR of its modules."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ktiree.compiler import templates, toolchain
from ktiree.compiler.frontend.client import ask, frontend_hash, not_compiled
from ktiree.compiler.module_cache import CachedModule
from ktiree.compiler.tools import ToolError
from ktiree.errors import ArgumentError
from ktiree.tables.layouts import LAYOUTS
from ktiree.tables.targets import Target
from ktiree.utils import arguments
from ktiree.utils.files import cache_folder, content_hash, expanded, writing_to_cache, written_atomically

# An operator's modules: the function itself and, if it can be an activation, the matmuls with it fused in.
OPERATOR, EXPERTS = "operator", "experts"
_MAX_SOURCE_BYTES = 2**26
_BYTECODE = b"ML\xefR"


class Source(NamedTuple):
    text: str
    name: str  # For error messages.


@dataclass(frozen=True)
class Operand:
    """An argument or a result. Saved operators store these fields."""

    element: str
    shape: list[int | None] | None  # None for a scalar. A dynamic size is None.
    is_weight: bool = False
    sizes_from: list[list[int] | None] | None = None  # For each result axis, the argument and axis it equals, if known.

    def __str__(self) -> str:
        if self.shape is None:
            return self.element
        sizes = ", ".join("?" if each is None else str(each) for each in self.shape)
        return f"{'Weight' if self.is_weight else self.element}[{sizes}]"


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: list[Operand]
    results: list[Operand]
    no_activation: str | None  # Why it cannot be an expert's activation.

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Signature":
        operands = ([Operand(**each) for each in fields[part]] for part in ("arguments", "results"))
        return Signature(fields["name"], next(operands), next(operands), fields.get("no_activation"))

    @property
    def takes_weights(self) -> bool:
        return any(each.is_weight for each in self.arguments)

    @property
    def modules(self) -> list[str]:
        return [OPERATOR] if self.no_activation else [OPERATOR, EXPERTS]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))}) -> {', '.join(map(str, self.results))}"


def read_source(given: object) -> Source:
    """Reads MLIR from text or from a path. A string with a brace or a newline is text."""
    if isinstance(given, str) and ("{" in given or "\n" in given):
        data, name = given.encode(errors="replace"), "the operator"
    elif isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        try:
            with expanded(name).open("rb") as file:
                data = file.read(_MAX_SOURCE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot read {name[:200]}: {getattr(error, 'strerror', error)}") from None
    else:
        raise ArgumentError(f"mlir must be text or a path, not {type(given).__name__}")
    if len(data) > _MAX_SOURCE_BYTES:
        raise ArgumentError(f"{name} is larger than the limit of {_MAX_SOURCE_BYTES >> 20} MiB; pass data as arguments")
    if data.startswith(_BYTECODE):
        raise ArgumentError(f"{name} is MLIR bytecode; give its text, as of JAX's Exported.mlir_module()")
    return Source(data.decode("utf-8-sig", errors="replace"), name)


def checked_formats(formats: object) -> list[str]:
    """Checks a `formats=` argument, and returns the layout names. None means all layouts."""
    if formats is None:
        return list(LAYOUTS)
    listed = [formats] if isinstance(formats, str) else formats
    if not (isinstance(listed, Collection) and listed):
        raise ArgumentError(f"formats must list one or more formats, not {formats!r}")
    lowered = (each.lower() if isinstance(each, str) else each for each in listed)
    names = {arguments.choice("each of formats", each, LAYOUTS) for each in lowered}
    return [name for name in LAYOUTS if name in names]


def signature_of(source: Source) -> Signature:
    return Signature.from_json(_lowered(source))


def module_mlir(source: Source, module: str, target: Target, formats: Collection[str]) -> str:
    lowered, layouts = _lowered(source), [LAYOUTS[name] for name in formats]
    if module == EXPERTS:
        return templates.render("matmul", target, layouts, custom_activation=lowered["activation"])
    if not Signature.from_json(lowered).takes_weights:
        return str(lowered["mlir"])
    return templates.render("operator_kernels", target, layouts) + str(lowered["mlir"])


def cache_location(source: Source, module: str, target: Target, formats: Collection[str]) -> CachedModule:
    return CachedModule(
        f"{module}-{target.label}", content_hash(source.text, templates.sources_hash(), *formats), target
    )


def cached_module(source: Source, module: str, target: Target, formats: Collection[str]) -> Path:
    location = cache_location(source, module, target, formats)
    with explaining_failure(source, module):
        return location.filled(lambda: module_mlir(source, module, target, formats))


@contextlib.contextmanager
def explaining_failure(source: Source, module: str) -> Iterator[None]:
    """Reduces iree-compile's long output to one error, with the user's source line if the output names it."""
    try:
        yield
    except ToolError as error:
        if error.tool != "iree-compile":
            raise
        # Locations in the user's source have the file name "-".
        first = re.search(r"^(?:-:([1-9]\d*):\d+|.*?): error: (.*)", error.output, re.MULTILINE)
        line = int(first[1]) if first and first[1] and module == OPERATOR else None
        name = source.name if module == OPERATOR else f"the {module} module of {source.name}"
        cause = first[2] if first else f"iree-compile ended with status {error.status}"
        raise not_compiled(name, source.text, line, cause) from error


def _lowered(source: Source) -> dict[str, Any]:
    """Returns the frontend's output for a source, from the cache if possible."""
    key = content_hash(source.text, frontend_hash(), toolchain.iree_version())
    folder = cache_folder() / "modules" / f"frontend-{key}"
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError):
            if content_hash(data := path.read_bytes()) == path.stem:
                return dict(json.loads(data))
    lowered: dict[str, Any] = ask("operator", source.name, source=source.text)
    text = json.dumps(lowered)
    with writing_to_cache(folder), written_atomically(folder / f"{content_hash(text)}.json") as partial:
        partial.write_text(text)
    return lowered
