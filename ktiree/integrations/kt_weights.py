"""Maps kt-kernel's `method` names to ktiree's formats, and detects its converted weight folders."""

from pathlib import Path

import ml_dtypes

from ktiree.checkpoints.safetensors.files import read_header
from ktiree.checkpoints.stored import open_local
from ktiree.errors import CheckpointError
from ktiree.ops.export import export_experts
from ktiree.ops.moe import MoE, gated_of
from ktiree.runtime.buffers import Array
from ktiree.utils import arguments

# The format that each method quantizes to. The other methods keep the checkpoint's format.
_QUANTIZING = {"AMXINT4": "int4", "AMXINT8": "int8", "MOE_INT4": "int4", "MOE_INT8": "int8"}
_KEEPING = ("RAWINT4", "FP8", "FP8_PERCHANNEL", "BF16", "GPTQ_INT4", "MXFP4", "MXFP8", "NVFP4", "LLAMAFILE")


def format_of(method: str) -> str | None:
    return _QUANTIZING.get(arguments.choice("method", method, [*_QUANTIZING, *_KEEPING]))


def exported(moe: MoE, method: str, expert: int, ranks: int) -> list[dict[str, Array]]:
    """Exports an expert like `MoE.export`, but with the scale types that SGLang expects, such as bf16 for MXFP4."""
    gated = gated_of(moe)
    expert = arguments.integer("expert_id", expert, 0, gated.packings[0].shape[0] - 1)
    by_rank = export_experts(gated, [expert], arguments.integer("gpu_tp_count", ranks, 1), as_mx=method == "MXFP8")
    for arrays in by_rank if gated.packings[0].layout.name == "mxfp4" else ():
        for name in ("w13_scale", "w2_scale"):
            arrays[name] = arrays[name].view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)
    return by_rank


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
