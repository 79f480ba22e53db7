"""Reads the source code that a user gives as text or as a path."""

import os
from typing import NamedTuple

from ktiree.errors import ArgumentError
from ktiree.utils.files import expanded

_MAX_SOURCE_BYTES = 2**26
_BYTECODE = b"ML\xefR"


class Source(NamedTuple):
    text: str
    name: str  # For error messages.


class OperatorSource(NamedTuple):
    """An operator's MLIR, and the C of any microkernels that it calls."""

    mlir: Source
    microkernels: Source | None = None


def read_operator_source(mlir: object, microkernels: object = None) -> OperatorSource:
    source = read_source(mlir)
    return OperatorSource(source, None if microkernels is None else read_source(microkernels, "microkernels", "the C"))


def read_source(given: object, argument: str = "mlir", text_name: str = "the operator") -> Source:
    """Reads code from text or from a path. A string with a brace or a newline is text."""
    if isinstance(given, str) and ("{" in given or "\n" in given):
        data, name = given.encode(errors="replace"), text_name
    elif isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        try:
            with expanded(name).open("rb") as file:
                data = file.read(_MAX_SOURCE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot read {name[:200]}: {getattr(error, 'strerror', error)}") from None
    else:
        raise ArgumentError(f"{argument} must be text or a path, not {type(given).__name__}")
    if len(data) > _MAX_SOURCE_BYTES:
        raise ArgumentError(f"{name} is larger than the limit of {_MAX_SOURCE_BYTES >> 20} MiB; pass data as arguments")
    if data.startswith(_BYTECODE):
        raise ArgumentError(f"{name} is MLIR bytecode; give its text, as of JAX's Exported.mlir_module()")
    return Source(data.decode("utf-8-sig", errors="replace"), name)
