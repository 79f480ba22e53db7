"""Drafts, their verification, and how their length adapts."""

import collections
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import tiny_models
from reference import softmax

import ktiree
from ktiree.engine.model import job_for
from ktiree.engine.runner import ModelRunner
from ktiree.engine.speculation import PromptLookup, Proposer, Speculation
from ktiree.ops import Sampler

FEW_LETTERS = [token for token in range(259) if not 64 <= token < 67]


@pytest.fixture(scope="module")
def model(tiny_granite):
    return ktiree.load(tiny_granite)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.1, "seed": 1, "frequency_penalty": 0.01}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize("kind", ["lookup", "same", "short", "other"])
def test_a_draft_does_not_change_the_text(model, tiny_granite, tmp_path, kind, sampling):
    sources = {"same": lambda: ktiree.load(tiny_granite), "short": lambda: ktiree.load(tiny_granite, context=100)}
    sources["other"] = lambda: ktiree.load(tiny_models.save("granitemoe", tmp_path, seed=1))
    draft, prompts = sources.get(kind, lambda: kind)(), ["abc" * 20, "The end", "x" * 690]
    settings = sampling | {
        "max_tokens": 150,
        "end_tokens": [],
        "banned_tokens": FEW_LETTERS if kind == "lookup" else [],
    }
    plain = model.generate(prompts, **settings)
    assert model.generate(prompts, draft=draft, **settings) == plain
    stream = model.generate(prompts[0], draft=draft, stream=True, **settings)
    assert "".join(stream) == plain[0]
    counts = stream._statistics
    assert counts.decoded == 149
    if not sampling:
        assert {"lookup": 20, "same": 100, "short": 10, "other": 0}[kind] <= counts.accepted <= counts.drafted


@pytest.mark.parametrize(
    "rule",
    [{"banned_tokens": FEW_LETTERS}, {"presence_penalty": 5.0}, {"logit_bias": {70: 100}}, {"regex": "(ab|cd){40}"}],
    ids=lambda rule: next(iter(rule)),
)
def test_a_draft_model_proposes_under_the_requests_rules(model, tiny_granite, rule):
    """It is the same model, so only a proposal that ignored a rule could be rejected."""
    reply = model.generate("abc", draft=ktiree.load(tiny_granite), max_tokens=60, min_tokens=60, details=True, **rule)
    assert reply.accepted_tokens == reply.drafted_tokens > 40


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [({}, "cdab"), ({"banned_tokens": [67]}, "c"), ({"logit_bias": {64: -100}}, "cd"), ({"regex": "cda+"}, "cda")],
)
def test_lookup_stops_before_a_token_that_is_not_allowed(model, rule, wanted):
    job = job_for(model._parts, "abcdab", rule)
    assert model.detokenize(PromptLookup().propose(job.tokens, 4, job.new_guesser).result()) == wanted


def test_sampled_speculation_has_the_models_distribution(model):
    """Three tokens of three letters, with a draft that is always made."""
    prompt, count = [64, 65, 66, 64], 900
    rows = {
        (first, second): model.logits([*prompt, 64 + first, 64 + second])[-3:, 64:67]
        for first in range(3)
        for second in range(3)
    }
    seen = collections.Counter()
    for seed in range(count):
        job = job_for(
            model._parts,
            "abca",
            {"temperature": 1.0, "seed": seed, "max_tokens": 3, "banned_tokens": FEW_LETTERS, "draft": "lookup"},
        )
        job.draft = [65, 66]
        model._parts.engine.run(job)
        seen[tuple(token - 64 for token in job.tokens[4:])] += 1
    assert seen[1, 2, 0] + seen[1, 2, 1] + seen[1, 2, 2] > 0
    for (first, second), logits in rows.items():
        shares = softmax(logits)
        for third, expected in enumerate(count * shares[0, first] * shares[1, second] * shares[2]):
            assert abs(seen[first, second, third] - expected) <= 4 * np.sqrt(expected) + 1


