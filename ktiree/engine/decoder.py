"""The forward pass over a paged cache: one compiled call per step, or its stages with the experts in between."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ktiree.checkpoints.architecture import Architecture
from ktiree.checkpoints.manifest import Contents
from ktiree.errors import CheckpointError, Error
from ktiree.layouts import BLOCK_TOKENS
from ktiree.ops.gated import Parts
from ktiree.ops.selection import Span, dense_operands, search_operands
from ktiree.runtime import cache_dump
from ktiree.runtime.block_tables import Table, blocks_for, new_table, stacked
from ktiree.runtime.buffers import Array, Buffer, Staging, empty
from ktiree.runtime.chain import Call, Chain
from ktiree.runtime.device import Argument
from ktiree.runtime.modules import Module
from ktiree.runtime.paged_cache import EVERY_LAYER, PagedCache
from ktiree.runtime.pages import PageFormat
from ktiree.runtime.process import Lock
from ktiree.runtime.runtime import Kernels
from ktiree.runtime.sparse import Sparse, tail_page
from ktiree.targets import Target

_CHUNK_TOKENS = 512  # Bounds the scratch memory, and how long Ctrl-C waits.
_MOST_LOGITS = 2**23  # Per call, when every row's are wanted.


@dataclass
class History:
    """The tokens of one sequence that are in the cache, and their blocks."""

    tokens: list[int] = field(default_factory=list)
    table: Table = field(default_factory=new_table)


class Experts(Protocol):
    """One layer's routed experts, on shards or on other hosts."""

    @property
    def part_count(self) -> int: ...
    def start(self, chain: Chain, x: Buffer, ids: Buffer, weights: Buffer, parts: Parts) -> None:
        """Has the parts of the result written, after what is in the chain and before what follows."""


def full_cache_shape(model: Architecture) -> tuple[int, ...]:
    """That of the default cache, for which a module may have a `decode` function."""
    heads, *channels = model.cache_shape
    return model.layers, blocks_for(model.max_positions), heads, PageFormat("f16", *channels).size


class _OneToken:
    """The arguments of `decode`, which stay in place from step to step."""

    def __init__(self, cache: PagedCache) -> None:
        shapes = (1,), (1,), (1,), (1, cache.pool.capacity)
        self.buffers = [Buffer(np.zeros(shape, np.int64)) for shape in shapes]
        self._token, _, self._position, self._table = (
            each.array.reshape(-1).data.cast("B").cast("q") for each in self.buffers
        )

    def hold(self, token: int, history: History) -> None:
        self._token[0], self._position[0] = token, len(history.tokens)
        self._table[: len(history.table)] = history.table


class _Handover:
    """What passes between the stages of a step."""

    def __init__(self, tokens: int, model: Architecture, part_counts: set[int]) -> None:
        self.tokens = tokens
        self.residuals = [Buffer(empty((tokens, model.hidden), np.float32)) for _ in range(2)]  # They take turns.
        routes = tokens, model.experts_per_token
        self.routed = (
            Buffer(empty((tokens, model.hidden), np.float32)),
            Buffer(empty(routes, np.int64)),
            Buffer(empty(routes, np.float32)),
        )
        self.parts = {count: Parts(count, tokens, model.hidden) for count in part_counts}


