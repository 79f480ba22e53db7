"""Turns a user's StableHLO or linalg into the MLIR of its modules."""

import contextlib
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktiree.compiler import templates, toolchain, user_microkernels
from ktiree.compiler.frontend.client import ask, frontend_hash, not_compiled
from ktiree.compiler.module_cache import CachedModule
from ktiree.compiler.source import OperatorSource, Source
from ktiree.compiler.tools import ToolError
from ktiree.errors import ArgumentError
from ktiree.tables.layouts import LAYOUTS
from ktiree.tables.targets import Target
from ktiree.utils import arguments
from ktiree.utils.files import cache_folder, content_hash, writing_to_cache, written_atomically

# An operator's modules: the function itself and, if it can be an activation, the matmuls with it fused in.
OPERATOR, EXPERTS = "operator", "experts"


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


def signature_of(source: OperatorSource, target: Target) -> Signature:
    return Signature.from_json(_lowered(source, target))


def module_mlir(source: OperatorSource, module: str, target: Target, formats: Collection[str]) -> str:
    lowered, layouts = _lowered(source, target), [LAYOUTS[name] for name in formats]
    if module == EXPERTS:
        return templates.render("matmul", target, layouts, custom_activation=lowered["activation"])
    takes_weights = Signature.from_json(lowered).takes_weights
    kernels = templates.render("operator_kernels", target, layouts) if takes_weights else ""
    if source.microkernels:
        kernels += user_microkernels.mlir_of(source.microkernels, target, with_elementwise=not takes_weights)
    return kernels + str(lowered["mlir"])


def compile_operator(
    source: OperatorSource, module: str, mlir: str, target: Target, output: Path, assembly: Path | None = None
) -> None:
    """Compiles the result of `module_mlir`, and links the user's microkernels into it."""
    with tempfile.TemporaryDirectory() as folder, _explaining_failure(source.mlir, module):
        linked = None
        if source.microkernels and module == OPERATOR:
            user_microkernels.write_bitcode(source.microkernels, target, linked := Path(folder, "microkernels.bc"))
        toolchain.compile_module(mlir, target, output, assembly=assembly, user_bitcode=linked)


def cache_location(source: OperatorSource, module: str, target: Target, formats: Collection[str]) -> CachedModule:
    texts = (each.text for each in source if each)
    return CachedModule(f"{module}-{target.label}", content_hash(*texts, templates.sources_hash(), *formats), target)


def cached_module(source: OperatorSource, module: str, target: Target, formats: Collection[str]) -> Path:
    def build(output: Path) -> None:
        compile_operator(source, module, module_mlir(source, module, target, formats), target, output)

    return cache_location(source, module, target, formats).filled(build)


@contextlib.contextmanager
def _explaining_failure(source: Source, module: str) -> Iterator[None]:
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


def _lowered(source: OperatorSource, target: Target) -> dict[str, Any]:
    """Returns the frontend's output for a source, from the cache if possible."""
    declared = user_microkernels.declarations_of(source.microkernels, target) if source.microkernels else ""
    key = content_hash(source.mlir.text, declared, frontend_hash(), toolchain.iree_version())
    folder = cache_folder() / "modules" / f"frontend-{key}"
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError):
            if content_hash(data := path.read_bytes()) == path.stem:
                return dict(json.loads(data))
    lowered: dict[str, Any] = ask("operator", source.mlir.name, source=source.mlir.text, microkernels=declared)
    text = json.dumps(lowered)
    with writing_to_cache(folder), written_atomically(folder / f"{content_hash(text)}.json") as partial:
        partial.write_text(text)
    return lowered
