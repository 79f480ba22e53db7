"""Measures how much faster Granite resumes a long chat from the prompt cache on disk than it prefills the chat."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ktiree
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.models import GRANITE
from ktiree.engine.stream import statistics_of

_CODE = (Path(__file__).parents[2] / "tests/data/page_of_code.txt").read_text()
_REPLY_TOKENS = 32


class _Run(NamedTuple):
    text: str
    cached: int
    computed: int
    seconds: float  # From the call of `chat` to the first piece of its reply.
    closing_seconds: float  # The time to finish saving after the reply.


def prompt_cache(threads: int, tokens: int, parent: Path) -> Results:
    """Runs the chat before and after a restart, with the cache in `parent`, which should be on the disk to measure."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        first = _in_new_process(threads, tokens, folder)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Dirty pages cannot be dropped from the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = sum(path.stat().st_size for path in files)
        second = _in_new_process(threads, tokens, folder)
    if first.text != second.text:
        raise RuntimeError(f"the resumed chat says {second.text!r}, and the computed one {first.text!r}")
    if first.cached or second.computed > 1:
        raise RuntimeError(f"the first run reused {first.cached} tokens, and the second computed {second.computed}")
    figures = {
        "tokens": first.computed,
        "computed s": first.seconds,
        "resumed s": second.seconds,
        "speedup": first.seconds / second.seconds,
        "closing s": first.closing_seconds,
        "disk MB": size / 1e6,
    }
    return {"prompt cache": figures}


def _in_new_process(threads: int, tokens: int, folder: str) -> _Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_run, threads, tokens, folder).result()


def _run(threads: int, tokens: int, folder: str) -> _Run:
    model = ktiree.load(GRANITE, weights="int4", prompt_cache=folder, runtime=ktiree.Runtime(threads=threads))
    model.generate([0], max_tokens=2)  # Warms up both runs alike, as `ktiree serve` does.
    messages = _chat(model, tokens)
    start = time.perf_counter()
    reply = model.chat(messages, stream=True, temperature=0, max_tokens=_REPLY_TOKENS, min_tokens=_REPLY_TOKENS)
    text, seconds = next(reply), time.perf_counter() - start
    text += "".join(reply)
    statistics, start = statistics_of(reply), time.perf_counter()
    model.close()
    return _Run(text, statistics.cached, statistics.prefilled, seconds, time.perf_counter() - start)


def _chat(model: ktiree.Model, tokens: int) -> list[dict[str, str]]:
    """Returns a chat of at least `tokens` tokens."""
    history: list[dict[str, str]] = []
    question = {"role": "user", "content": "What do these files do?"}
    while len(model.tokenize([*history, question])) < tokens:
        number = len(history) // 2 + 1
        history.append({"role": "user", "content": f"This is file {number}:\n\n{_CODE}"})
        history.append({"role": "assistant", "content": f"I have read file {number}."})
    return [*history, question]
