"""The engine: one thread that owns a model's scheduler and cache, and runs its steps.

Other threads only append commands to its inbox and read events from queues, each by one call into C. Python delivers
Ctrl-C only to the main thread, so an interrupt can cancel a request, but never leaves the engine half updated.
"""

import atexit
import collections
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ktiree.engine import disk_threads
from ktiree.engine.generation import Job
from ktiree.engine.head_drafter import HeadDrafter
from ktiree.engine.image_encoder import ImageEncoder
from ktiree.engine.runner import ModelRunner
from ktiree.engine.scheduler import NoRoomError, Scheduled, Scheduler
from ktiree.engine.step_arguments import Segment
from ktiree.errors import CacheFullError, Error
from ktiree.kvcache.sparse import dense_tokens
from ktiree.ops.sampling import sample_batch
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.process import Turns, is_exiting

_Result = TypeVar("_Result")
_SIGNAL_SECONDS = 0.25
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Load(NamedTuple):
    """The engine's load at its last scheduling pass. Other threads can read it without waiting for a step."""

    running: int
    waiting: int
    preemptions: int
    cache_tokens: int
    used_tokens: int
    running_tokens: int

    @staticmethod
    def of(scheduler: Scheduler[Job]) -> "Load":
        running, size = scheduler.running, scheduler.cache.capacity_tokens
        counts = len(running), len(scheduler.requests) - len(running), scheduler.preemptions
        return Load(*counts, size, size - scheduler.cache.free_tokens, sum(len(job.tokens) for job in running))


class Handle:
    """A caller's reference to a job, which starts at the first wait. Dropping the handle cancels the job."""

    def __init__(self, engine: "Engine", job: Job) -> None:
        self.job, self._engine = job, engine
        self.received = 0  # The number of events that the caller has consumed.

    def next_piece(self) -> str | None:
        """Resumes the job, and waits for its next piece. Returns None at its end, or raises its error."""
        self.resume()
        return self.receive()

    def resume(self) -> None:
        self._engine.resume([self])

    def receive(self) -> str | None:
        """Waits for the next piece as `next_piece` does, but without resuming the job."""
        event = _receive(self.job.events)
        if isinstance(event, str):
            self.received += 1
            return event
        self.job.events.put(None)  # So that a later call sees the end too.
        if event:
            raise event
        return None

    def wait(self) -> None:
        while self.next_piece() is not None:
            pass

    def cancel(self) -> None:
        self._engine.cancel([self.job])


