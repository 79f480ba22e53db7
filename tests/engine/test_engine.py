"""The engine's thread: requests fail, wait and are cancelled alone, and finished ones stay in the cache."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
from interrupts import each_interruption

import ktiree
from ktiree.engine.cache_options import CacheOptions
from ktiree.engine.generation import Generation
from ktiree.engine.model import job_for
from ktiree.engine.scheduler import Scheduler

ENDLESS = {"end_tokens": [], "temperature": 1.0, "seed": 1}
LETTERS = ENDLESS | {"banned_tokens": [token for token in range(259) if not 64 <= token < 90]}  # A piece for each.


@pytest.fixture
def model(tiny_granite):
    with ktiree.load(tiny_granite) as model:
        yield model


def requests_of(model):
    return model._parts.engine.call(lambda scheduler: list(scheduler.requests))


def prefilled(model, prompt):
    stream = model.generate(prompt, max_tokens=2, stream=True)
    list(stream)
    return stream._statistics.prefilled


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_request_whose_sampling_raises_fails_alone(model):
    def failing(logits):
        raise ValueError("no token")

    prompts, settings = ["one", "and another"], ENDLESS | {"max_tokens": 20}
    wanted = model.generate(prompts, **settings)
    jobs = [job_for(model._parts, prompt, settings) for prompt in prompts]
    with model._parts.engine.running([jobs[0], Generation([1, 2, 3], failing, 5), jobs[1]]) as (first, bad, last):
        with pytest.raises(ValueError, match="no token"):
            bad.wait()
        first.wait()
        last.wait()
    assert [job.text for job in jobs] == wanted


def test_a_closed_draft_model_fails_only_its_own_requests(model, tiny_granite):
    settings, draft = LETTERS | {"max_tokens": 200}, ktiree.load(tiny_granite)
    wanted = model.generate("a", **settings)
    drafted, plain = (model.generate("a", draft=each, stream=True, **settings) for each in (draft, None))
    begun = next(drafted)[:0] + next(plain)
    draft.close()
    with pytest.raises(ktiree.Error, match="draft model has failed: this model is closed"):
        list(drafted)
    assert begun + "".join(plain) == wanted
    text, error = model.generate(["a", {"prompt": "b", "draft": draft}], return_errors=True, **settings)
    assert (text, str(error)) == (wanted, "the draft model is closed")


def test_two_models_draft_for_each_other(model, tiny_granite):
    other, settings = ktiree.load(tiny_granite), {"max_tokens": 200, "end_tokens": []}
    wanted = model.generate("abc", **settings)
    pool = ThreadPoolExecutor(2)
    replies = [pool.submit(a.generate, "abc", draft=b, **settings) for a, b in [(model, other), (other, model)]]
    assert [reply.result(timeout=120) for reply in replies] == [wanted] * 2


def test_a_short_request_overtakes_a_long_one(model):
    """The long one cannot end until the short one has. It counts steps, not seconds."""
    short, steps, has_begun = job_for(model._parts, "Hi", {"max_tokens": 2}), [], threading.Event()

    def long_sampler(logits):
        has_begun.set()
        eventually(lambda: model._parts.engine._inbox or short.owner or short.has_ended)
        steps.append(short.has_ended)
        return 1

    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(model._parts.engine.run, Generation([1], long_sampler, 100))
        has_begun.wait()
        model._parts.engine.run(short)
        long.result()
    assert steps.index(True) <= 4


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_a_stream_is_cancelled(model, how):
    stream = model.generate("a", max_tokens=600, stream=True, **LETTERS)
    assert not requests_of(model)
    next(stream)
    (job,) = requests_of(model)
    eventually(lambda: job.is_paused)
    assert len(job.tokens) < 20
    if how == "close":
        stream.close()
    elif how == "with":
        with stream:
            next(stream)
    else:
        stream = iter([])
    assert (requests_of(model), list(stream)) == ([], [])


def test_closing_a_model_fails_its_requests_and_ends_its_thread(tiny_granite):
    before = set(threading.enumerate())
    closed, dropped = ktiree.load(tiny_granite), ktiree.load(tiny_granite)
    next(stream := closed.generate("a", max_tokens=600, stream=True, **LETTERS))
    dropped.generate("a", max_tokens=2)
    pages = weakref.ref(dropped._parts.runner.cache.groups[0])
    closed.close()
    del dropped
    with pytest.raises(ktiree.Error, match="this model is closed"):
        list(stream)
    eventually(lambda: pages() is None and set(threading.enumerate()) <= before)


def test_a_fault_in_the_engine_leaves_nobody_waiting(model, monkeypatch):
    monkeypatch.setattr(Scheduler, "plan", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(ktiree.Error, match="engine has failed, with ZeroDivisionError"):
            model.generate("a")


@pytest.mark.parametrize("kind", ["batch", "stream", "logits"])
def test_ctrl_c_at_every_place(tiny_granite, kind):
    model, prompts, settings = (
        ktiree.load(tiny_granite, context=128),
        ["x" * 70 + "a", "x" * 70 + "b"],
        {"max_tokens": 3},
    )
    action = {
        "batch": lambda: model.generate(prompts, **settings),
        "stream": lambda: list(model.generate(prompts[0], stream=True, **settings)),
        "logits": lambda: model.logits(range(128)).tobytes(),
    }[kind]
    wanted = action()
    for _ in each_interruption(action):
        assert action() == wanted
        assert not requests_of(model)


def test_two_long_conversations_take_turns(tmp_path):
    model = ktiree.load(tiny_models.save("llama", tmp_path, changes={"max_position_embeddings": 20_000}))
    texts = ["ab" * 4500, "cd" * 4500]
    assert [prefilled(model, text) for text in texts] == [9000, 9000]
    for turn in (1, 2):
        assert [prefilled(model, text + " and" * turn) for text in texts] == [4, 4]


def test_the_cache_is_apart_from_the_context(tiny_granite):
    texts = [letter * 200 for letter in "abc"]
    for cache_tokens, again in [(256, 200), (768, 1), (None, 1)]:
        model = ktiree.load(tiny_granite, context=256, cache_tokens=cache_tokens)
        assert [prefilled(model, text) for text in texts * 2] == [200] * 3 + [again] * 3
        with pytest.raises(ktiree.ArgumentError, match="context holds 256"):
            model.generate("a" * 257)
    with pytest.raises(ktiree.ArgumentError, match="context holds 100"):
        ktiree.load(tiny_granite, cache_tokens=100).generate("a" * 101)
    with pytest.raises(ktiree.ArgumentError, match=r"cache_tokens \(100\) must be at least context \(200\)"):
        ktiree.load(tiny_granite, context=200, cache_tokens=100)


def test_finished_sequences_keep_to_their_share_of_the_cache(tiny_granite, monkeypatch):
    sizes = CacheOptions.sizes
    monkeypatch.setattr(
        CacheOptions, "sizes", lambda *given, **more: sizes(*given, **more)._replace(retained_tokens=64)
    )
    model = ktiree.load(tiny_granite)
    assert [prefilled(model, letter * 200) for letter in "aaba"] == [200, 1, 200, 200]
