"""Qwen's vision tower in llama.cpp's library and in transformers."""

import ctypes
import time
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from build_tools.benchmark.tower import SIDE

_IMAGE_CHUNK = 1


class _ModelParams(ctypes.Structure):
    _fields_ = (("before", c_void_p * 9), ("vocab_only", c_bool), ("after", c_bool * 7))


class _ContextParams(ctypes.Structure):
    _fields_ = (
        *(("use_gpu", c_bool), ("device", c_void_p), ("print_timings", c_bool), ("n_threads", c_int)),
        *(("markers", c_char_p * 2), ("flash_attn_type", c_int), ("warmup", c_bool), ("token_limits", c_int * 2)),
        ("callbacks", c_void_p * 5),
    )


class _Text(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("length", c_size_t), ("add_special", c_bool), ("parse_special", c_bool))


class LlamaTower:
    def __init__(self, libraries: Path, mmproj: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(libraries / "libmtmd.so"))
        self._call("llama_backend_init")
        (settings := self._call("llama_model_default_params", result=_ModelParams)).vocab_only = True
        text_model = self._call("llama_model_load_from_file", bytes(_vocabulary(mmproj.parent.parent)), settings)
        settings = self._call("mtmd_context_params_default", result=_ContextParams)
        settings.use_gpu, settings.n_threads, settings.flash_attn_type = False, threads, 1  # That halves its time.
        self._context = self._call("mtmd_init_from_file", bytes(mmproj), text_model, settings)
        bitmap = self._call("mtmd_bitmap_init", SIDE, SIDE, np.random.default_rng(0).bytes(3 * SIDE**2))
        chunks, marker = self._call("mtmd_input_chunks_init"), self._call("mtmd_default_marker", result=c_char_p)
        text = ctypes.byref(_Text(marker, len(marker), False, True))
        self._call("mtmd_tokenize", self._context, chunks, text, ctypes.byref(bitmap), c_size_t(1))
        self._image = self._call("mtmd_input_chunks_get", chunks, c_size_t(1))
        assert self._call("mtmd_input_chunk_get_type", self._image, result=c_int) == _IMAGE_CHUNK
        assert self._call("mtmd_input_chunk_get_n_tokens", self._image, result=c_size_t) == (SIDE // 32) ** 2

    def seconds(self) -> float:
        start = time.perf_counter()
        if self._call("mtmd_encode_chunk", self._context, self._image, result=c_int):
            raise RuntimeError("llama.cpp could not encode the image")
        return time.perf_counter() - start

    def _call(self, name: str, *arguments: Any, result: Any = c_void_p) -> Any:
        (function := getattr(self._library, name)).restype = result
        return c_void_p(function(*arguments)) if result is c_void_p else function(*arguments)


def _vocabulary(folder: Path) -> Path:
    """The library needs one, for the markers around an image."""
    writer = gguf.GGUFWriter(file := folder / "markers.gguf", "qwen3")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*"abcdefghijkl", "ab", "<|vision_start|>", "<|vision_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 13 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges(["a b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return file


class TransformersTower:
    def __init__(self, dtype: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        config = transformers.Qwen3_5MoeConfig(vision_config={"out_hidden_size": 2048}).vision_config
        self._model = transformers.Qwen3_5MoeVisionModel._from_config(config, dtype=dtype).requires_grad_(False)
        side = SIDE // config.patch_size
        self._inputs = torch.randn(side**2, 6 * config.patch_size**2), torch.tensor([[1, side, side]])

    def seconds(self) -> float:
        start = time.perf_counter()
        self._model(*self._inputs)
        return time.perf_counter() - start
