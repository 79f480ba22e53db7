"""kt-kernel's view of weights: its `method` names, its buffers for GPUs, and its converted folders."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ktiree.checkpoints.safetensors.files import read_header
from ktiree.checkpoints.stored import open_local
from ktiree.errors import ArgumentError, CheckpointError
from ktiree.ops.export import ExpertExport
from ktiree.ops.moe import MoE, gated_of
from ktiree.runtime.buffers import Array
from ktiree.utils import arguments

# The format that each method quantizes to. The other methods keep the checkpoint's format.
_QUANTIZING = {"AMXINT4": "int4", "AMXINT8": "int8", "MOE_INT4": "int4", "MOE_INT8": "int8"}
_KEEPING = ("RAWINT4", "FP8", "FP8_PERCHANNEL", "BF16", "GPTQ_INT4", "MXFP4", "MXFP8", "NVFP4", "LLAMAFILE")


def format_of(method: str) -> str | None:
    return _QUANTIZING.get(arguments.choice("method", method, [*_QUANTIZING, *_KEEPING]))


def write_expert(moe: MoE, method: str, expert: int, ranks: int, buffers: Mapping[str, Sequence[Any]]) -> None:
    """Exports an expert into each rank's `buffers`, with the scale types that SGLang expects: bf16 for MXFP4."""

    def destinations(name: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> list[Array]:
        if len(buffers[name]) != ranks:
            raise ArgumentError(f"there must be a {name} buffer for each of the {ranks} ranks")
        size = shape[0] * shape[1] * dtype.itemsize
        memories = ((ctypes.c_char * size).from_address(_address(name, each, size)) for each in buffers[name])
        return [np.frombuffer(memoryview(memory), dtype).reshape(shape) for memory in memories]

    gated = gated_of(moe)
    expert = arguments.integer("expert_id", expert, 0, gated.packings[0].shape[0] - 1)
    export = ExpertExport(gated, expert, arguments.integer("gpu_tp_count", ranks, 1), as_mx=method == "MXFP8")
    if gated.packings[0].layout.name == "mxfp4":
        exponents = (each.view(ml_dtypes.float8_e8m0fnu) for each in export.converted_scales)
        export.converted_scales = [each.astype(ml_dtypes.bfloat16) for each in exponents]
    export.write(destinations)


def refuse_converted(folder: Path) -> None:
    """Rejects weights that kt-kernel has converted. They are in its tile order, split for a fixed number of nodes."""
    files = sorted(folder.glob("*.safetensors"))
    # Its expert files sort after its other files.
    names = (name for file in files[:1] + files[-1:] for name in _tensor_names(file))
    if any(folder.glob("_layer_*/_numa_*")) or any("_exps." in name and ".numa." in name for name in names):
        raise CheckpointError(
            f"{folder} was converted by kt-kernel, whose tiles ktiree does not read; give the original checkpoint "
            "as weight_path, or convert that once with: ktiree bundle ORIGINAL -o FOLDER --weights int4"
        )


def _tensor_names(file: Path) -> list[str]:
    with open_local(file) as opened:
        return list(read_header(opened))


def _address(name: str, buffer: Any, size: int) -> int:
    if not isinstance(buffer, torch.Tensor):
        return arguments.integer(f"the address of a {name} buffer", buffer, 4096, 2**63)
    if buffer.device.type != "cpu" or not buffer.is_contiguous() or buffer.nbytes < size:
        raise ArgumentError(f"a {name} buffer must be contiguous, on the CPU, and of at least {size} bytes")
    return int(buffer.data_ptr())
