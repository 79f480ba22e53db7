"""Python threads for work that releases the GIL."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def thread_pool(max_threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool of at most one thread per CPU. An error or Ctrl-C cancels the pending tasks."""
    cpus = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(min(cpus, max_threads or cpus))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
