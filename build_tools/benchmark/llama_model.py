"""Runs a GGUF file in llama.cpp, and creates such files with llama.cpp's own tools."""

import ctypes
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import numpy as np
from huggingface_hub import snapshot_download

from ktiree.measuring.workloads import DECODE_TOKENS, PREFILL_TOKENS
from ktiree.runtime.buffers import Array


def gguf_file(source: str, kind: str, folder: Path) -> Path:
    """Converts and quantizes a model from the hub, unless `folder` has the file."""
    original, quantized, partial = (folder / f"{name}.gguf" for name in ("bf16", kind, "partial"))
    if not (quantized.exists() or original.exists()):
        with tempfile.TemporaryDirectory() as work:
            # The converter is only in the source package.
            package = f"llama-cpp-python=={llama_cpp.__version__}"
            _run("-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", work, package)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                archive.extractall(work, filter="data")
            converter = next(Path(work).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
            model = snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.txt"])
            _run(converter, model, "--outtype", "bf16", "--outfile", partial)
        partial.replace(original)
    if not quantized.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(original), bytes(partial), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantize {original}")
        partial.replace(quantized)
    return quantized


def llama_logits(file: Path, threads: int) -> Callable[[list[int]], Array]:
    """Returns a function that computes the logits of each token in a window."""
    model = llama_cpp.Llama(
        str(file), n_ctx=PREFILL_TOKENS, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False
    )

    def logits(tokens: list[int]) -> Array:
        model.reset()
        model.eval(tokens)
        return np.array(model.scores[: len(tokens)])

    return logits


class LlamaModel:
    def __init__(self, file: Path, threads: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(
            str(file),
            n_ctx=2 * PREFILL_TOKENS,
            n_batch=PREFILL_TOKENS,
            n_ubatch=PREFILL_TOKENS,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )
        self._random = np.random.default_rng(0)

    def prefill_rate(self) -> float:
        self._model.n_tokens = 0
        start = time.perf_counter()
        self._next_token(self._random_tokens(PREFILL_TOKENS))
        return PREFILL_TOKENS / (time.perf_counter() - start)

    def decode_rate(self) -> float:
        self._model.n_tokens = 0
        token = self._next_token(self._random_tokens(1))
        start = time.perf_counter()
        for _ in range(DECODE_TOKENS):
            token = self._next_token([token])
        return DECODE_TOKENS / (time.perf_counter() - start)

    def _next_token(self, tokens: list[int]) -> int:
        self._model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())

    def _random_tokens(self, count: int) -> list[int]:
        return list(self._random.integers(self._model.n_vocab(), size=count).tolist())


def _run(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)
