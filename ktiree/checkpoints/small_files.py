"""Reads the text and JSON files of a checkpoint, however they were saved."""

import json
from pathlib import Path
from typing import IO, Any

from ktiree.errors import CheckpointError

_LARGEST = 2**28  # The largest real tokenizers are a tenth of this.


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        with path.open("rb") as stream:
            return read_stream(stream, path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def read_stream(stream: IO[bytes], name: object, errors: str = "strict") -> str:
    if len(data := stream.read(_LARGEST + 1)) > _LARGEST:
        raise CheckpointError(f"{name} is larger than the limit of {_LARGEST >> 20} MiB")
    try:
        # Windows tools write UTF-16, byte order marks and CRLF.
        return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{name} is not UTF-8 text ({error.reason} at byte {error.start})") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def require_inside(listing: Path, name: str) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listing} names a file outside its folder: {name}")
