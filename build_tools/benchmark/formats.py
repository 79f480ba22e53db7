"""Creates random matrices in each checkpoint format that both ktiree and kt-kernel read."""

import gguf
import ml_dtypes
import numpy as np

import ktiree
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.runtime.runtime import execution_of
from ktiree.weights.gguf_types import gguf_matrix
from ktiree.weights.pack import plan_import
from ktiree.weights.schemes import Settings, import_matrix
from ktiree.weights.weight import pack

GGUF_TYPES = ("Q4_0", "Q4_K", "Q6_K", "Q8_0")
FORMATS = ("int4", "int8", "bf16", "fp8", "fp8-row", "mxfp4", *GGUF_TYPES)

_random = np.random.default_rng(0)


def random_matrix(format: str, outputs: int, inputs: int) -> tuple[Array, Array | None]:
    """Returns codes and any scales that keep activations near 1. int8 is given as bf16, for each engine to quantize."""
    unit, bf16 = inputs**-0.5, FLOAT_TYPES["bf16"]
    if format in GGUF_TYPES:
        kind = gguf.GGMLQuantizationType[format]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = _random.integers(0, 256, (outputs * inputs // values, size), np.uint8)
        scales = blocks[:, 208:] if format == "Q6_K" else blocks[:, : 4 if format == "Q4_K" else 2]
        scales.view(np.float16)[:] = [1, 7.5] if format == "Q4_K" else 1
        scales.view(np.float16)[:] *= unit / gguf.dequantize(blocks[:64], kind).std()
        return blocks.reshape(outputs, -1), None
    if format in ("int4", "mxfp4"):
        scale = np.asarray(unit / 4.6, bf16) if format == "int4" else np.asarray(unit / 3, ml_dtypes.float8_e8m0fnu)
        return _random.integers(0, 256, (outputs, inputs // 2), np.uint8), np.full((outputs, inputs // 32), scale)
    normal = _random.standard_normal((outputs, inputs), np.float32)
    if format in ("int8", "bf16"):
        return (normal * unit).astype(bf16), None
    blocks_shape = (outputs // 128, inputs // 128) if format == "fp8" else (outputs, 1)
    return (64 * normal).astype(ml_dtypes.float8_e4m3fn), np.full(blocks_shape, unit / 64, np.float32)


def random_weight(format: str, runtime: ktiree.Runtime, experts: int, outputs: int, inputs: int) -> ktiree.Weight:
    codes, scales = random_matrix(format, outputs, inputs)
    if format in GGUF_TYPES:
        matrix = gguf_matrix(format, codes, format)
    else:
        parts = {"weight_packed" if format == "int4" else "weight": codes}
        matrix = import_matrix(format, parts if scales is None else parts | {"weight_scale": scales}, Settings())
    return pack(
        plan_import([matrix] * experts, (experts,), "int8" if format == "int8" else None), execution_of(runtime)
    )
