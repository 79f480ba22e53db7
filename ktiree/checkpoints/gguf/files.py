"""Finds the shards of a GGUF model, and reads their headers.

The `gguf` package's reader takes seconds over a vocabulary, and believes every count that it finds.
"""

import re
import struct
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ktiree.checkpoints.stored import OpenFile, damaged
from ktiree.errors import CheckpointError
from ktiree.weights.gguf_types import known_types, unknown_type
from ktiree.weights.stored_tensor import StoredTensor

_MAGIC = b"GGUF"
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# What lies beside a model: hidden files, vision encoders, importance matrices, and heads that draft for it.
_SIDECAR = re.compile(r"^\.|mmproj|(^|[-_.])imatrix(\.gguf$|_)|^(imatrix|mtp|eagle3|dflash|dspark)[-_.]", re.IGNORECASE)
_DRAFT_HEAD = re.compile(r"^mtp[-_.].*\.gguf$", re.IGNORECASE)
_MMPROJ = re.compile(r"^(?!\.).*mmproj.*\.gguf$", re.IGNORECASE)
_WORD = re.compile(r"[a-z0-9]+")
_NOT_MODEL = re.compile(r"(?<![a-z0-9])(gguf|mmproj|model|ud|i1|b?fp?(16|32)|([it]?q\d|(mx|nv)fp4)\w*)(?![a-z0-9])")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# Far above any real model.
_MAX_HEADER_BYTES, _MAX_TENSORS, _MAX_KEYS, _MAX_ITEMS = 2**28, 2**18, 2**16, 2**22


def is_gguf(file: Path) -> bool:
    if file.suffix.lower() == ".gguf":
        return True
    try:
        with file.open("rb") as stream:  # Ollama's files have no suffix.
            return stream.read(4) == _MAGIC
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None


def shard_names(name: str) -> list[str]:
    """Returns the names of all files of a split model, given the name of any one."""
    if not (match := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, max(int(match[2]), 1) + 1)]


def only_model(place: object, names: Iterable[str]) -> str | None:
    """Returns the first file of the GGUF model among these files, if there is one."""
    models = sorted({shard_names(name)[0] for name in names if _is_model(name)})
    if len(models) > 1:
        raise CheckpointError(f"{place} holds several GGUF models; name one of: {', '.join(models)}")
    return models[0] if models else None


def is_draft_head(file: Path) -> bool:
    return bool(_DRAFT_HEAD.search(file.name))


def is_mmproj(file: Path) -> bool:
    return bool(_MMPROJ.search(file.name))


def draft_heads(model: str, names: Iterable[str]) -> list[str]:
    """Lists the draft heads among these files, first those whose names are most like the model's."""
    heads = {shard_names(name)[0] for name in names if is_draft_head(Path(name))}
    return sorted(heads, key=lambda name: (-len(_words(name) & _words(model)), "q8_0" not in name.lower(), name))


def mmprojs(model: str, names: Collection[str]) -> list[str]:
    """Lists the mmproj files that may belong to a model, those with 16-bit weights first.

    Another model's tower could fit and give nonsense. So the file's name must be within the model's, or else name no
    model, and then all models among these files must have one name.
    """
    others = {frozenset(_words(name)) for name in names if _is_model(name)} - {frozenset(_words(model))}
    files = [name for name in names if is_mmproj(Path(name))]
    own = [name for name in files if _words(name) <= _words(model) and (_words(name) or not others)]
    return sorted(own, key=lambda name: (-len(_words(name)), "f16" not in name.lower(), name.lower()))


def _is_model(name: str) -> bool:
    return name.lower().endswith(".gguf") and not _SIDECAR.search(Path(name).name)


def _words(name: str) -> set[str]:
    """Returns the words of a file's name that tell its model."""
    return set(_WORD.findall(_NOT_MODEL.sub("", _SHARD.sub("", Path(name).name.lower()))))


def read_header(file: OpenFile) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Reads the metadata and the list of tensors, and checks that each tensor lies within the file."""
    try:
        return _Header(file).read()
    except (ValueError, struct.error) as error:
        raise damaged(file.path, error) from None


def own_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the architecture's keys without its name. A list with one value for all layers becomes that value."""
    prefix = f"{metadata.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: value[0] if isinstance(value, list) and len(set(value)) == 1 else value for key, value in own.items()}


class _Header:
    def __init__(self, file: OpenFile) -> None:
        self._file, self._read, self._size, self._stored = file.path, file.stream.read, file.size, file.tensor
        self._at, self._end = 0, min(file.size, _MAX_HEADER_BYTES)

    def read(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        if self._take(4) != _MAGIC:
            raise ValueError("it does not begin as a GGUF file does")
        if (version := self._number("I")) not in (2, 3):
            raise CheckpointError(f"{self._file} has GGUF version {version}; only 2 and 3, little-endian, are read")
        tensor_count, key_count = self._count("tensors", _MAX_TENSORS), self._count("keys", _MAX_KEYS)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        return metadata, {name: self._tensor(name, sizes, type, start + at) for name, sizes, type, at in entries}

    def _entry(self) -> tuple[str, list[int], int, int]:
        name, rank = self._string(), self._number("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"the tensor {name} has {rank} dimensions")
        return name, [self._number("Q") for _ in range(rank)], self._number("I"), self._number("Q")

    def _tensor(self, name: str, sizes: list[int], type_id: int, offset: int) -> StoredTensor:
        if type_id not in known_types():
            raise CheckpointError(f"{self._file}: the tensor {name} has {unknown_type(type_id)}")
        type = known_types()[type_id]
        if sizes[0] % type.block_values or 0 in sizes:
            raise ValueError(f"the tensor {name} has sizes {sizes}, which {type.name} cannot hold")
        shape = (*reversed(sizes[1:]), type.row_bytes(sizes[0]))
        tensor = self._stored(offset, shape, np.dtype(np.uint8), type.name)
        if offset + tensor.nbytes > self._size:
            raise ValueError(f"it ends before the tensor {name} does")
        return tensor

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._count("items in a list", _MAX_ITEMS)
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        dtype = np.dtype(self._code(kind))
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        return "<" + _NUMBERS[kind]

    def _count(self, what: str, most: int) -> int:
        if (count := int(self._number("Q"))) > most:
            raise ValueError(f"it declares {count:,} {what}, and the limit is {most:,}")
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > self._end:
            limit = "its end" if self._end < _MAX_HEADER_BYTES else f"the limit of {_MAX_HEADER_BYTES >> 20} MiB"
            raise ValueError(f"its header runs past {limit}")
        return self._read(size)
