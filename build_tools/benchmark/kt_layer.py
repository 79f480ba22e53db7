"""An expert layer in kt-kernel, through its extension module, which needs no torch or GPU."""

import importlib.util
import time
from pathlib import Path
from typing import Any

import numpy as np

from ktiree.cli.workloads import UNCACHED_BYTES, LayerShape
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.targets import cpu_flags

# kt-kernel's builds, best first, each with the last CPU flag that it needs.
_BUILDS = {"amx": "amx_int8", "avx512_bf16": "avx512_bf16", "avx512_vnni": "avx512_vnni", "avx2": "avx2"}
_Q4_K_BLOCK, _Q4_K_BYTES = 256, 144
_MOST_TOKENS = 512

_random = np.random.default_rng(0)


def installed_build() -> Path | None:
    """The best of kt-kernel's extension modules for this CPU."""
    package = importlib.util.find_spec("kt_kernel")
    if package is None or package.origin is None:
        return None
    usable = (name for name, flag in _BUILDS.items() if flag in cpu_flags())
    return next(
        (path for name in usable for path in Path(package.origin).parent.glob(f"_kt_kernel_ext_{name}.*")), None
    )


class KtLayer:
    """`method` is "RAWINT4", the same format as ktiree's int4, or "Q4_K", which has the same size."""

    def __init__(self, shape: LayerShape, method: str, threads: int) -> None:
        spec = importlib.util.spec_from_file_location("kt_kernel_ext", installed_build())
        assert spec and spec.loader
        self._extension: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._extension)
        pools = self._extension.WorkerPoolConfig()
        pools.subpool_count, pools.subpool_numa_map, pools.subpool_thread_count = 1, [0], [threads]
        self._shape, self._pool = shape, self._extension.CPUInfer(pools)
        self._borrowed: list[Array] = []
        layer_bytes = 3 * shape.experts * shape.hidden * shape.intermediate * 9 // 16
        self._layers = [self._load(method) for _ in range(-(-UNCACHED_BYTES // layer_bytes))]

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

    def _load(self, method: str) -> Any:
        shape, kinds = self._shape, self._extension.moe
        config = kinds.MOEConfig(shape.experts, shape.routes, shape.hidden, shape.intermediate, 0)
        config.pool, config.max_len = self._pool.backend_, _MOST_TOKENS
        layer = kinds.MOE(self._as_q4_k(config)) if method == "Q4_K" else self._int4_class()(self._as_int4(config))
        self._borrowed.append(identity := np.arange(shape.experts))
        self._run(layer.load_weights_task(identity.ctypes.data))
        return layer

    def _int4_class(self) -> Any:
        """The class that kt-kernel's own wrapper chooses."""
        kinds = self._extension.moe
        if hasattr(kinds, "AMXInt4_KGroup_MOE"):
            return kinds.AMXInt4_KGroup_MOE
        return kinds.AVXVNNI256RawInt4_MOE if "avx_vnni" in cpu_flags() else kinds.AVX2RawInt4_MOE

    def _as_int4(self, config: Any) -> Any:
        for name, (outputs, inputs) in zip(("gate", "up", "down"), self._shape.projections, strict=True):
            codes = _random.integers(0, 256, (outputs, inputs // 2), np.uint8)
            scales = np.full((outputs, inputs // 32), inputs**-0.5 / 4.6, FLOAT_TYPES["bf16"])
            for field, matrix in [(f"{name}_projs", codes), (f"{name}_scales", scales)]:
                setattr(config, field, [[expert.ctypes.data for expert in self._for_each_expert(matrix)]])
        config.quant_config.bits, config.quant_config.group_size, config.quant_config.zero_point = 4, 32, False
        return config

    def _as_q4_k(self, config: Any) -> Any:
        types = self._extension.kvcache.ggml_type
        for name, (outputs, inputs) in zip(("gate", "up", "down"), self._shape.projections, strict=True):
            blocks = _random.integers(0, 256, (outputs * inputs // _Q4_K_BLOCK, _Q4_K_BYTES), np.uint8)
            blocks[:, :4] = (np.array([1, 7.5]) * inputs**-0.5 / 200).astype(np.float16).view(np.uint8)
            setattr(config, f"{name}_proj", self._for_each_expert(blocks).ctypes.data)
            setattr(config, f"{name}_type", types.Q4_K)
        config.hidden_type = types.BF16
        config.m_block, config.group_min_len, config.group_max_len = 32, 10, _MOST_TOKENS
        return config

    def _for_each_expert(self, matrix: Array) -> Array:
        self._borrowed.append(stack := np.stack([matrix] * self._shape.experts))
        return stack

    def _run(self, task: Any) -> None:
        self._pool.submit(task)
        self._pool.sync()