def test_lookup_prefers_the_longest_and_then_the_latest_match():
    assert PromptLookup().look_up([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 2) == [4, 5]
    assert PromptLookup().look_up([2, 3, 4, 2, 3, 6, 7, 2, 3], 2) == [6, 7]
    assert PromptLookup().look_up([1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert PromptLookup().look_up([1, 2, 3], 5) == PromptLookup().look_up([1], 5) == []


def test_the_length_grows_and_falls_to_zero_with_occasional_probes():
    class Zeros:
        probe_interval, calls = 10, 0

        def propose(self, tokens, count, new_guesser):
            self.calls += 1
            proposal = Future()
            proposal.set_result([0] * count)
            return proposal

    proposer, lengths, tokens = Proposer(drafter := Zeros(), 7), [], [0]

    def steps(count, token):
        lengths.clear()
        drafter.calls = 0
        for _ in range(count):
            proposal = proposer.propose(tokens, 99, None)
            draft = proposer.draft(proposal.result()) if proposal else []
            lengths.append(len(draft))
            tokens.extend([token] if token else [*draft, 0])

    steps(7, token=0)
    assert lengths == [0, 0, 2, 4, 6, 7, 7]
    steps(100, token=1)
    assert (sum(lengths), drafter.calls) == (7, 10)
    steps(20, token=0)
    assert lengths[-1] == 7


@pytest.mark.parametrize(
    ("draft", "window", "wanted"),
    [
        ([1, 0, 1], 0, [1, 0, 1, 3]),  # All within top-p.
        ([0, 2, 0], 0, [0]),
        ([0, 0, 0, 1, 3, 3], 0, [0, 0, 0, 3]),
        ([0, 0, 0, 1, 3, 3], 2, [0, 0, 0, 1, 3, 3, 3]),  # The second best, and then two of the best.
        ([0, 0, 0, 1, 3, 3], 1, [0, 0, 0, 1, 3, 3]),
        ([0, 0, 0, 1, 3, 1], 2, [0, 0, 0, 3]),
        ([0, 0, 0, 2, 3, 3], 2, [0, 0, 0, 3]),
        ([0, 0, 0, 1, 3], 2, [0, 0, 0, 3]),
    ],
)
def test_the_top_p_and_window_rules(draft, window, wanted):
    rows = np.log(np.array([[0.5, 0.3, 0.15, 0.05]] * 3 + [[0.01, 0.07, 0.02, 0.9]] * 4, np.float32))
    found = list(Speculation(None, None, "top_p", window).verify(Sampler(top_p=0.7, seed=0), rows, draft))
    assert found == wanted or (len(found) == 2 and found[:1] == wanted and found[1] in (0, 1))


def test_the_rules_in_a_model_and_mistakes(model, tiny_granite, folder):
    stream = model.generate(
        "abc" * 9,
        draft="lookup",
        accept="top_p",
        accept_window=2,
        top_p=0.99,
        temperature=0.1,
        seed=1,
        max_tokens=200,
        banned_tokens=FEW_LETTERS,
        stream=True,
    )
    assert len("".join(stream)) == 200
    assert stream._statistics.accepted > 20
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"a"', '"aa"'))
    for target, settings, message in [
        (model, {"draft": "ngram"}, '"off" or another loaded model'),
        (model, {"draft": "mtp"}, "needs a draft head"),
        (model, {"draft": model}, "another loaded model"),
        (model, {"draft": ktiree.load(folder)}, "another tokenizer"),
        (model, {"draft": "lookup", "accept_window": 2}, "needs accept"),
        (ktiree.load(tiny_granite, sparse_tokens=256), {"draft": "lookup"}, "sparse attention"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=message):
            target.generate("a", **settings)


def test_no_stream_waits_while_a_draft_model_reads_a_long_prompt(model, tiny_granite, monkeypatch):
    draft, may_go_on, run = ktiree.load(tiny_granite), threading.Event(), ModelRunner.run

    def held_after_one_step(runner, segments):
        if runner is draft._parts.runner and segments[0].start:
            may_go_on.wait()
        return run(runner, segments)

    monkeypatch.setattr(ModelRunner, "run", held_after_one_step)
    settings = {"max_tokens": 80, "end_tokens": []}
    try:
        assert model.generate("y" * 600, draft=draft, **settings) == model.generate("y" * 600, **settings)
    finally:
        may_go_on.set()
    assert draft._parts.engine.call(lambda scheduler: list(scheduler.requests)) == []
