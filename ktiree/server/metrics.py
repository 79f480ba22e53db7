"""What `/metrics` reports, for Prometheus."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ktiree.engine.generation import Generation

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ktiree_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        self.in_progress = Gauge(
            "ktiree_requests_in_progress", "Those that run or wait, each choice as one.", registry=registry
        )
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
