"""Measures the overhead of `ktiree serve` and of a JSON schema, and whether the server's memory stays flat."""

import contextlib
import functools
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from build_tools.benchmark.models import GRANITE

_CLIENTS, _PROMPT_TOKENS, _REPLY_TOKENS = 16, 32, 128
_REQUESTS = 10_000
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}}
_SCHEMA = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON]}}


class _Server:
    def __init__(self, process: "subprocess.Popen[str]", port: int) -> None:
        self._process, self._port = process, port

    def ask(self, path: str, bodies: Sequence[Any]) -> list[tuple[int, bytes]]:
        """Sends all requests at once, and reads the responses in turn, so that the clients use almost no CPU time."""
        with contextlib.ExitStack() as stack:
            clients = [
                stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)))
                for _ in bodies
            ]
            for client, body in zip(clients, bodies, strict=True):
                client.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
            answers = (client.getresponse() for client in clients)
            return [(answer.status, answer.read()) for answer in answers]

    def resident_megabytes(self) -> float:
        """Returns the server's resident memory, without the mapped weights."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) / 1e3


@contextlib.contextmanager
def _served(*arguments: object) -> Iterator[_Server]:
    command = [sys.executable, "-m", "ktiree", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield _Server(
                process, next(int(port) for line in process.stderr or () for port in re.findall(r":(\d+)/v1$", line))
            )
        finally:
            process.terminate()


def throughput(runtime: ktiree.Runtime, rounds: int, folder: Path, batched_bench: Path | None) -> Results:
    """Measures generated tokens per second, over a time that includes the prefill."""
    from build_tools.benchmark.llama_model import gguf_file

    file, random = gguf_file(GRANITE, "Q4_K_M", folder), np.random.default_rng(0)
    model = ktiree.load(file, runtime=runtime)
    settings: Any = {"max_tokens": _REPLY_TOKENS, "min_tokens": _REPLY_TOKENS, "temperature": 0}
    # No model gets the same prompts twice, so nothing hits the prefix cache.
    lists = random.integers(100, 30_000, (2, rounds + 1, _CLIENTS, _PROMPT_TOKENS)).tolist()

    def rate(run: Any, remaining: Iterator[list[list[int]]]) -> float:
        start = time.perf_counter()
        run(next(remaining))
        return _CLIENTS * _REPLY_TOKENS / (time.perf_counter() - start)

    def ask(prompts: list[list[int]], *, stream: bool) -> None:
        answers = server.ask("/v1/completions", [{"prompt": each, "stream": stream} | settings for each in prompts])
        assert all(status == 200 and b'"finish_reason":"length"' in data for status, data in answers)

    with _served(file, "--threads", runtime.threads) as server:
        runs = {
            "generate": (functools.partial(model.generate, **settings), iter(lists[0])),
            "streamed": (functools.partial(ask, stream=True), iter(lists[0])),
            "whole": (functools.partial(ask, stream=False), iter(lists[1])),
        }
        contenders: dict[str, Any] = {name: functools.partial(rate, *run) for name, run in runs.items()}
        interleaved(contenders, 1)
        for flag in ("on", "off") if batched_bench else ():
            contenders[f"llama.cpp, flash attention {flag}"] = functools.partial(
                _llama_rate, batched_bench, file, runtime.threads, flag
            )
        figures = interleaved(contenders, rounds)
    figures |= {f"{name} / generate": figures[name] / figures["generate"] for name in ("streamed", "whole")}
    if peers := [value for name, value in figures.items() if name.startswith("llama.cpp")]:
        figures["streamed / llama.cpp"] = figures["streamed"] / max(peers)
    return {f"{_CLIENTS} clients, tokens/s": figures}


def _llama_rate(program: Path | None, file: Path, threads: int, flash_attention: str) -> float:
    """Returns the throughput of `llama-batched-bench`, which neither samples nor serves."""
    sizes = {"-npp": _PROMPT_TOKENS, "-ntg": _REPLY_TOKENS, "-npl": _CLIENTS, "-c": 4096, "-t": threads}
    options = [each for pair in sizes.items() for each in pair]
    command = [program, "-m", file, "-fa", flash_attention, "--output-format", "jsonl", *options]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    return _CLIENTS * _REPLY_TOKENS / float(json.loads(re.findall(r"{.*}", printed)[-1])["t"])


def schema_cost(runtime: ktiree.Runtime, rounds: int) -> Results:
    model = ktiree.load(GRANITE, weights="int4", runtime=runtime)
    chat = [{"role": "user", "content": "List fifty invented people in JSON, each with a name, age and biography."}]

    def rate(count: int, schema: Any) -> float:
        requests, start = [{"messages": chat, "seed": seed} for seed in range(count)], time.perf_counter()
        replies = model.generate(requests, json_schema=schema, temperature=0.7, max_tokens=64, details=True)
        return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)

    rate(1, _SCHEMA)
    results = {}
    for count in (1, _CLIENTS):
        kinds = {"free tokens/s": None, "schema tokens/s": _SCHEMA}
        figures = interleaved({name: functools.partial(rate, count, each) for name, each in kinds.items()}, 2 * rounds)
        results[f"schema, {count} at a time"] = figures | {
            "share": figures["schema tokens/s"] / figures["free tokens/s"]
        }
    return results


def endurance(runtime: ktiree.Runtime) -> Results:
    """Sends 200 requests at a time over all four APIs to a server that admits 128. One in ten is malformed."""

    def body(key: str, number: int) -> Any:
        if number % 10 == 0:
            return b"{" * (2**24 + 1 if number % 1000 == 0 else 100)
        chat = [{"role": "user", "content": str(number)}]
        schema = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": number}}}
        own = {"stream": number % 2 == 0, "response_format": schema if number % 7 == 0 else None}
        return own | {key: str(number) if key == "prompt" else chat, "max_tokens": 2, "max_output_tokens": 2}

    apis = [
        ("chat/completions", "messages"),
        ("completions", "prompt"),
        ("responses", "input"),
        ("messages", "messages"),
    ]
    statuses, sizes = [], {}
    options = "--weights", "int4", "--cache-tokens", 8192, "--max-requests", 128, "--threads", runtime.threads
    with _served("HuggingFaceTB/SmolLM2-135M-Instruct", *options) as server:
        for batch, first in enumerate(range(0, _REQUESTS, 200)):
            path, key = apis[batch % len(apis)]
            bodies = [body(key, number) for number in range(first, first + 200)]
            statuses += [status for status, _ in server.ask(f"/v1/{path}", bodies)]
            if len(statuses) % 2000 == 0:
                sizes[f"MB after {len(statuses)}"] = server.resident_megabytes()
    return {"endurance": sizes | {f"status {status}": statuses.count(status) for status in sorted(set(statuses))}}
