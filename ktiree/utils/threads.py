"""Python threads for work that releases the GIL."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def thread_pool(most: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Up to a thread per CPU. After an error or Ctrl-C, nothing more starts."""
    cpus = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(min(cpus, most or cpus))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
