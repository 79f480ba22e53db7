"""The forward pass: one compiled call per step, over a paged cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ktiree.checkpoints.manifest import Contents
from ktiree.errors import Error
from ktiree.runtime.buffers import Array, Buffer, Staging, empty
from ktiree.runtime.modules import Module
from ktiree.runtime.paged_cache import PagedCache, attention_chunk
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Kernels
from ktiree.targets import Target

_CHUNK_TOKENS = 512  # Bounds the scratch memory, and how long Ctrl-C waits.
_MOST_LOGITS = 2**23  # Per call, when every row's are wanted.


@dataclass
class History:
    """The tokens of one sequence that are in the cache, and their blocks."""

    tokens: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)


class Decoder:
    """Any number of histories share its cache, and their steps take turns."""

    def __init__(self, contents: Contents, module: Module, target: Target, kernels: Kernels, context: int) -> None:
        """The module's target may be lower than that of `kernels`, if it is the best that a bundle has."""
        self.contents, self.target, self.kernels, self.context = contents, target, kernels, context
        model = self.architecture = contents.architecture
        cache = PagedCache(model.layers, *model.cache_shape, context)
        self._loaded: tuple[Module, PagedCache] | None = module, cache
        self._finished: list[History] = []
        self._ids, self._picks = Staging(np.int64), Staging(np.int64)
        self._lock = Lock()

    def begin(self, prompt: Sequence[int] = ()) -> History:
        """A history that holds as much of `prompt` as the last finished one did, short of its last token."""
        with self._lock:
            pool = self._open()[1].pool
            history = self._finished.pop() if self._finished else History()
            shared = 0
            while shared < min(len(history.tokens), len(prompt) - 1) and history.tokens[shared] == prompt[shared]:
                shared += 1
            del history.tokens[shared:]
            pool.truncate(history.table, shared)
            return history

    def finish(self, history: History) -> None:
        """Gives a history up. It takes no lock, as the garbage collector may be the caller."""
        self._finished.append(history)

    def logits_buffer(self, rows: int) -> Buffer:
        return Buffer(empty((rows, self.architecture.vocabulary), np.float32))

    def extend(self, history: History, tokens: Sequence[int], logits: Buffer) -> None:
        """Adds tokens to a history, and fills a row of `logits` with those that follow the last."""
        for chunk in self._chunks(history, tokens, _CHUNK_TOKENS):
            self._step(history, chunk, logits)

    def all_logits(self, history: History, tokens: Sequence[int]) -> Array:
        """Adds tokens to a history, and returns the logits that follow each."""
        vocabulary = self.architecture.vocabulary
        result, done = np.empty((len(tokens), vocabulary), np.float32), 0
        for chunk in self._chunks(history, tokens, min(_CHUNK_TOKENS, _MOST_LOGITS // vocabulary)):
            self._step(history, chunk, logits := self.logits_buffer(len(chunk)))
            result[done : (done := done + len(chunk))] = logits.array
        return result

    def close(self) -> None:
        with self._lock:
            self._loaded = None

    def _chunks(self, history: History, tokens: Sequence[int], most: int) -> Iterator[Sequence[int]]:
        length = max(1, len(history.tokens) + len(tokens))
        size = attention_chunk(self.target, self.architecture.query_heads, length, most)
        return (tokens[start : start + size] for start in range(0, len(tokens), size))

    def _step(self, history: History, tokens: Sequence[int], logits: Buffer) -> None:
        """Fills `logits` for as many of the last tokens as it has rows."""
        with self._lock:
            module, cache = self._open()
            while self._finished:
                cache.pool.truncate(self._finished.pop().table, 0)
            start, end = len(history.tokens), len(history.tokens) + len(tokens)
            cache.make_writable(history.table, start, end)
            ids = self._ids.holding(np.array(tokens))
            batch = cache.batch(np.zeros(len(tokens), int), np.arange(start, end), [history.table])
            picks = self._picks.holding(np.arange(len(tokens) - len(logits.array), len(tokens)))
            self.kernels.workers.call(module, "step", ids, *batch, picks, cache.keys, cache.values, logits)
            history.tokens.extend(tokens)

    def _open(self) -> tuple[Module, PagedCache]:
        if self._loaded is None:
            raise Error("this model is closed")
        return self._loaded
