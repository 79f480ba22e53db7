"""What kt-kernel's methods and weight folders mean to ktiree."""

from pathlib import Path

from ktiree import arguments
from ktiree.checkpoints.safetensors.files import read_header
from ktiree.checkpoints.stored import open_local
from ktiree.errors import CheckpointError

# The format that each method converts to. The others keep what the checkpoint has.
_QUANTIZING = {"AMXINT4": "int4", "AMXINT8": "int8", "MOE_INT4": "int4", "MOE_INT8": "int8"}
_KEEPING = ("RAWINT4", "FP8", "FP8_PERCHANNEL", "BF16", "GPTQ_INT4", "MXFP4", "MXFP8", "NVFP4", "LLAMAFILE")


def format_of(method: str) -> str | None:
    return _QUANTIZING.get(arguments.choice("method", method, [*_QUANTIZING, *_KEEPING]))


def refuse_converted(folder: Path) -> None:
    """kt-kernel's own conversions hold its tiles' byte order, cut for one number of NUMA nodes."""
    files = sorted(folder.glob("*.safetensors"))
    # Its files of experts come after those of the other tensors.
    names = (name for file in files[:1] + files[-1:] for name in _tensor_names(file))
    if any(folder.glob("_layer_*/_numa_*")) or any("_exps." in name and ".numa." in name for name in names):
        raise CheckpointError(
            f"{folder} was converted by kt-kernel, whose tiles ktiree does not read; give the original checkpoint "
            "as weight_path, or convert that once with: ktiree bundle ORIGINAL -o FOLDER --weights int4"
        )


def _tensor_names(file: Path) -> list[str]:
    with open_local(file) as opened:
        return list(read_header(opened))
