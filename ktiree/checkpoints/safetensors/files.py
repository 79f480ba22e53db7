"""Lists the files and tensors of a safetensors checkpoint, single or sharded."""

import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ktiree.checkpoints.small_files import read_json, require_inside
from ktiree.checkpoints.stored import OpenFile, damaged, require_all
from ktiree.errors import CheckpointError
from ktiree.weights.stored_tensor import StoredTensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_LONGEST_HEADER = 10**8  # The format's own limit.

Wanted = Callable[[str], object]  # Tells by its name whether a tensor will be read.

_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}".upper(): np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def weight_files(folder: Path, wanted: Wanted = bool) -> list[Path]:
    """Lists the safetensors files that may hold wanted tensors, and checks that all others exist too."""
    # Saving a single file over a sharded checkpoint can leave its index behind. transformers prefers the file too.
    if (single := folder / SINGLE_FILE).exists():
        return require_all([single])
    if (index := folder / INDEX_FILE).exists():
        require_all([folder / name for name in shard_names(index)])
        return require_all([folder / name for name in shard_names(index, wanted)])
    return require_all(sorted(folder.glob("[!.]*.safetensors")))


def shard_names(index: Path, wanted: Wanted = bool) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index} must have a weight_map from tensors to file names")
    names = sorted({name for tensor, name in weight_map.items() if wanted(tensor)})
    for name in names:
        require_inside(index, name)
    return names


def read_header(file: OpenFile) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    try:
        if not file.fetch:
            # The library checks the header against the file, but tells no offsets, and reads no FP8 into NumPy.
            safe_open(file.path, framework="numpy")
        if (length := int.from_bytes(file.stream.read(8), "little")) > _LONGEST_HEADER:
            raise ValueError("its header is too large")
        return _tensors(file, json.loads(file.stream.read(length)), 8 + length)
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(file.path, error) from None


def _tensors(file: OpenFile, header: dict[str, Any], start: int) -> dict[str, StoredTensor]:
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, dtype = tuple(map(operator.index, entry["shape"])), _DTYPES.get(entry["dtype"])
        if entry["dtype"] == "F4" and shape:
            shape, dtype = (*shape[:-1], shape[-1] // 2), _DTYPES["U8"]
        # Any other type only has to show its name in an error.
        dtype = np.dtype([(entry["dtype"], "V0")]) if dtype is None else dtype
        tensor = file.tensor(start + entry["data_offsets"][0], shape, dtype, None)
        if tensor.offset + tensor.nbytes > file.size:
            raise ValueError(f"it ends before the tensor {name} does")
        tensors[name] = tensor
    return tensors
