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
)


def read_settings(folder: Path, config: dict[str, Any]) -> Settings:
    """Refuses what the importers would take for something else."""
    given: dict[str, Any] = {}
    for name in OLDER_FILES:
        given |= read_json(folder / name, optional=True)
    given |= _table(config, "quantization_config") or _table(_table(config, "text_config"), "quantization_config")
    given = {key: value for key, value in given.items() if value is not None}  # Quantizers write null for unset.
    if (method := given.get("quant_method")) is not None:
        arguments.choice("quant_method", method, _METHODS)
    if given.get("transform_config"):
        raise ArgumentError("rotated weights (transform_config) are not supported")
    if str(given.get("version", "gemm")).lower() != "gemm" and method in ("awq", None):
        raise ArgumentError(f"AWQ's version {given['version']!r} is not supported, only 'gemm'")
    file_format = given.get("checkpoint_format", given.get("format", "gptq") if method == "gptq" else "gptq")
    if method in ("gptq", None):
        arguments.choice("checkpoint_format", file_format, ["gptq", "gptq_v2"])

    block = given.get("weight_block_size", Settings.block)
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise ArgumentError(f"weight_block_size must be two sizes, not {block!r}")
    height, width = (arguments.integer("weight_block_size", side, 1) for side in block)
    groups = _table(given, "config_groups")
    widths = [_table(_table(groups, name), "weights").get("num_bits", 4) for name in groups]
    if (is_symmetric := given.get("sym", False)) not in (True, False):
        raise ArgumentError(f"sym must be true or false, not {is_symmetric!r}")
    return Settings(
        symmetric=bool(is_symmetric),
        zeros_start_at=0 if file_format == "gptq_v2" else 1,
        block=(height, width),
        packed_bits=4 if 4 in widths or not widths else arguments.integer("num_bits", widths[0], 1),
    )


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if (table := parent.get(key)) is None:
        return {}
    if not isinstance(table, dict):
        raise ArgumentError(f"{key} must be an object")
    return table
