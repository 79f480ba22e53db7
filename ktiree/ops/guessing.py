"""Chooses draft tokens under a request's own bans, biases, penalties and constraint."""

import math
from typing import Any, NamedTuple

import numpy as np

from ktiree.ops.sampling import NotFiniteError, Sampler
from ktiree.runtime.buffers import Array, Buffer, aligned, empty
from ktiree.tables.layouts import PADDING

_BANNING_BIAS = -100  # As in OpenAI's API.


class Guess(NamedTuple):
    token: int
    confidence: float  # Its probability among the tokens that were considered.


class Guesser(Sampler):
    """A greedy copy of a sampler. Recording a draft token in it leaves the original as it is."""

    def __init__(self, sampler: Sampler) -> None:
        counts = sampler._token_counts()
        vars(self).update(vars(sampler), _is_greedy=True, _mask=None, _presampled=None)
        vars(self).pop("_scratch", None)
        self._counts = counts and Buffer(_copy(counts.array))
        self._constraint = sampler._constraint and sampler._constraint.fork()

    def __call__(self, logits: Any) -> int:
        """Takes a draft model's logits, whose vocabulary may be padded more or less than this one."""
        row = empty((1, self._vocabulary), np.float32)
        shared = min(self._vocabulary, logits.array.size)
        row[:, :shared], row[:, shared:] = logits.array[:, :shared], -np.inf
        try:
            return super().__call__(Buffer(row))
        except NotFiniteError:
            if not np.isfinite(logits.array).all():
                raise
            return 0  # The draft has led where no token is allowed, so the model will not follow it this far.

    def allows(self, token: int) -> bool:
        counts, biases, mask = self._tables()
        is_banned = (counts and counts.array[0, token] < 0) or (biases and biases.array[0, token] <= _BANNING_BIAS)
        return not is_banned and (not mask or bool(mask.array[0, token // 32] >> token % 32 & 1))

    def guess(self, logits: Array, groups: Array) -> Guess | None:
        """Returns the likeliest token, given the logits of some groups of 32, or None if none of those may follow."""
        call, module = self._execution.inline.call, self._execution.module("sampling")
        row = Buffer(aligned(logits[None]))
        if any(tables := self._tables()):
            tokens = (PADDING * groups[:, None] + np.arange(PADDING)).reshape(-1)
            counts, biases, mask = (
                table and Buffer(aligned(table.array.take(indices, axis=1, mode="clip")))
                for table, indices in zip(tables, (tokens, tokens, groups), strict=True)
            )
            self._scratch.settings.array[0] = *self._next_settings(), *(0 if table else -1 for table in tables)
            operands = row, self._scratch.settings, counts or row, biases or row, mask or self._scratch.no_mask
            call(module, "penalize", *operands, row := Buffer(empty(row.array.shape, np.float32)))
        best, normalizer = Buffer(empty((1, 1), np.int64)), Buffer(empty((1,), np.float32))
        call(module, "normalizers", row, 1, best, normalizer)
        index = min(max(int(best.array[0, 0]), 0), len(logits) - 1)
        if not math.isfinite(logprob := float(row.array[0, index]) - float(normalizer.array[0])):
            return None
        return Guess(int(groups[index // PADDING]) * PADDING + index % PADDING, math.exp(min(logprob, 0)))


def _copy(array: Array) -> Array:
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy
