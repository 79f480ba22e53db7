"""Times decoding with a draft head, whose guesses are made right or wrong at a set rate.

A slice of few layers would overstate the draft layer's share of a step. So this one has all of Qwen3.6's layers and
its whole vocabulary, and only has fewer experts if the memory cannot hold them.
"""

import argparse
import functools
import uuid
from pathlib import Path
from unittest import mock

import numpy as np

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from ktiree.bundles.origins import find_source
from ktiree.bundles.writer import write_bundle
from ktiree.engine.draft_policy import HeadRequest
from ktiree.engine.generation import Generation, Job
from ktiree.engine.model import parts_of
from ktiree.engine.scheduler import Scheduler
from ktiree.engine.speculation import Speculation
from ktiree.measuring.slices import SLICES, Slice, Tensors, write_slice
from ktiree.modeling.program import Build
from ktiree.ops.guessing import Guess, Guesser
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import available_memory

_LAYERS, _VOCABULARY, _WHOLE_BYTES = 40, 248320, 26 * 10**9
_CONFIDENCE = 0.8  # Wrong guesses are as confident as right ones.
_COMMON_TOKENS, _RARE_SHARE, _RARE_TOKENS = 32768, 0.1, 500  # A prompt's tokens are spread as those of code are.
_CASES = {  # The requests, their depth, the tokens of each, and the shares of right guesses.
    "one request": (1, 8, 160, (0.8, 0.0)),
    "depth 32768": (1, 32768, 100, (0.8,)),
    "16 requests": (16, 8, 24, (0.8,)),
}


class _SetGuesser(Guesser):
    """Does all the work of a guess, and then takes the next of the given tokens."""

    def __init__(self, sampler: Sampler, guesses: list[int]) -> None:
        super().__init__(sampler)
        self._guesses = iter(guesses)

    def guess(self, logits: Array, groups: Array) -> Guess:
        super().guess(logits, groups)
        return Guess(next(self._guesses), _CONFIDENCE)


class _SetGeneration(Generation):
    guesses: list[int]  # One for each token of the reply.

    def new_guesser(self) -> Guesser:
        return _SetGuesser(super().new_guesser(), self.guesses[self.reply_length :])


def draft_head(runtime: ktiree.Runtime, options: argparse.Namespace) -> Results:
    results, random = {}, np.random.default_rng(0)
    with ktiree.load(_bundle(options.keep, runtime), runtime=runtime, cache_tokens=2 * 32768 + 4096) as model:
        for name, (requests, depth, length, shares) in _CASES.items():
            prompts = [_prompt(random, depth) for _ in range(requests)]
            replies: list[list[int]] = []
            rate = functools.partial(_rate, model, prompts, length, replies, random)
            rate(None)  # It also maps the weights.
            contenders = {f"{share:.0%} right, tokens/s": functools.partial(rate, share) for share in shares}
            plain, *others = (
                figures := interleaved(
                    {"no head, tokens/s": functools.partial(rate, None)} | contenders, options.rounds
                )
            ).values()
            figures |= {f"{share:.0%} right, speedup": each / plain for share, each in zip(shares, others, strict=True)}
            results[f"draft head, {name}"] = figures | {
                "experts": parts_of(model).runner.model.moe_layers[0].router.num_experts
            }
    return results


def _rate(
    model: ktiree.Model,
    prompts: list[list[int]],
    length: int,
    replies: list[list[int]],
    random: np.random.Generator,
    right_share: float | None,
) -> float:
    """Returns the tokens per second. Without a share, the head does nothing at all. The first call fills `replies`."""
    engine, jobs, scope = parts_of(model).engine, [], uuid.uuid4().hex
    for index, prompt in enumerate(prompts):
        drafts = None if right_share is None else Speculation(None, HeadRequest(_VOCABULARY, 16, []))
        # Repeated tokens would share their experts.
        (sampler := Sampler(runtime=engine.runner.execution, temperature=0, presence_penalty=1e4)).prepare(_VOCABULARY)
        jobs.append(job := _SetGeneration(prompt, sampler, length, speculation=drafts, scope=scope))
        if right_share is not None:
            is_right = random.permutation(length) < right_share * length
            job.guesses = np.where(is_right, replies[index], np.array(replies[index]) ^ 1).tolist()
        engine.call(functools.partial(_make_up_prefix, prompt[:-1], scope))
    head = None if right_share is None else engine.runner.draft_head
    with mock.patch.object(engine.runner, "draft_head", head), engine.running(jobs) as handles:
        for handle in handles:
            handle.wait()
    found = [job.tokens[job.prompt_length :] for job in jobs]
    replies += [] if replies else found
    if found != replies and not engine.runner.target.loads_tiles:
        raise RuntimeError("drafts have changed a reply")
    return sum(job.statistics.decode_tokens_per_s for job in jobs)


def _make_up_prefix(tokens: list[int], scope: str, scheduler: Scheduler[Job]) -> None:
    """Puts a sequence of zeros in the prefix cache, since a real prefill would take a quarter of an hour."""
    for prefix in scheduler.prefixes:
        if prefix.scope != scope:
            scheduler.prefixes.remove(prefix)
    cache = scheduler.cache
    cache.allocate_for_restore(allocation := cache.allocate(), len(tokens), [len(tokens)])
    for group, table in zip(cache.groups, allocation.tables, strict=True):
        group.pages.array[:, table] = 0  # type: ignore[attr-defined]
    assert cache.states and cache.states.values
    cache.states.values.array[allocation.snapshots[len(tokens)]] = 0
    scheduler.prefixes.add(tokens, allocation, scope)


def _prompt(random: np.random.Generator, length: int) -> list[int]:
    rare = random.choice(random.integers(_VOCABULARY, size=_RARE_TOKENS), length)
    return list(
        np.where(random.random(length) < _RARE_SHARE, rare, random.integers(_COMMON_TOKENS, size=length)).tolist()
    )


def _bundle(folder: Path, runtime: ktiree.Runtime) -> Path:
    if not (bundle := folder / "qwen3.6-with-head").exists():
        write_slice(_whole_depth(), file := folder / "partial.gguf")
        execution = execution_of(runtime)
        write_bundle(find_source(str(file), None, execution), bundle, [Build(execution.target)], progress=False)
        file.unlink()
    return bundle


def _whole_depth() -> Slice:
    def in_q8_0(tensors: Tensors) -> Tensors:
        return {name: (shape, kind.replace("Q4_K", "Q8_0")) for name, (shape, kind) in tensors.items()}

    model = SLICES["qwen3.6-35b"]
    return model._replace(
        layers=_LAYERS,
        vocabulary=_VOCABULARY,
        experts=model.experts if available_memory() > _WHOLE_BYTES else model.experts // 2,
        own_tensors=in_q8_0(model.own_tensors),
        mixers=tuple(map(in_q8_0, model.mixers)),
        has_draft_head=True,
    )
