"""The loop that turns a prompt into tokens."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ktiree.engine.decoder import Decoder
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Buffer


@dataclass
class Statistics:
    prefilled: int = 0  # Prompt tokens that were not in the cache.
    prefill_seconds: float = 0.0
    decoded: int = 0  # Steps after the first token.
    decode_seconds: float = 0.0
    ended: bool = False  # By an end token, not by a limit.

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.prefilled / self.prefill_seconds if self.prefilled else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return self.decoded / self.decode_seconds if self.decoded else 0.0


def generate_tokens(
    decoder: Decoder,
    prompt: list[int],
    sampler: Sampler,
    max_tokens: int,
    end_tokens: Collection[int],
    statistics: Statistics,
) -> Iterator[int]:
    """Yields tokens until an end token, `max_tokens` or the end of the context."""
    logits = decoder.logits_buffer(1)
    row = Buffer(logits.array[0])
    history = decoder.begin(prompt)
    try:
        pending = prompt[len(history.tokens) :]
        for count in range(min(max_tokens, decoder.context - len(prompt) + 1)):
            start = time.perf_counter()
            if count:
                decoder.decode(history, pending[0], logits)
            else:
                decoder.extend(history, pending, logits)
            token = sampler(row)
            seconds = time.perf_counter() - start
            if count:
                statistics.decoded, statistics.decode_seconds = count, statistics.decode_seconds + seconds
            else:
                statistics.prefilled, statistics.prefill_seconds = len(pending), seconds
            if token in end_tokens:
                statistics.ended = True
                return
            yield token
            pending = [token]
    finally:
        decoder.finish(history)
