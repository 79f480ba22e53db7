"""Reads the declarations of microkernels from preprocessed C. `kernels_mlir/ukernels/ktiree.h` has their macros."""

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "IN", "OUT", "INOUT", "SCRATCH", "SCALAR", "LET", "GRID", "WORKER", "LAST_OF_RUN", "MODULE_CONSTANT", "ELEMENTWISE"
]

_ELEMENTS = {"float": "f32", "double": "f64", "_Float16": "f16", "__bf16": "bf16"}
_ELEMENTS |= {f"{sign}int{bits}_t": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SCALARS = {"Size": "index", "float": "f32", "bool": "i1", "_Bool": "i1"}
_MACRO = re.compile(r"(LET|GRID|WORKER|LAST_OF_RUN|MODULE_CONSTANT|ELEMENTWISE) ?\( ?(\w+) ?(?:,(.+))?\)")
_ARRAY = re.compile(r"(const|OUT|INOUT|SCRATCH) (\w+) (\w+) ?\[(.*)\]")
_SCALAR = re.compile(r"(?:const )?(\w+) (\w+)")
_MAX_GRID_AXES = 3


class DeclarationError(Exception):
    """A mistake in the declaration of the microkernel `name`."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"in the microkernel {name}, {problem}")
        self.name = name


@dataclass(frozen=True)
class Parameter:
    """A parameter of a microkernel.

    Attributes:
        element: The MLIR type of a scalar, or of an array's elements.
        sizes: The C expressions of an array's dimensions, of a LET's value, or of a GRID's count.
    """

    name: str
    kind: Kind
    element: str = "index"
    sizes: tuple[str, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.kind in ("IN", "OUT", "INOUT", "SCRATCH")

    @property
    def shape(self) -> list[int | None]:
        """Returns an array's dimensions, with None for those that are not written as numbers."""
        return [int(size) if size.isdigit() else None for size in self.sizes]

    @property
    def type(self) -> str:
        if not self.is_array:
            return self.element
        return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in self.shape)}{self.element}>"


@dataclass(frozen=True)
class Microkernel:
    name: str
    parameters: tuple[Parameter, ...]

    def of_kind(self, *kinds: Kind) -> list[Parameter]:
        return [each for each in self.parameters if each.kind in kinds]

    @property
    def inferred(self) -> dict[str, tuple[Parameter, int]]:
        """Returns the sizes that the operands' shapes give, each with the first array and axis that it names."""
        sizes = {each.name for each in self.of_kind("SCALAR") if each.element == "index"}
        found: dict[str, tuple[Parameter, int]] = {}
        for array in self.of_kind("IN", "INOUT"):
            for axis, size in enumerate(array.sizes):
                if size in sizes:
                    found.setdefault(size, (array, axis))
        return found

    @property
    def operands(self) -> list[Parameter]:
        return [each for each in self.of_kind("IN", "INOUT", "SCALAR") if each.name not in self.inferred]

    @property
    def results(self) -> list[Parameter]:
        return self.of_kind("OUT", "INOUT")


def parse(preprocessed: str) -> dict[str, Microkernel]:
    """Returns the microkernels that a C file declares, by name."""
    kernels = {}
    for start in re.finditer(r"\bMICROKERNEL\s*\(", preprocessed):
        name, *parameters = _arguments(preprocessed, start.end())
        kernel = kernels[name] = Microkernel(name, tuple(_parameter(name, each) for each in parameters))
        if not kernel.results:
            raise DeclarationError(name, "no array is OUT or INOUT, so it has no result")
        if len(kernel.of_kind("GRID")) > _MAX_GRID_AXES:
            raise DeclarationError(name, f"the grid has more than {_MAX_GRID_AXES} axes")
    return kernels


def declarations_in(preprocessed: str) -> str:
    """Returns only the declarations of a preprocessed file, one in each line."""
    starts = re.finditer(r"\bMICROKERNEL\s*\(", preprocessed)
    return "".join(f"MICROKERNEL({', '.join(_arguments(preprocessed, start.end()))})\n" for start in starts)


def _arguments(text: str, start: int) -> list[str]:
    """Splits the arguments of a macro, which begin at `start`."""
    arguments, depth = [], 0
    for mark in re.compile(r"[(),]").finditer(text, start):
        if depth == 0 and mark[0] != "(":
            arguments.append(" ".join(text[start : mark.start()].split()))
            start = mark.end()
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth < 0:
            break
    return arguments


def _parameter(kernel: str, text: str) -> Parameter:
    kind: Kind
    if macro := _MACRO.fullmatch(text):
        kind = macro[1]  # type: ignore[assignment]
        return Parameter(macro[2], kind, sizes=(macro[3].strip(),) if macro[3] else ())
    if array := _ARRAY.fullmatch(text):
        kind = "IN" if array[1] == "const" else array[1]  # type: ignore[assignment]
        sizes = tuple(size.strip() for size in re.split(r"\] ?\[", array[4]))
        if array[2] not in _ELEMENTS:
            raise DeclarationError(kernel, f"the elements of {array[3]} must be one of {', '.join(_ELEMENTS)}")
        if kind in ("OUT", "SCRATCH") and not all(sizes):
            raise DeclarationError(kernel, f"{array[3]} is {kind}, so it needs all its sizes")
        return Parameter(array[3], kind, _ELEMENTS[array[2]], sizes)
    if (scalar := _SCALAR.fullmatch(text)) and scalar[1] in _SCALARS:
        return Parameter(scalar[2], "SCALAR", _SCALARS[scalar[1]])
    allowed = "a Size, a float, a bool, or an array that is const, OUT, INOUT or SCRATCH"
    raise DeclarationError(kernel, f"`{text[:100]}` is not {allowed}")
