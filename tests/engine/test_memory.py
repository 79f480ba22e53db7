"""The default cache follows from the memory, and a step's scratch memory is counted."""

import json

import pytest
import tiny_models
from typer.testing import CliRunner

import ktiree
from ktiree.cli.main import app
from ktiree.engine.batch import MAX_CONCURRENT
from ktiree.engine.runner import ModelRunner
from ktiree.engine.scratch import scratch_bytes
from ktiree.text.constraint import GrammarConstraint

MEMORY = 2**31


@pytest.fixture
def long_model(folder, monkeypatch):
    """Its whole context needs more than the memory."""
    for place in ("ktiree.engine.loading", "ktiree.runtime.topology"):
        monkeypatch.setattr(f"{place}.available_memory", lambda: MEMORY)
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**23)
    return folder


def info(*arguments):
    result = CliRunner().invoke(app, ["info", *map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_a_context_that_does_not_fit_is_not_offered(long_model):
    told, model = info(long_model), ktiree.load(long_model)
    (group,) = model._parts.runner.cache.groups
    assert model._parts.engine.context == told["context"] == told["context_that_fits"] < 2**23
    assert MEMORY / 4 < group.pages.array.nbytes < MEMORY - told["weights_bytes"] - told["scratch_bytes"]
    assert model._parts.engine._scheduler._retained_tokens * told["cache_bytes_per_token"] < MEMORY / 2
    assert (told["fits"], told["cache_tokens"]) == (True, 64 * group.capacity)
    assert not info(long_model, "--context", 2**23)["fits"]
    assert not info(long_model, "--context", 64, "--cache-tokens", 2**23)["fits"]
    assert info(long_model, "--context", 64)["context_that_fits"] == told["context_that_fits"]
    with pytest.warns(UserWarning, match="the memory holds only"):
        ktiree.load(long_model, context=2**23)


def test_a_short_context_does_not_make_chats_evict_each_other(tiny_granite):
    model, prompts = ktiree.load(tiny_granite, context=128), [[first] * 120 for first in range(5)]
    cached = [model.generate(prompt, max_tokens=1, details=True).cached_tokens for prompt in prompts * 2]
    assert cached == [0] * 5 + [119] * 5


@pytest.mark.parametrize("family", ["deepseek_v32", "granitemoe", "qwen3_5_moe", "deepseek_v4", "gemma4", "qwen4_exp"])
@pytest.mark.exhaustive(when=lambda family: family != "deepseek_v32")
def test_scratch_memory_is_within_its_estimate_and_is_freed_on_closing(family, tmp_path):
    with ktiree.Runtime(shards=1) as runtime:
        model = ktiree.load(tiny_models.save(family, tmp_path), runtime=runtime)
        runner, context = model._parts.runner, model._parts.engine.context
        model.generate([5] * (context - 2), max_tokens=2)
        workers = runner.execution.workers
        assert (
            2**20
            < workers._scratch.array.size // 2
            <= scratch_bytes(runner.model, runner.target, context, runner.step_tokens)
        )
        model.close()
        assert workers._scratch.array.size == 1


def test_a_large_batch_holds_few_matchers_and_leaves_room_for_others(tiny_granite, monkeypatch):
    model, run, most = ktiree.load(tiny_granite), ModelRunner.run, []
    made, make = [], GrammarConstraint.__init__
    monkeypatch.setattr(GrammarConstraint, "__init__", lambda own, *given: made.append(own) or make(own, *given))

    def counting(runner, segments):
        if not most:
            assert sum("_matcher" in vars(each) or bool(each._compiled) for each in made) == MAX_CONCURRENT
        most.append(len(model._parts.engine._scheduler.requests))
        return run(runner, segments)

    monkeypatch.setattr(ModelRunner, "run", counting)
    requests = [{"prompt": "a", "json_schema": {"const": number % 20}} for number in range(MAX_CONCURRENT + 40)]
    assert model.generate(requests) == [str(number % 20) for number in range(len(requests))]
    assert max(most) == MAX_CONCURRENT