class Engine:
    """Runs a model's jobs with continuous batching. Its public methods may be called from any thread."""

    def __init__(
        self, runner: ModelRunner, context: int, scheduler: Scheduler[Job], images: ImageEncoder | None
    ) -> None:
        self.runner, self.context, self.load, self.images = runner, context, Load.of(scheduler), images
        self._scheduler: Scheduler[Job] | None = scheduler
        self._awaiting_drafts: set[Job] = set()
        self._head_drafter = HeadDrafter()
        self._inbox = collections.deque[Callable[[], None]]()
        self._dropped = collections.deque[object]()  # Not empty once a job's handle has been collected.
        self._wakeups = queue.SimpleQueue[object]()
        self._turns, self._has_thread, self._is_in_turn = Turns(), False, False
        self._why_closed = "this model is closed"
        self._disk_threads = scheduler.prompt_cache.threads if scheduler.prompt_cache else None
        if self._disk_threads:
            self._disk_threads.on_done = partial(_wake_if_open, weakref.ref(self))
        _engines.add(self)
        self._wake()

    @property
    def is_closed(self) -> bool:
        return self._scheduler is None

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[list[Handle]]:
        """Starts jobs together, and cancels the unfinished ones when the `with` block ends."""
        handles = [Handle(self, job) for job in jobs]
        try:
            self.resume(handles)
            yield handles
        finally:
            self.cancel(jobs)

    def run(self, job: Job) -> None:
        """Runs a job to its end, and raises its error if it fails."""
        with self.running([job]) as (handle,):
            handle.wait()

    def resume(self, handles: Sequence[Handle]) -> None:
        """Starts or unpauses these jobs."""
        self._send(partial(self._resume, handles))

    def cancel(self, jobs: Sequence[Job]) -> None:
        """Ends these jobs after the current step. Returns at once."""
        if unfinished := [job for job in jobs if not job.has_ended]:
            self._send(partial(self._end, unfinished))

    def call(self, function: Callable[[Scheduler[Job]], _Result]) -> _Result:
        """Runs a function on the engine's thread between two steps, and returns its result or raises its error."""
        return self._wait_for(lambda: function(self._open_scheduler()))

    def close(self) -> None:
        """Fails the jobs, frees the model and lets the thread end. Waits until the prompt cache is on disk."""
        self._wait_for(self._save_and_close)
        self.wait_for_disk()

    def wait_for_disk(self) -> None:
        """Waits for the prompt cache's pending saves and restores. Steps continue meanwhile."""
        if self._disk_threads:
            self._disk_threads.wait()

    def _wait_for(self, function: Callable[[], _Result]) -> _Result:
        reply = queue.SimpleQueue[tuple[Any, BaseException | None]]()

        def command() -> None:
            try:
                reply.put((function(), None))
            except BaseException as error:
                reply.put((None, error))

        self._send(command)
        result: _Result
        result, failure = _receive(reply)
        if failure:
            raise failure
        return result

    def _send(self, command: Callable[[], None]) -> None:
        self._inbox.append(command)
        self._wake()

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)
        if (self.is_closed or not self._has_thread) and not is_exiting():  # Closing ends the thread.
            # Two callers may race to here. Their threads then take turns, which is harmless.
            engine = weakref.ref(self, self._wakeups.put)
            threading.Thread(target=_serve, args=(engine, self._wakeups), name="ktiree-engine", daemon=True).start()
            self._has_thread = True

    # The methods below run on the engine's thread.

    def _turn(self) -> bool:
        """Executes the queued commands and then one step. Tells whether there was a step to run."""
        self._is_in_turn = True
        try:
            while self._inbox:
                self._cancel_dropped()
                self._inbox.popleft()()
            self._cancel_dropped()
            return self._scheduler is not None and self._step(self._scheduler)
        except BaseException as error:  # The cache can no longer be trusted, and no caller may be left waiting.
            self._why_closed = f"this model's engine has failed, with {error!r}; load the model again"
            self._close()
            return True
        finally:
            self._is_in_turn = False

    def _cancel_dropped(self) -> None:
        if self._dropped and self._scheduler:
            self._dropped.clear()
            self._end([job for job in self._scheduler.requests if job.owner and job.owner() is None])

    def _step(self, scheduler: Scheduler[Job]) -> bool:
        start, runner = time.perf_counter(), self.runner
        # Waiting for drafts keeps a batch together. Proposals still run, or two models could deadlock.
        proposals = [job for job in scheduler.requests if job.is_proposal and not job.is_paused]
        only = (lambda job: job.is_proposal) if proposals or self._awaiting_drafts else None
        try:
            planned = scheduler.plan(runner.max_step_tokens, runner.max_rows, only)
        except NoRoomError as error:
            assert isinstance(error.request, Job)
            self._end([error.request], CacheFullError("the KV cache is full of prompts lent to another process"))
            return True
        self.load = Load.of(scheduler)
        if planned:
            self._compute(scheduler, planned, start)
        for job in proposals:
            job.unblock_target()
        return self._encode_images(scheduler, time.perf_counter() - start) or bool(planned)

    def _encode_images(self, scheduler: Scheduler[Job], seconds: float) -> bool:
        """Gives the tower as much time as the step took. Tells whether any job is waiting for it."""
        if not (self.images and (waiting := self.images.waiting(scheduler.started))):
            return False
        start, job = time.perf_counter(), waiting[0]
        try:
            self.images.advance(job, seconds)
        except Exception as error:
            self._end([job], error)
        job.statistics.prefill_seconds += time.perf_counter() - start
        return True

    def _compute(self, scheduler: Scheduler[Job], planned: list[Scheduled[Job]], start: float) -> None:
        segments = [
            Segment(allocation, job.cached, tokens, rows, slot, job.cached >= job.prompt_length, job.images)
            for job, allocation, tokens, rows, slot in planned
        ]
        jobs = [work.request for work in planned]
        try:
            results = self.runner.run(segments)
            _sample_together(jobs, results)
        except Exception as error:
            self._end(jobs, error)
            return
        for job, segment, rows in zip(jobs, segments, results, strict=True):
            try:
                if (proposal := job.take(segment.tokens, rows)) and proposal.done():
                    self._take_draft(job, proposal)
                elif proposal:
                    self._awaiting_drafts.add(job)
                    proposal.add_done_callback(partial(self._send_draft, job))
            except BaseException as error:
                self._end([job], error)
        if head := self.runner.draft_head:
            self._head_drafter.draft(
                head, scheduler, list(zip(jobs, segments, strict=True)), time.perf_counter() - start
            )
        seconds = time.perf_counter() - start
        for job, segment in zip(jobs, segments, strict=True):
            if segment.is_generated:
                job.statistics.decode_seconds += seconds
            else:
                job.statistics.prefill_seconds += seconds
        self._end([job for job in jobs if job.is_done])

    def _send_draft(self, job: Job, proposal: Future[list[int]]) -> None:
        """Passes a finished draft to the engine's thread. Runs on the draft model's thread."""
        self._send(partial(self._take_draft, job, proposal))

    def _take_draft(self, job: Job, proposal: Future[list[int]]) -> None:
        self._awaiting_drafts.discard(job)
        if failure := proposal.exception():
            self._end([job], failure)
        else:
            job.take_draft(proposal.result())

    def _resume(self, handles: Sequence[Handle]) -> None:
        for handle in handles:
            job = handle.job
            if not job.has_ended:
                job.owner = job.owner or weakref.ref(handle, self._dropped.append)
                job.resume(handle.received)
                self._add(job)

    def _add(self, job: Job) -> None:
        if self._scheduler is None:
            self._end([job], Error(self._why_closed))
        elif job.is_done:
            self._end([job])
        else:
            if sparse := self.runner.sparse:
                # Prefill is dense, so keys and values from sparse decoding must not serve a later prompt.
                job.one_token_steps_from = job.prompt_length
                job.reusable_tokens = min(job.reusable_tokens, max(job.prompt_length, dense_tokens(sparse)))
            self._scheduler.add(job)

    def _end(self, jobs: Sequence[Job], failure: BaseException | None = None) -> None:
        for job in jobs:
            if not job.has_ended:
                self._awaiting_drafts.discard(job)
                if self._scheduler:
                    self._scheduler.remove(job)
                job.end(failure)

    def _save_and_close(self) -> None:
        try:
            if self._scheduler:
                self._scheduler.save_running()
        finally:
            self._close()

    def _close(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        self._end(list(scheduler.requests) if scheduler else [], Error(self._why_closed))
        self.runner.close()
        self.images = None

    def _open_scheduler(self) -> Scheduler[Job]:
        if self._scheduler is None:
            raise Error(self._why_closed)
        return self._scheduler

    def _restart_in_child(self) -> None:
        """Pauses the jobs in a forked child, which has no engine thread. The next command starts one."""
        self._wakeups, self._has_thread = queue.SimpleQueue(), False
        self._inbox.clear()
        self._awaiting_drafts.clear()
        for job in self._scheduler.requests if self._scheduler else ():
            job.is_paused = True
        if self._is_in_turn:  # Ctrl-C kept the fork from waiting for the step to end.
            self._scheduler, self._why_closed = None, "this process was forked during a step; load the model again"


def _sample_together(jobs: Sequence[Job], results: Sequence[Sequence[Buffer]]) -> None:
    if len(jobs) < 2:
        return
    pairs = zip(jobs, results, strict=True)
    choices = [(job.first_sampler, rows[0]) for job, rows in pairs if rows and job.first_sampler]
    if len(choices) > 1:
        sample_batch(choices)


def _serve(engine: "weakref.ref[Engine]", wakeups: queue.SimpleQueue[object]) -> None:
    """Runs the engine's thread, which holds only a weak reference while idle, so that dropping a model frees it."""
    while _run_until_idle(engine()):
        wakeups.get()
    wakeups.put(None)  # Wakes a second thread, if a race started one.


def _run_until_idle(engine: Engine | None) -> bool:
    """Takes turns until there is no step to run. Tells whether the engine is still open."""
    while engine and engine._turns.take(engine._turn):
        pass
    return engine is not None and not engine.is_closed


def _wake_if_open(reference: "weakref.ref[Engine]") -> None:
    if (engine := reference()) and not engine.is_closed:
        engine._wakeups.put(None)


@atexit.register  # It runs before the handler that stops the engines' threads, which was registered earlier.
def _save_prompts_at_exit() -> None:
    for engine in list(_engines):
        if engine._disk_threads and engine._has_thread and not engine.is_closed:
            with contextlib.suppress(Error):  # Another thread has just closed it.
                engine.call(Scheduler.save_running)
    disk_threads.wait_for_all()


def _receive(events: queue.SimpleQueue[_Result]) -> _Result:
    while is_exiting() and events.empty():  # The engines' threads have stopped, so an exit handler does their work.
        for engine in list(_engines):
            engine._turns.take(engine._turn)
    while True:
        # Without a timeout, the wait would miss a Ctrl-C that arrives just before it, or on another thread.
        with contextlib.suppress(queue.Empty):
            return events.get(timeout=_SIGNAL_SECONDS)


def _restart_engines() -> None:
    for engine in _engines:
        engine._restart_in_child()


os.register_at_fork(after_in_child=_restart_engines)
