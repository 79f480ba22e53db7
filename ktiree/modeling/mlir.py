"""MLIR's types and values, and the functions that a text defines."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_ALIAS = re.compile(r"^(!\w+) = (\S+)", re.MULTILINE)
_FUNCTION = re.compile(r"util\.func private @(\w+)\(([^)]*)\)\s*-> \(?([^{)]+)")
_PRIVATE = re.compile(r"^(?:util\.func|stream\.executable) private (@[\w.]+).*?^}\n", re.MULTILINE | re.DOTALL)
_SYMBOL = re.compile(r"@[\w.]+")
_PARAMETER = re.compile(r"%(\w+): ([^,\s]+)")


@dataclass(frozen=True)
class Type:
    """A scalar type or, with a shape, a tensor type. None stands for a dynamic size."""

    element: str
    shape: tuple[int | None, ...] | None = None

    def __str__(self) -> str:
        if self.shape is None:
            return self.element
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.shape)
        return f"tensor<{sizes}{self.element}>"

    def is_compatible(self, other: "Type") -> bool:
        """Tells whether the two types differ at most in which of their sizes are static."""
        if self.shape is None or other.shape is None:
            return self == other
        if self.element != other.element or len(self.shape) != len(other.shape):
            return False
        return all(None in sizes or sizes[0] == sizes[1] for sizes in zip(self.shape, other.shape, strict=True))


INDEX = Type("index")


def tensor(element: str, *shape: int | None) -> Type:
    return Type(element, shape)


@dataclass(frozen=True)
class Value:
    """An SSA value, which prints as its name."""

    name: str
    type: Type
    quantized: "Quantized | None" = None

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.type.shape or ()

    def __str__(self) -> str:
        return self.name


class Quantized(NamedTuple):
    """Activations in the format that a matmul's microkernel reads, with so many words for each 32 channels."""

    rows: Value
    words: int


class Signature(NamedTuple):
    parameters: dict[str, Type]
    results: list[Type]


def read_signatures(text: str) -> dict[str, Signature]:
    """Returns the signature of each private function that `text` defines."""
    aliases = dict(_ALIAS.findall(text))

    def parse(spelling: str) -> Type:
        spelling = aliases.get(spelling, spelling)
        if not spelling.startswith("tensor<"):
            return Type(spelling)
        *sizes, element = spelling.removeprefix("tensor<").removesuffix(">").split("x")
        return tensor(element, *(None if size == "?" else int(size) for size in sizes))

    return {
        name: Signature(
            {parameter: parse(spelling) for parameter, spelling in _PARAMETER.findall(parameters)},
            [parse(spelling.strip()) for spelling in results.split(",")],
        )
        for name, parameters, results in _FUNCTION.findall(text)
    }


def without_unused(text: str) -> str:
    """Drops the private functions and executables that nothing reaches. IREE would run many passes on them first."""
    definitions = {each[1]: each[0] for each in _PRIVATE.finditer(text)}
    reached, unread = set[str](), [_PRIVATE.sub("", text)]
    while unread:
        found = (definitions.keys() & _SYMBOL.findall(unread.pop())) - reached
        reached |= found
        unread += (definitions[name] for name in found)
    return _PRIVATE.sub(lambda each: each[0] if each[1] in reached else "", text)
