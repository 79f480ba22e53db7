"""Decoding with a model's own draft head."""

import math
import shutil

import draft_heads
import numpy as np
import pytest
import tiny_configs
import tiny_models
import torch
from draft_heads import head_logits
from paths import DATA
from pinned import save_model
from reference import assert_same_bits, softmax

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.bundles.writer import write_bundle
from ktiree.engine.draft_policy import DraftCosts, HeadRequest
from ktiree.engine.head_runner import HeadRunner
from ktiree.engine.model import job_for
from ktiree.modeling.program import Build
from ktiree.ops import Sampler
from ktiree.ops.guessing import Guess, Guesser
from ktiree.runtime.runtime import execution_of

TOKENS = tiny_models.TOKENS[:140]
LETTERS, STRIDES = 12, (1, 2, 5)


def set_costs(monkeypatch, token, head):
    """A tiny model's times are all overhead, and no test depends on timing."""
    for name, value in {"token": token, "head": head, "wants_plain_step": False, "wants_draft": False}.items():
        monkeypatch.setattr(DraftCosts, name, value)


@pytest.fixture(autouse=True)
def cheap_drafts(request, monkeypatch):
    if "measured" not in request.node.name:
        set_costs(monkeypatch, 0.0, 0.0)


@pytest.fixture(scope="module", params=["qwen3_5_moe", "deepseek_v3"])
def with_head(request, tmp_path_factory):
    """One family has snapshots, and the other has none."""
    draft_heads.save(request.param, folder := tmp_path_factory.mktemp("head") / request.param)
    return folder


def sentence(start, stride, length):
    """Counts through the letters, so a token's successor shows only in the two last tokens together."""
    return [64 + (start + stride * index) % LETTERS for index in range(length)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tiny_models.save(family := "qwen3_5", tmp_path_factory.mktemp("trained") / "model")
    config, random = tiny_configs.CONFIGS[family], np.random.default_rng(0)
    head, model = draft_heads.Mtp(family, config), tiny_models.model_class(config)(config)
    head.body = tiny_models.model_class(config)(head.body.config)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 4e-3)
    for _ in range(70):
        starts = zip(random.integers(LETTERS, size=12), STRIDES * 4, strict=True)
        tokens = torch.tensor([sentence(start, stride, 16) for start, stride in starts])
        outputs, hidden_states = draft_heads.hidden_states_of(model, family, tokens[:, :-3])
        losses = []
        for ahead in (1, 2, 3):  # The model, the head, and the head after its own hidden states.
            wanted = tokens[:, ahead : 13 + ahead]
            losses.append(torch.nn.functional.cross_entropy(model.lm_head(outputs[:, 1:]).mT, wanted[:, 1:]))
            if ahead < 3:
                outputs, hidden_states = head(model.get_input_embeddings()(wanted), hidden_states)
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    model.save_pretrained(folder)
    head.save_beside(folder)
    return folder


def counting(model, prompts, **settings):
    """Checks that the replies count on, and returns them."""
    replies = model.generate([sentence(*each) for each in prompts], max_tokens=100, details=True, **settings)
    for reply, (start, stride, length) in zip(replies, prompts, strict=True):
        assert reply.token_ids == sentence(start, stride, length + 100)[length:]
    return replies


def test_a_trained_head_is_accepted_through_chunks_a_cached_prefix_and_preemption(trained):
    model = ktiree.load(trained, step_tokens=32, cache_tokens=448, context=448)
    (chunked,), (cached,) = (counting(model, [(3, 2, length)], draft_tokens=2) for length in (90, 200))
    preempted = counting(model, [(start, STRIDES[start % 3], 100) for start in range(3)], draft_tokens=2)
    assert (chunked.cached_tokens, cached.cached_tokens > 180, model._parts.engine.load.preemptions > 0) == (
        0,
        True,
        True,
    )
    for reply in (chunked, cached, *preempted):
        assert reply.accepted_tokens > max(0.9 * reply.drafted_tokens, 55)
    assert counting(model, [(0, 1, 9)], draft="off")[0].drafted_tokens == 0


