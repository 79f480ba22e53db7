"""Python threads for work that releases the GIL."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

REQUESTS_AT_ONCE = 16
_Result = TypeVar("_Result")


def thread_pool(max_threads: int | None = None) -> contextlib.AbstractContextManager[ThreadPoolExecutor]:
    """Opens a thread pool of at most one thread per CPU."""
    cpus = len(os.sched_getaffinity(0))
    return waiting_pool(min(cpus, max_threads or cpus))


@contextlib.contextmanager
def waiting_pool(threads: int = REQUESTS_AT_ONCE) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool of so many threads, however few the CPUs. An error or Ctrl-C cancels the pending tasks."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def results_in_order(tasks: Iterable[Callable[[], _Result]], threads: int) -> Iterator[_Result]:
    """Runs tasks on threads, but only so many ahead of the result that was last taken."""
    with waiting_pool(threads) as pool:
        running: deque[Future[_Result]] = deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
