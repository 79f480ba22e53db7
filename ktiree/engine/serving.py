"""Runs a model's requests together, step by step, on the threads of whoever waits for them."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence

from ktiree.engine.decoder import Decoder, Segment
from ktiree.engine.generation import Generation, Job
from ktiree.engine.scheduler import History, Scheduler
from ktiree.errors import Error
from ktiree.ops.sampling import Sampler
from ktiree.runtime.process import Lock


class Engine:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._scheduler = Scheduler[Job](decoder.cache.pool, writes_previous_block=decoder.cache.tracks_importance)
        # These need no lock, so a request can join while a step runs, and the garbage collector can cancel one.
        self._arrived, self._left = collections.deque[Job](), collections.deque[Job]()
        self._lock = Lock()

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Within `with`, any step advances those of the jobs that are wanted."""
        try:
            for job in jobs:
                job.one_token_steps_from = job.prompt_length if self.decoder.sparse else None
                self._arrived.append(job)
            yield
        finally:
            self._left.extend(jobs)

    def finish(self, job: Job) -> None:
        while not job.done:
            self.step(job)

    def step(self, awaited: Job) -> None:
        """Does nothing if another thread has finished the job meanwhile."""
        with self._lock:
            scheduler, decoder = self._settled(), self.decoder
            if awaited.done:
                return
            start, cache = time.perf_counter(), decoder.cache
            cache.copy_blocks(scheduler.copies)  # An interrupted step may have left some.
            planned = scheduler.plan(decoder.most_tokens, decoder.most_rows)
            cache.copy_blocks(scheduler.copies)
            segments = [
                Segment(job.table, job.cached, tokens, rows, job.cached >= job.prompt_length)
                for job, tokens, rows in planned
            ]
            results = decoder.run(segments)
            for (job, tokens, _), rows in zip(planned, results, strict=True):
                job.take(tokens, rows)
                if job.done:
                    scheduler.remove(job)
            seconds = time.perf_counter() - start
            for (job, _, _), segment in zip(planned, segments, strict=True):
                if segment.is_generated:
                    job.statistics.decode_seconds += seconds
                else:
                    job.statistics.prefill_seconds += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[Scheduler[Job]]:
        """No step runs within `with`."""
        with self._lock:
            yield self._settled()

    def _settled(self) -> Scheduler[Job]:
        leaving = [self._left.popleft() for _ in range(len(self._left))]  # First, as these have all arrived.
        while self._arrived:
            if not (job := self._arrived.popleft()).done:
                self._scheduler.add(job)
        for job in leaving:
            self._scheduler.remove(job)
        return self._scheduler


def last_history(scheduler: Scheduler[Job]) -> History:
    if not scheduler.remembered:
        raise Error("there is nothing to save; generate or chat first")
    return scheduler.remembered[-1]


class DraftModel:
    """Proposes what a smaller model would say. It finds its earlier tokens in its cache, as any prompt does."""

    probe_interval = 32

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        self._sampler = Sampler(runtime=engine.decoder.execution, temperature=0)

    def propose(self, tokens: list[int], count: int) -> list[int]:
        job = Generation(tokens, self._sampler, max(0, min(count, self._engine.decoder.context - len(tokens))))
        with self._engine.running([job]):
            self._engine.finish(job)
        return [min(token, self._vocabulary - 1) for token in job.tokens[len(tokens) :]]