def test_drafts_shrink_to_nothing_as_they_cost_more(trained, monkeypatch):
    model, lengths = ktiree.load(trained), []
    for cost in (0.02, 0.4, 1.0):
        set_costs(monkeypatch, cost, 0.05)
        (reply,) = counting(model, [(1, 5, 9)])
        lengths.append(reply.drafted_tokens / (100 - reply.accepted_tokens))
    assert lengths[0] > lengths[1] > 1 > lengths[2] == 0
    set_costs(monkeypatch, 0.0, 0.0)
    assert not any(reply.drafted_tokens for reply in counting(model, [(start, 1, 9) for start in range(17)]))


def test_lookup_carries_the_heads_draft_on(trained, monkeypatch):
    set_costs(monkeypatch, 0.3, 0.6)
    model = ktiree.load(trained)
    alone, both = (counting(model, [(1, 5, 30)], draft=draft)[0] for draft in ("mtp", "mtp+lookup"))
    assert both.accepted_tokens > max(alone.accepted_tokens, 85)


def test_a_head_that_guesses_wrong_is_only_probed(with_head, monkeypatch):
    set_costs(monkeypatch, 0.3, 0.05)
    calls, run = [], HeadRunner.run
    monkeypatch.setattr(HeadRunner, "run", lambda *given: calls.append(1) or run(*given))
    reply = ktiree.load(with_head).generate("a", max_tokens=200, min_tokens=200, details=True)
    assert reply.drafted_tokens < 5 < len(calls) < 25


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.7, "seed": 1, "frequency_penalty": 0.01}, {"regex": "[a-c]{70}x"}],
    ids=["greedy", "sampled", "constrained"],
)
def test_the_text_is_that_of_no_draft(with_head, sampling):
    """With two letters, even a random head is often right."""
    settings = sampling | {
        "max_tokens": 80,
        "banned_tokens": [token for token in range(259) if token not in (64, 65, 87)],
    }
    model, prompts = ktiree.load(with_head), [TOKENS[:60], "The end", TOKENS[:127]]
    drafted = model.generate(prompts, details=True, **settings)
    assert drafted == ktiree.load(with_head).generate(prompts, details=True, draft="off", **settings)
    assert all(0 < reply.accepted_tokens < reply.drafted_tokens for reply in drafted)


def test_a_guess_follows_bans_biases_penalties_and_the_grammar(with_head):
    def guess(recorded=(), **settings):
        guesser = job_for(model._parts, "?", settings).new_guesser()
        for token in recorded:
            guesser.record(token)
        return guesser.guess(logits, np.array([2, 5]))

    model, logits = ktiree.load(with_head), np.zeros(64, np.float32)
    logits[[0, 1, 2, 33]] = 5, 4, 3, 2  # The letters a, b and c, and the token 161.
    assert guess() == (64, pytest.approx(softmax(logits)[0], rel=1e-4))
    assert guess(banned_tokens=[64]).token == guess([64], presence_penalty=2.0).token == 65
    assert guess(logit_bias={161: 4}).token == 161
    assert (guess(regex="c[ab]").token, guess([66], regex="cb").token, guess(regex="1")) == (66, 65, None)


def test_a_guesser_leaves_its_sampler_as_it_is():
    (sampler := Sampler(temperature=0, presence_penalty=9.0)).prepare(3)
    Guesser(sampler).record(0)
    assert sampler(np.array([2, 1, 0], np.float32)) == 0