class Decoder:
    """Any number of histories share its cache, and their steps take turns."""

    def __init__(
        self,
        contents: Contents,
        module: Module,
        target: Target,
        experts: Sequence[Experts],
        kernels: Kernels,
        context: int,
        format: PageFormat,
        sparse: Sparse | None,
    ) -> None:
        """A staged module comes with `experts`, and a sparse one with `sparse`. Its target need not be `kernels`'."""
        self.contents, self.target, self.kernels, self.context = contents, target, kernels, context
        model = self.architecture = contents.architecture
        cache = PagedCache(model.layers, model.cache_shape[0], model.query_heads, format, context)
        self.sparse, cache.is_rated = sparse, bool(sparse and sparse.anchor == "dynamic")
        self._loaded: tuple[Module, PagedCache, Sequence[Experts]] | None = module, cache, experts
        self._handover: _Handover | None = None
        is_default = format.dtype == "f16" and cache.pages.array.shape == full_cache_shape(model)
        self._one_token = _OneToken(cache) if is_default and module.exports("decode") else None
        self._finished: list[History] = []
        self._ids, self._picks = Staging(np.int64), Staging(np.int64)
        self._lock = Lock()

    def begin(self, prompt: Sequence[int] = ()) -> History:
        """A history that holds as much of `prompt` as the last finished one did, short of its last token."""
        with self._lock:
            cache = self._open()[1]
            history = self._finished.pop() if self._finished else History()
            shared = 0
            while shared < min(len(history.tokens), len(prompt) - 1) and history.tokens[shared] == prompt[shared]:
                shared += 1
            if cache.is_rated and shared < len(history.tokens):
                # A block's importance is a sum over the next one's tokens, which must start anew.
                shared -= shared % BLOCK_TOKENS
                cache.replace(EVERY_LAYER, history.table, max(shared - BLOCK_TOKENS, 0), shared)
            del history.tokens[shared:]
            cache.pool.truncate(history.table, shared)
            return history

    def finish(self, history: History) -> None:
        """Gives a history up. It takes no lock, as the garbage collector may be the caller."""
        self._finished.append(history)

    def save(self, path: object, model: str) -> None:
        """Writes the last finished history."""
        with self._lock:
            cache = self._open()[1]
            if not (self._finished and (history := self._finished[-1]).tokens):
                raise Error("there is nothing to save; generate or chat first")
            lengths = [len(history.tokens)] * self.architecture.layers
            saved = cache_dump.Saved(history.table, lengths, history.tokens, is_rated=cache.is_rated)
            cache_dump.save(path, cache, saved, model)

    def restore(self, path: object, model: str) -> None:
        """Makes a saved history the last finished one."""
        with self._lock:
            cache = self._open()[1]
            self._drop_finished(cache)
            needs_importance = cache.is_rated
            try:
                saved = cache_dump.load(path, cache, model)
            finally:
                cache.is_rated = needs_importance
            if needs_importance and not saved.is_rated:
                cache.pool.truncate(saved.table, 0)
                raise CheckpointError(
                    f"{path} was saved without the dynamic anchor, and lacks the importance that it needs"
                )
            self._finished.append(History(saved.tokens[: min(saved.lengths)], saved.table))

    def logits_buffer(self, rows: int) -> Buffer:
        return Buffer(empty((rows, self.architecture.vocabulary), np.float32))

    def extend(self, history: History, tokens: Sequence[int], logits: Buffer) -> None:
        """Adds tokens to a history, and fills a row of `logits` with those that follow the last."""
        for chunk in self._chunks(history, tokens, _CHUNK_TOKENS):
            self._step(history, chunk, logits)

    def decode(self, history: History, token: int, logits: Buffer) -> None:
        """As `extend`, for a generated token. Only those attend sparsely."""
        self._step(history, [token], logits, self.sparse)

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
            self._loaded = self._handover = None

    def _chunks(self, history: History, tokens: Sequence[int], most: int) -> Iterator[Sequence[int]]:
        length = max(1, len(history.tokens) + len(tokens))
        size = self._open()[1].chunk(self.target, length, most)
        return (tokens[start : start + size] for start in range(0, len(tokens), size))

    def _step(self, history: History, tokens: Sequence[int], logits: Buffer, sparse: Sparse | None = None) -> None:
        """Fills `logits` for as many of the last tokens as it has rows."""
        with self._lock:
            module, cache, experts = self._open()
            self._drop_finished(cache)
            start, end = len(history.tokens), len(history.tokens) + len(tokens)
            cache.make_writable(history.table, start, end)
            if self._one_token and end - start == 1:
                self._one_token.hold(tokens[0], history)
                self.kernels.workers.call(module, "decode", *self._one_token.buffers, cache.pages, logits)
                history.tokens.extend(tokens)
                return
            cache.replace(EVERY_LAYER, history.table, start, end)
            ids, tables = self._ids.holding(np.array(tokens)), stacked([history.table])
            batch = cache.batch(np.zeros(len(tokens), int), np.arange(start, end), tables)
            picks = self._picks.holding(np.arange(len(tokens) - len(logits.array), len(tokens)))
            search: tuple[Argument, ...] = ()
            if self.sparse:
                if sparse and (tail := tail_page(sparse, start)):
                    search = search_operands(
                        self.kernels, cache, sparse, range(cache.layers), tables, [Span(0, 1, tail)]
                    )
                    reach = sparse.initial + sparse.pick + blocks_for(end) - tail
                else:
                    search, reach = dense_operands(cache, self.sparse, 1), blocks_for(end)
                search += reach, len(tokens) * cache.is_rated, cache.importance
            if experts:
                self._run_stages(module, experts, ids, (*batch, *cache.operands), (picks, logits), search)
            else:
                self.kernels.workers.call(module, "step", ids, *batch, picks, *cache.operands, logits, *search)
            history.tokens.extend(tokens)

    def _run_stages(
        self,
        module: Module,
        experts: Sequence[Experts],
        ids: Buffer,
        paging: Sequence[Argument],
        results: Sequence[Buffer],
        search: Sequence[Argument],
    ) -> None:
        if self._handover is None or self._handover.tokens != len(ids.array):
            self._handover = _Handover(len(ids.array), self.architecture, {layer.part_count for layer in experts})
        handover, workers, inputs = self._handover, self.kernels.workers, [ids]
        with self.kernels.chain() as chain:
            for stage, layer in enumerate(experts):
                residual, parts = handover.residuals[stage % 2], handover.parts[layer.part_count]
                operands = *inputs, *paging, residual, *handover.routed, *search
                chain.then([Call(workers, module, f"stage_{stage}", operands)])
                layer.start(chain, *handover.routed, parts)
                inputs = [residual, parts.all]
            chain.then([Call(workers, module, f"stage_{len(experts)}", (*inputs, *paging, *results, *search))])

    def _drop_finished(self, cache: PagedCache) -> None:
        while self._finished:
            cache.pool.truncate(self._finished.pop().table, 0)

    def _open(self) -> tuple[Module, PagedCache, Sequence[Experts]]:
        if self._loaded is None:
            raise Error("this model is closed")
        return self._loaded
