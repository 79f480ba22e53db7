"""Numbers that stand for objects in torch's custom operators, which take only tensors and numbers."""

import itertools
import sys
import weakref
from typing import Any, Self

from ktiree.errors import ArgumentError

_objects: "weakref.WeakValueDictionary[int, HasHandle]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class HasHandle:
    _handle: int

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        made = super().__new__(cls)
        made._handle = next(_numbers)
        _objects[made._handle] = made
        return made

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a handle of its own."""
        return {name: value for name, value in vars(self).items() if name != "_handle"}


def handle_of(owner: HasHandle) -> int:
    return owner._handle


def owner_of(handle: int) -> Any:
    if (owner := _objects.get(handle)) is None:
        raise ArgumentError(f"no object has the handle {handle}")
    return owner


def is_traced() -> bool:
    """Whether `torch.compile` or `torch.export` is following the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())
