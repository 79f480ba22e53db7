"""Integer handles for objects, because torch's custom operators take only tensors and numbers."""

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
        """Omits the handle, so that a copy gets a new one."""
        return {name: value for name, value in vars(self).items() if name != "_handle"}


def handle_of(owner: HasHandle) -> int:
    return owner._handle


def owner_of(handle: int) -> Any:
    if (owner := _objects.get(handle)) is None:
        raise ArgumentError(f"no object has the handle {handle}")
    return owner


def is_tracing() -> bool:
    """Tells whether `torch.compile` or `torch.export` is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())
