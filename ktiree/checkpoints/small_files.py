"""Reads the text and JSON files of a checkpoint, up to a limit of size."""

import json
from pathlib import Path
from typing import IO, Any

from ktiree.errors import CheckpointError

_LARGEST = 2**28  # The largest real tokenizers are a tenth of this.


def read_text(path: Path) -> str:
    return _decoded(_read_file(path), path)


def read_stream(stream: IO[bytes], name: object, errors: str = "strict") -> str:
    return _decoded(_read_all(stream, name), name, errors)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(_read_file(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def require_inside(listing: Path, name: str) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listing} names a file outside its folder: {name}")


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        with path.open("rb") as stream:
            return _read_all(stream, path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def _read_all(stream: IO[bytes], name: object) -> bytes:
    if len(data := stream.read(_LARGEST + 1)) > _LARGEST:
        raise CheckpointError(f"{name} is larger than the limit of {_LARGEST >> 20} MiB")
    return data


def _decoded(data: bytes, name: object, errors: str = "strict") -> str:
    try:
        return data.decode("utf-8-sig", errors).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{name} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from None
