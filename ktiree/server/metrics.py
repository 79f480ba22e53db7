"""The Prometheus metrics of `/metrics`."""

import functools
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ktiree.engine.generation import Generation
from ktiree.engine.loop import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_LOAD = {
    "running": ("requests_running", "Requests that hold blocks of the KV cache, counting each choice."),
    "waiting": ("requests_waiting", "Requests that wait for room in the KV cache or for a shared prefix."),
    "preemptions": ("preemptions", "How often a running request has lost its blocks."),
    "cache_tokens": ("kv_cache_tokens", "The size of the KV cache."),
    "used_tokens": ("kv_cache_used_tokens", "The part of the KV cache that running and finished sequences hold."),
    "running_tokens": ("kv_cache_running_tokens", "The tokens of running requests, counting shared ones for each."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ktiree_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        self.in_progress = Gauge(
            "ktiree_requests_in_progress", "Requests that run or wait, counting each choice.", registry=registry
        )
        for field, (name, meaning) in _LOAD.items():
            gauge = Gauge(f"ktiree_{name}", meaning, registry=registry)
            gauge.set_function(functools.partial(lambda field: getattr(engine.load, field), field))
        histogram = functools.partial(Histogram, buckets=_SECONDS, registry=registry)
        self.duration = histogram("ktiree_request_seconds", "The time from a request's arrival to its end.")
        self.first_piece = histogram("ktiree_first_piece_seconds", "A streamed request's time to first token.")
        counter = functools.partial(Counter, registry=registry)
        self._prompt = counter("ktiree_prompt_tokens", "Prompt tokens of finished requests.")
        self._cached = counter("ktiree_cached_tokens", "Prompt tokens of finished requests that hit the prefix cache.")
        self._generated = counter("ktiree_generated_tokens", "Generated tokens of finished requests.")
        self._drafted = counter("ktiree_drafted_tokens", "Draft tokens that were verified for finished requests.")
        self._accepted = counter("ktiree_accepted_tokens", "Draft tokens of finished requests that were accepted.")

    def count_tokens(self, jobs: Sequence[Generation]) -> None:
        for job in jobs:
            self._prompt.inc(job.prompt_length)
            self._cached.inc(job.statistics.cached)
            self._generated.inc(job.reply_length)
            self._drafted.inc(job.statistics.drafted)
            self._accepted.inc(job.statistics.accepted)
