"""What `/metrics` reports, for Prometheus."""

import functools
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_LOAD = {
    "running": ("requests_running", "Requests that hold blocks of the KV cache, each choice as one."),
    "waiting": ("requests_waiting", "Requests that wait for room in the KV cache, or for another's prefix."),
    "preemptions": ("preemptions", "How often a running request has lost its blocks."),
    "cache_tokens": ("kv_cache_tokens", "The size of the KV cache."),
    "used_tokens": ("kv_cache_used_tokens", "The part of the KV cache that running and finished sequences hold."),
    "running_tokens": ("kv_cache_running_tokens", "The tokens of running requests. Shared ones count for each."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ktiree_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        self.in_progress = Gauge(
            "ktiree_requests_in_progress", "Those that run or wait, each choice as one.", registry=registry
        )
        for field, (name, meaning) in _LOAD.items():
            gauge = Gauge(f"ktiree_{name}", meaning, registry=registry)
            gauge.set_function(functools.partial(_load_of, engine, field))
        self.duration, self.first_piece = (
            Histogram(f"ktiree_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in [
                ("request", "From a request's arrival to its end."),
                ("first_piece", "From a streamed request's arrival to the first piece of its reply."),
            ]
        )
        self._prompt, self._cached, self._generated = (
            Counter(f"ktiree_{name}_tokens", f"Tokens {meaning}, in requests that have ended.", registry=registry)
            for name, meaning in [
                ("prompt", "of prompts"),
                ("cached", "found in the cache"),
                ("generated", "of replies"),
            ]
        )

    def count_tokens(self, jobs: Sequence[Generation]) -> None:
        for job in jobs:
            self._prompt.inc(job.prompt_length)
            self._cached.inc(job.statistics.cached)
            self._generated.inc(job.reply_length)


def _load_of(engine: Engine, field: str) -> float:
    return float(getattr(engine.load, field))
