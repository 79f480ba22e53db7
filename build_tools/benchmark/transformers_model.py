"""Runs a model in transformers, optionally with ktiree's experts."""

import time

import torch
import transformers

import ktiree
from ktiree.integrations.transformers import pack_experts
from ktiree.measuring.workloads import PREFILL_TOKENS

_DECODE_TOKENS = 8


class TransformersModel:
    def __init__(self, source: str, dtype: str, threads: int, ktiree_weights: str | None = None) -> None:
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        if ktiree_weights:
            pack_experts(self._model, weights=ktiree_weights, runtime=ktiree.Runtime(threads=threads))

    def prefill_rate(self, experts: str) -> float:
        return self._rate(experts, steps=1, tokens_per_step=PREFILL_TOKENS)

    def decode_rate(self, experts: str) -> float:
        return self._rate(experts, steps=_DECODE_TOKENS, tokens_per_step=1)

    def _rate(self, experts: str, steps: int, tokens_per_step: int) -> float:
        self._model.set_experts_implementation(experts)
        inputs = torch.randint(self._model.config.vocab_size, (steps, 1, tokens_per_step))
        cache = transformers.DynamicCache(config=self._model.config)
        start = time.perf_counter()
        with torch.inference_mode():
            for tokens in inputs:
                self._model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        return steps * tokens_per_step / (time.perf_counter() - start)
