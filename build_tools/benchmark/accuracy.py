"""Measures how far Granite's predictions are from transformers' in float32, by weight format and kind of text."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import ktiree
from build_tools.benchmark.interleaving import Figures, Results
from build_tools.benchmark.models import GGUF_KIND, GRANITE, has_llama_cpp
from ktiree.runtime.buffers import Array

_FORMATS = ("bf16", "int8", "w8a8", "int6", "int5", "int4", "w4a8")
_ROOT = Path(__file__).parents[2]
_TEXTS = {
    "code": _ROOT / "ktiree/engine/scheduler.py",
    "prose": _ROOT / "docs/architecture.md",
    "memorized": Path("/usr/share/common-licenses/GPL-3"),
}
_WINDOW, _WINDOWS_PER_TEXT = 512, 2

Logits = Callable[[list[int]], Array]


def accuracy(runtime: ktiree.Runtime, folder: Path) -> Results:
    reference = _Reference()
    results = {"accuracy of float32": reference.figures(reference.expected)}
    for format in _FORMATS:
        with ktiree.load(GRANITE, weights=format, runtime=runtime) as model:
            results[f"accuracy of {format}"] = reference.compare(model.logits)
    if has_llama_cpp():
        from build_tools.benchmark.llama_model import gguf_file, llama_logits

        with ktiree.load(file := gguf_file(GRANITE, GGUF_KIND, folder), runtime=runtime) as model:
            results[f"accuracy of {GGUF_KIND}"] = reference.compare(model.logits)
        results[f"accuracy of {GGUF_KIND} in llama.cpp"] = reference.compare(llama_logits(file, runtime.threads))
    return results


class _Reference:
    def __init__(self) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        self._windows = {}
        for kind, path in _TEXTS.items():
            tokens = tokenizer(path.read_text()).input_ids[: _WINDOW * _WINDOWS_PER_TEXT]
            self._windows[kind] = torch.tensor(tokens).reshape(_WINDOWS_PER_TEXT, _WINDOW)
        with torch.inference_mode():
            self.expected = self._predict(lambda tokens: np.asarray(model(torch.tensor([tokens])).logits[0]))

    def compare(self, logits: Logits) -> Figures:
        return self.figures(self._predict(logits))

    def figures(self, predictions: dict[str, torch.Tensor]) -> Figures:
        """Returns the mean KL divergence on each text, and the perplexity over all texts."""
        figures, losses = {}, []
        for kind, windows in self._windows.items():
            found, following = predictions[kind], windows[:, _WINDOW // 2 + 1 :].flatten()
            divergence = torch.nn.functional.kl_div(found, self.expected[kind], reduction="batchmean", log_target=True)
            figures[f"KL on {kind}"] = float(divergence)
            losses.append(float(torch.nn.functional.nll_loss(found, following)))
        return figures | {"perplexity": math.exp(np.mean(losses))}

    def _predict(self, logits: Logits) -> dict[str, torch.Tensor]:
        return {kind: _predictions(logits, windows) for kind, windows in self._windows.items()}


def _predictions(logits: Logits, windows: torch.Tensor) -> torch.Tensor:
    """Returns the log-probabilities over the second half of each window, as `ktiree perplexity` does."""
    halves = [logits(window[:-1])[_WINDOW // 2 :] for window in windows.tolist()]
    return torch.from_numpy(np.concatenate(halves)).double().log_softmax(-1)
