"""Turns a row of logits into log-probabilities."""

from typing import NamedTuple

import numpy as np

from ktiree.runtime.buffers import Buffer, empty
from ktiree.runtime.execution import ExecutionContext

MAX_TOP_LOGPROBS = 20


class TokenLogprobs(NamedTuple):
    """A token's log-probability under the raw logits, before any penalty, bias, mask or temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # The most likely tokens at this position, best first.


def token_logprobs(execution: ExecutionContext, row: Buffer, token: int, alternatives: int) -> TokenLogprobs:
    """Returns the log-probabilities of `token` and the top `alternatives`. `row` is finite logits [1, vocabulary]."""
    logits = row.array[0]
    count = min(max(alternatives, 1), len(logits))
    ids, normalizer = Buffer(empty((1, count), np.int64)), Buffer(empty((1,), np.float32))
    execution.inline.call(execution.module("sampling"), "normalizers", row, count, ids, normalizer)
    tokens = [token, *ids.array[0, :alternatives].tolist()]
    own, *others = (logits[tokens] - normalizer.array[0]).tolist()
    return TokenLogprobs(token, own, dict(zip(tokens[1:], others, strict=True)))
