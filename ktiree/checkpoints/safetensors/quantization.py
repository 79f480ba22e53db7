"""Reads what a safetensors checkpoint's config says of its quantization."""

from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json
from ktiree.errors import ArgumentError
from ktiree.utils import arguments
from ktiree.weights.schemes import Settings

OLDER_FILES = ("quantize_config.json", "quant_config.json")  # Of AutoGPTQ and AutoAWQ.
_METHODS = (
    "compressed-tensors",
    "gptq",
    "awq",
    "fp8",
    "fbgemm_fp8",
    "mxfp4",
    "mxfp8",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mxfp8",
    "modelopt_mixed",
    "auto-round",
)
_OTHER_NAMES = dict.fromkeys(("autoround", "auto_round", "intel/auto-round"), "auto-round")
_OTHER_NAMES |= dict.fromkeys(("auto-gptq", "gptqmodel", "gptq_marlin"), "gptq") | {"awq_marlin": "awq"}
# What the zero points start at, for each of AutoRound's formats. Only GPTQ's tensors depend on it.
_AUTO_ROUND_FORMATS = {"auto_round": 0, "auto_round:gptqmodel": 0, "auto_round:auto_gptq": 1}
_AUTO_ROUND_FORMATS |= dict.fromkeys(("auto_round:auto_awq", "auto_round:llm_compressor"), 1)
_ROTATIONS = ("transform_config", "rotation_config", "hadamard_config", "spinquant_config")


def read_settings(folder: Path, config: dict[str, Any]) -> Settings:
    """Refuses what the importers would take for something else."""
    given: dict[str, Any] = {}
    for name in OLDER_FILES:
        given |= read_json(folder / name, optional=True)
    given |= _table(config, "quantization_config") or _table(_table(config, "text_config"), "quantization_config")
    given = {key: value for key, value in given.items() if value is not None}  # Quantizers write null for unset.
    if (method := given.get("quant_method")) is not None:
        method = arguments.choice("quant_method", _OTHER_NAMES.get(str(method), method), _METHODS)
    for key in _ROTATIONS:
        arguments.require(not given.get(key), f"rotated weights ({key}) are not supported")
    if str(given.get("version", "gemm")).lower() != "gemm" and method in ("awq", None):
        raise ArgumentError(f"AWQ's version {given['version']!r} is not supported, only 'gemm'")
    file_format = given.get("checkpoint_format", given.get("format", "gptq") if method == "gptq" else "gptq")
    if method in ("gptq", None):
        arguments.choice("checkpoint_format", file_format, ["gptq", "gptq_v2"])
    zeros_start_at = 0 if file_format == "gptq_v2" else 1
    if method == "auto-round":
        packing = given.get("packing_format", given.get("backend"))  # Early releases wrote the latter.
        zeros_start_at = _AUTO_ROUND_FORMATS[arguments.choice("packing_format", packing, _AUTO_ROUND_FORMATS)]

    block = given.get("weight_block_size", Settings.block)
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise ArgumentError(f"weight_block_size must be two sizes, not {block!r}")
    height, width = (arguments.integer("weight_block_size", side, 1) for side in block)
    groups = _table(given, "config_groups")
    schemes = [_table(_table(groups, name), "weights") for name in groups]
    widths = [each.get("num_bits", 4) for each in schemes]
    is_mixed = 4 in widths and any(each.get("num_bits") == 8 and each.get("type", "int") == "int" for each in schemes)
    if (is_symmetric := given.get("sym", False)) not in (True, False):
        raise ArgumentError(f"sym must be true or false, not {is_symmetric!r}")
    return Settings(
        symmetric=bool(is_symmetric),
        zeros_start_at=zeros_start_at,
        block=(height, width),
        packed_bits=0 if is_mixed else 4 if 4 in widths or not widths else arguments.integer("num_bits", widths[0], 1),
    )


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if (table := parent.get(key)) is None:
        return {}
    if not isinstance(table, dict):
        raise ArgumentError(f"{key} must be an object")
    return table
