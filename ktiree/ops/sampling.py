"""Chooses tokens from logits."""

import numpy as np

from ktiree import arguments
from ktiree.runtime.buffers import Buffer, empty
from ktiree.runtime.device import Argument
from ktiree.runtime.runtime import Kernels

_COLDEST = 1e-30  # Below this, dividing by the temperature is no longer defined in float32.


class Sampler:
    """The settings and random state of one generation. Top-k applies before top-p, as in transformers."""

    def __init__(
        self, kernels: Kernels, *, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        self._kernels = kernels
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._top_k = 0 if top_k is None else arguments.integer("top_k", top_k, 0)
        self._top_p = 1.0 if top_p is None else arguments.real("top_p", top_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else arguments.integer("seed", seed, 0, 2**64 - 1))
        self._token = Buffer(empty((), np.int64))

    def __call__(self, logits: Buffer) -> int:
        """Chooses from float32 logits [vocabulary]."""
        if self._temperature < _COLDEST or self._top_p < _COLDEST:
            self._call("greedy", logits, self._token)
            return int(self._token.array)
        if 0 < self._top_k < logits.array.size:
            logits = self._filter("keep_top_k", logits, float(self._top_k))
        if self._top_p < 1:
            logits = self._filter("keep_top_p", logits, self._temperature, self._top_p)
        uniform = Buffer(empty(logits.array.shape, np.float32))
        self._random.random(dtype=np.float32, out=uniform.array)
        self._call("draw", logits, self._temperature, uniform, self._token)
        return int(self._token.array)

    def _filter(self, function: str, logits: Buffer, *settings: float) -> Buffer:
        kept = Buffer(empty(logits.array.shape, np.float32))
        self._call(function, logits, *settings, kept)
        return kept

    def _call(self, function: str, *operands: Argument) -> None:
        # One row is too little work to wake the workers for.
        self._kernels.inline.call(self._kernels.module("sampling"), function, *operands)
