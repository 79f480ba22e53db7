"""Measures the gains of batching and of speculative decoding, and the cost of drafts that are rejected."""

import functools
from pathlib import Path
from typing import Any

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from build_tools.benchmark.models import GRANITE
from ktiree.engine.stream import statistics_of
from ktiree.measuring import workloads

_CODE = (Path(__file__).parents[2] / "tests/data/page_of_code.txt").read_text()
_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "quoting": (f"Repeat this code exactly, with no changes:\n\n{_CODE}", {}),
    "failing": ("Write a story about a lighthouse keeper.", {"temperature": 1.0, "seed": 0}),
}
_REPLY_TOKENS = 128


def serving(runtime: ktiree.Runtime, rounds: int) -> Results:
    model = ktiree.load(GRANITE, weights="int4", runtime=runtime)
    sizes = {
        f"{size} requests, tokens/s": functools.partial(workloads.batch_decode_rate, model, size) for size in (1, 16)
    }
    alone, together = (batch := interleaved(sizes, rounds)).values()
    results = {"batched decoding": batch | {"speedup": together / alone}}

    def rate(task: str, draft: Any) -> float:
        text, settings = _TASKS[task]
        messages = [{"role": "user", "content": text}]
        list(
            reply := model.chat(
                messages, draft=draft, max_tokens=_REPLY_TOKENS, min_tokens=_REPLY_TOKENS, stream=True, **settings
            )
        )
        counts[task] = {"drafted": statistics_of(reply).drafted, "accepted": statistics_of(reply).accepted}
        return float(statistics_of(reply).decode_tokens_per_s)

    counts: Results = {}
    for task in _TASKS:
        drafts = {"plain tokens/s": None, "lookup tokens/s": "lookup"}
        figures = interleaved({name: functools.partial(rate, task, each) for name, each in drafts.items()}, 3 * rounds)
        results[f"speculation, {task}"] = (
            figures | counts[task] | {"speedup": figures["lookup tokens/s"] / figures["plain tokens/s"]}
        )
    return results
