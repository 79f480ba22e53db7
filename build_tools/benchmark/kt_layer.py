"""An expert layer in kt-kernel, through its extension module, which needs no torch or GPU."""

import importlib.util
import time
from pathlib import Path
from typing import Any

import numpy as np

from build_tools.benchmark.formats import GGUF_TYPES, random_matrix
from ktiree.measuring.workloads import UNCACHED_BYTES, LayerShape
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.targets import cpu_flags

# kt-kernel's builds, best first, each with the last CPU flag that it needs.
_BUILDS = {
    "amx": "amx_int8",
    "avx512_bf16": "avx512_bf16",
    "avx512_vnni": "avx512_vnni",
    "avx512_base": "avx512bw",
    "avx2": "avx2",
}
_MAX_TOKENS = 512
# For each format, the classes that kt-kernel's wrapper tries in turn, and the bits and group size that it gives them.
_KERNELS = {
    "int4": (["AMXInt4_KGroup_MOE", "AVXVNNI256RawInt4_MOE", "AVX2RawInt4_MOE"], 4, 32),
    "int4-blocked": (["AMXInt4_KGroupBlocked_MOE"], 4, 32),  # What KT_RAWINT4_BACKEND=amx_blocked chooses.
    "int8": (["AMXInt8_MOE"], 0, 0),
    "bf16": (["AMXBF16_MOE", "AVX2BF16_MOE"], 0, 0),
    "fp8": (["AMXFP8_MOE", "AVX2FP8_MOE"], 8, 128),
    "fp8-row": (["AMXFP8PerChannel_MOE"], 8, 0),
    "mxfp4": (["AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"], 4, 32),
} | dict.fromkeys(GGUF_TYPES, (["MOE"], 0, 0))


def installed_build(target: str) -> Path | None:
    """Returns kt-kernel's best extension module for this CPU, or its AVX2 module if our target is `avx2`."""
    package = importlib.util.find_spec("kt_kernel")
    if package is None or package.origin is None:
        return None
    usable = (name for name, flag in _BUILDS.items() if flag in cpu_flags() and (target != "avx2" or name == target))
    return next(
        (path for name in usable for path in Path(package.origin).parent.glob(f"_kt_kernel_ext_{name}.*")), None
    )


class KtLayer:
    """kt-kernel's expert layer. The constructor raises `NotImplementedError` if the build lacks the format."""

    def __init__(self, build: Path, shape: LayerShape, format: str, threads: int) -> None:
        spec = importlib.util.spec_from_file_location("kt_kernel_ext", build)
        assert spec and spec.loader
        self._extension: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._extension)
        # Checked before any thread starts, since running threads would keep this object from being destroyed.
        names = (name for name in _KERNELS[format][0] if "VNNI" not in name or "avx_vnni" in cpu_flags())
        self._class: Any = next(filter(None, (getattr(self._extension.moe, name, None) for name in names)), None)
        if self._class is None:
            raise NotImplementedError(format)
        pools = self._extension.WorkerPoolConfig()
        pools.subpool_count, pools.subpool_numa_map, pools.subpool_thread_count = 1, [0], [threads]
        self._shape, self._pool = shape, self._extension.CPUInfer(pools)
        self._borrowed: list[Array] = []
        self._matrices = [random_matrix(format.removesuffix("-blocked"), *size) for size in shape.projections]
        layer_bytes = shape.experts * sum(codes.nbytes for codes, _ in self._matrices) // (2 if format == "int8" else 1)
        self._layers = [self._load(format) for _ in range(-(-UNCACHED_BYTES // layer_bytes))]

    def seconds(self, tokens: int) -> float:
        self._layers.append(layer := self._layers.pop(0))
        x, ids, weights = self._shape.inputs(tokens)
        count, y = np.array([tokens], np.int32), np.full_like(x, np.nan)
        addresses = [array.ctypes.data for array in (ids, weights, x, y)]
        start = time.perf_counter()
        self._run(layer.forward_task(count.ctypes.data, self._shape.routes, *addresses, False))
        seconds = time.perf_counter() - start
        if not (np.isfinite(y.astype(np.float32)).all() and y.any()):
            raise RuntimeError("kt-kernel gave no result, so its time means nothing")
        return seconds

    def _load(self, format: str) -> Any:
        shape, kinds, types = self._shape, self._extension.moe, self._extension.kvcache.ggml_type
        _, bits, group_size = _KERNELS[format]
        config = kinds.MOEConfig(shape.experts, shape.routes, shape.hidden, shape.intermediate, 0)
        config.pool, config.max_len = self._pool.backend_, _MAX_TOKENS
        for name, (codes, scales) in zip(("gate", "up", "down"), self._matrices, strict=True):
            if format in (*GGUF_TYPES, "int8"):
                setattr(config, f"{name}_proj", self._for_each_expert(codes).ctypes.data)
                continue
            if format == "mxfp4" and scales is not None:
                scales = scales.astype(FLOAT_TYPES["bf16"])
            for field, matrix in [(f"{name}_projs", codes), (f"{name}_scales", scales)]:
                addresses = [] if matrix is None else [each.ctypes.data for each in self._for_each_expert(matrix)]
                setattr(config, field, [addresses or [0] * shape.experts])
        if format in GGUF_TYPES:
            config.gate_type = config.up_type = config.down_type = getattr(types, format)
            config.hidden_type = types.BF16
            config.m_block, config.group_min_len, config.group_max_len = 32, 10, _MAX_TOKENS
        elif bits:
            settings = config.quant_config
            settings.bits, settings.group_size, settings.zero_point = bits, group_size, False
            settings.per_channel = format == "fp8-row"
        layer = self._class(config)
        self._borrowed.append(identity := np.arange(shape.experts))
        self._run(layer.load_weights_task(identity.ctypes.data))
        return layer

    def _for_each_expert(self, matrix: Array) -> Array:
        self._borrowed.append(stack := np.stack([matrix] * self._shape.experts))
        return stack

    def _run(self, task: Any) -> None:
        self._pool.submit(task)
        self._pool.sync()
