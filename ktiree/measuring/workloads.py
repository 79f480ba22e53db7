"""The workloads that the benchmarks time, in ktiree and in other engines."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import ktiree
from ktiree.engine.generation import Generation, Statistics
from ktiree.engine.model import parts_of
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import FLOAT_TYPES, Array

PREFILL_TOKENS = 512
DECODE_TOKENS = 64
UNCACHED_BYTES = 512 * 10**6  # Calls rotate through layers of this total size, so weights come from DRAM.

_random = np.random.default_rng(0)


@dataclass(frozen=True)
class LayerShape:
    experts: int
    routes: int
    hidden: int
    intermediate: int

    @property
    def projections(self) -> list[tuple[int, int]]:
        return [(self.intermediate, self.hidden)] * 2 + [(self.hidden, self.intermediate)]

    def inputs(self, tokens: int) -> tuple[Array, Array, Array]:
        """Returns bf16 activations and uniformly random routes, which differ on every call."""
        x = _random.standard_normal((tokens, self.hidden), np.float32).astype(FLOAT_TYPES["bf16"])
        ids = np.argsort(_random.random((tokens, self.experts)))[:, : self.routes].copy()
        return x, ids, np.full(ids.shape, 1 / self.routes, np.float32)


QWEN = LayerShape(128, 8, 2048, 768)  # Qwen3-30B-A3B
KIMI = LayerShape(32, 8, 7168, 2048)  # 32 of Kimi-K2's experts


def quantized_weight(format: str, runtime: "ktiree.Runtime", experts: int, *size: int) -> "ktiree.Weight":
    matrix = _random.standard_normal(size, np.float32) * size[1] ** -0.5
    return ktiree.quantize(np.broadcast_to(matrix, (experts, *size)), format, runtime=runtime)


class ExpertLayer:
    def __init__(
        self,
        shape: LayerShape,
        format: str,
        runtime: "ktiree.Runtime",
        make_weight: Callable[..., "ktiree.Weight"] = quantized_weight,
        activation: "str | ktiree.Operator" = "silu",
    ) -> None:
        self.shape = shape
        self.layers: list[ktiree.MoE] = []
        held = 0
        while held < UNCACHED_BYTES:
            packed = [make_weight(format, runtime, shape.experts, *size) for size in shape.projections]
            self.layers.append(ktiree.MoE(*packed, activation=activation, runtime=runtime))
            held += (size := sum(weight.nbytes for weight in packed))
        self.expert_bytes = size / shape.experts

    def seconds(self, tokens: int) -> float:
        """Returns the time of one public `MoE` call, including the sorting of routes."""
        self.layers.append(moe := self.layers.pop(0))
        inputs = self.shape.inputs(tokens)
        start = time.perf_counter()
        moe(*inputs)
        return time.perf_counter() - start


def prefill_rate(model: "ktiree.Model", tokens: int = PREFILL_TOKENS) -> float:
    return _generate(model, 0, tokens, 1).prefill_tokens_per_s


def decode_rate(model: "ktiree.Model", depth: int = 1, tokens: int = DECODE_TOKENS) -> float:
    return _generate(model, depth - 1, 1, tokens + 1).decode_tokens_per_s


def turn_statistics(model: "ktiree.Model", prompt_tokens: int, new_tokens: int) -> Statistics:
    """Prefills a new prompt, and decodes after it."""
    return _generate(model, 0, prompt_tokens, new_tokens + 1)


RATES: dict[str, Callable[..., float]] = {"prefill": prefill_rate, "decode": decode_rate}


def batch_decode_rate(model: "ktiree.Model", requests: int) -> float:
    """Returns the total decode tokens per second of a batch of requests."""
    jobs = [_job(model, 0, 8, DECODE_TOKENS + 1) for _ in range(requests)]
    with parts_of(model).engine.running(jobs) as handles:
        for handle in handles:
            handle.wait()
    return sum(job.statistics.decode_tokens_per_s for job in jobs)


def _generate(model: "ktiree.Model", *sizes: int) -> Statistics:
    job = _job(model, *sizes)
    parts_of(model).engine.run(job)
    return job.statistics


def _job(model: "ktiree.Model", same_tokens: int, other_tokens: int, new_tokens: int) -> Generation:
    """Returns a greedy job whose prompt has `same_tokens` that hit the prefix cache, then `other_tokens` new ones."""
    engine = parts_of(model).engine
    parts = [(np.random.default_rng(0), same_tokens), (_random, other_tokens)]
    tokens = np.concatenate([random.integers(engine.runner.model.vocab_size, size=size) for random, size in parts])
    prompt = tokens[: engine.context].tolist()
    limit = min(new_tokens, engine.context - len(prompt) + 1)
    return Generation(prompt, Sampler(runtime=engine.runner.execution, temperature=0), limit)