def test_the_head_considers_common_tokens_and_those_of_the_request():
    request = HeadRequest(248320, 4, end_tokens=[248000])
    request.observe([5, 100000])
    assert np.flatnonzero(request.groups).tolist() == [*range(1024), 100000 // 32, 248000 // 32]


def test_confidence_is_corrected_by_what_was_sampled():
    request, tokens = HeadRequest(100, 4, []), [0]
    for step in range(200):
        request.observe(tokens)
        request.record(Guess(1, 0.95 if step % 2 else 0.1))
        tokens = [*tokens, 1 if step % 2 == 0 or step % 8 == 1 else 2]
    assert request.chance_of(Guess(1, 0.1)) > 0.9 > 0.35 > request.chance_of(Guess(1, 0.95)) > 0.2


def test_pauses_double_with_each_miss_in_a_row():
    request, guessed_at = HeadRequest(100, 4, []), []
    for step in range(60):
        request.observe([0] * (step + 1))
        if request.is_probe_due:
            request.record(Guess(0 if step == 34 else 1, 0.8))
            guessed_at.append(step)
    assert guessed_at == [0, 3, 8, 17, 34, 35, 38, 43, 52]


@pytest.mark.parametrize("truth", [0.1, 0.9])
def test_the_cost_of_a_token_is_measured_while_the_machine_drifts(truth):
    costs, plain_steps = DraftCosts(2), 0
    for step in range(400):
        plain_steps += (drafted := 0 if costs.wants_plain_step else 4) == 0
        costs.add_step(2, drafted, (2 + math.sin(step / 100)) * (2 + truth * drafted))
    assert costs.token == pytest.approx(truth, abs=0.02)
    assert plain_steps < 15


@pytest.mark.exhaustive
def test_shards_and_a_bundle_give_the_same_guesses(with_head, tmp_path):
    expected, execution = head_logits(ktiree.load(with_head), TOKENS, 130)[0], execution_of(None)
    write_bundle(find_source(with_head, None, execution), tmp_path, [Build(execution.target)], progress=False)
    assert_same_bits(head_logits(ktiree.load(tmp_path, runtime=ktiree.Runtime(shards=2)), TOKENS, 130)[0], expected)
    with pytest.raises(ktiree.ArgumentError, match="give the draft head to `ktiree bundle`"):
        ktiree.load(tmp_path, draft_head=with_head)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_saved_prompt_holds_the_heads_state(with_head, tmp_path, in_folder):
    options = {"prompt_cache": tmp_path} if in_folder else {}
    with ktiree.load(with_head, **options) as model:
        head_logits(model, [*TOKENS[:64], *[9] * 9], 66)  # Its first block differs only in the head's last keys.
        head_logits(model, TOKENS[:134], 100)
        model.save_prompt(tmp_path / "prompt.kv")
    model = ktiree.load(with_head, **options)
    if not in_folder:
        model.load_prompt(tmp_path / "prompt.kv")
    found, cached = head_logits(model, TOKENS, 135)
    assert cached >= 130
    assert_same_bits(found, head_logits(ktiree.load(with_head), TOKENS, 135)[0])


@pytest.fixture(scope="module")
def pinned_pair(tmp_path_factory):
    """The model of the saved fixtures, and a checkpoint with a head for it."""
    root = tmp_path_factory.mktemp("pinned")
    draft_heads.Mtp("qwen3_5", tiny_configs.CONFIGS["qwen3_5"]).save_beside(
        shutil.copytree(save_model("qwen3_5", root / "model"), root / "head")
    )
    return root / "model", root / "head"


@pytest.mark.parametrize("version", [3, 6])
@pytest.mark.parametrize("has_head", [False, True])
def test_a_saved_prompt_outlasts_gaining_or_losing_the_head(pinned_pair, version, has_head):
    """Only the fixture of version 6 holds a head's state."""
    source, head = pinned_pair
    model = ktiree.load(source, draft_head=head if has_head else None)
    model.load_prompt(DATA / f"prompt_of_qwen3_5_v{version}.kv")
    reply = model.generate("Once upon a time, !", max_tokens=8, details=True)
    assert (reply.cached_tokens, reply.drafted_tokens > 0) == (reply.prompt_tokens - 1, has_head)
    assert reply.text == ktiree.load(source).generate("Once upon a time, !", max_tokens=8)


def test_a_prompt_cache_from_before_the_head_is_used(pinned_pair, tmp_path):
    source, head = pinned_pair
    with ktiree.load(source, prompt_cache=tmp_path) as model:
        expected = model.generate(TOKENS, max_tokens=8)
    reply = ktiree.load(source, draft_head=head, prompt_cache=tmp_path).generate(TOKENS, max_tokens=8, details=True)
    assert (reply.text, reply.cached_tokens) == (expected, len(TOKENS) - 1)
