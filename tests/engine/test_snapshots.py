"""Models with windows, recurrent layers or an indexer, through all that reuses or shares a cache."""

import functools
import types

import numpy as np
import pinned
import pytest
import tiny_configs
import tiny_deepseek_v41
import tiny_models
from commands import run
from near_ties import row_errors
from paths import DATA
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.bundles.origins import open_model
from ktiree.engine.cache_options import CacheOptions
from ktiree.engine.loading import load_model
from ktiree.engine.stream import statistics_of
from ktiree.tables.targets import runnable_targets

WITH_SNAPSHOTS = ["gpt_oss", "qwen3_5_moe", "gemma4", "mistral", "deepseek_v4", "qwen4_exp"]
KINDS = ["gpt_oss", "qwen3_5_moe", "gemma4", "glm_moe_dsa", "deepseek_v4", "glm5_next", "qwen4_exp"]
WITH_SNAPSHOTS += ["nemotron_h", "lfm2_moe", "deepseek_v41"]
KINDS += ["nemotron_h", "lfm2_moe", "mimo_v2_flash", "minimax_m3_vl", "deepseek_v41"]
USUAL = ["gpt_oss", "qwen3_5_moe", "glm_moe_dsa", "deepseek_v4", "nemotron_h"]  # One for each kind of layer.
ON_ONE_HOST = {"nemotron_h": "experts without a gate", "deepseek_v41": "pass on more than the residual"}
LETTERS = {"banned_tokens": [token for token in range(259) if not 64 <= token < 70], "repetition_penalty": 3}
_random = np.random.default_rng(0)


def words(size):
    return "".join(_random.choice(list("abc def"), size))


PROMPTS = ["Once upon a time, " * 5 * (index % 3) + words(10 * index + 1) for index in range(14)]
SYSTEM, FIRST, SECOND = (words(size) for size in (150, 140, 130))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("snapshots")

    @functools.cache
    def save(family):
        folder = root / family
        return tiny_deepseek_v41.save(folder) if family == "deepseek_v41" else tiny_models.save(family, folder)

    return save


def reply(model, messages):
    """With the number of the prompt's tokens that were computed."""
    text = "".join(stream := model.chat(messages, stream=True, max_tokens=40, **LETTERS))
    return text, statistics_of(stream).prefilled


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("family", WITH_SNAPSHOTS)
@pytest.mark.exhaustive(when=lambda family: family not in USUAL)
def test_a_conversation_computes_only_what_is_new(saved, family):
    model = ktiree.load(saved(family))
    opening = [message("system", SYSTEM), message("user", FIRST)]
    answer, _ = reply(model, opening)
    history = [*opening, message("assistant", answer)]
    own_markup = len("[user]") + 1 + len("[assistant]")
    for messages, most in [
        # With the answer's last token and its end.
        ([*history, message("user", SECOND)], 2 + own_markup + len(SECOND)),
        ([*history, message("user", SECOND)], len("[assistant]")),
        ([*history, message("user", SECOND[:70] + "!")], own_markup + 71),
        ([*opening, message("assistant", "No."), message("user", "x")], len("[assistant]No.") + 1 + own_markup + 1),
        ([opening[0], message("user", "x")], own_markup + 1),
    ]:
        text, computed = reply(model, messages)
        assert computed <= most
        assert text == reply(ktiree.load(saved(family)), messages)[0]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.exhaustive(when=lambda family: family not in USUAL)
def test_batching_preemption_and_drafts_change_no_text(saved, family):
    settings = {"max_tokens": 90, "frequency_penalty": 0.3, **LETTERS}  # Or one letter would soon repeat.
    alone = [ktiree.load(saved(family)).generate(prompt, **settings) for prompt in PROMPTS]
    assert len(set(alone)) > 10
    model = ktiree.load(saved(family), cache_tokens=448)
    assert model.generate(PROMPTS, **settings) == alone
    assert model._parts.engine._scheduler.preemptions
    assert model.generate(PROMPTS, draft="lookup", **settings) == alone

    # A draft model with the same weights guesses right, and one with other weights only some of the time.
    drafts = [ktiree.load(saved(family), weights=weights) for weights in (None, "int8")]
    prompts, settings = PROMPTS[3:9], {"max_tokens": 90, "frequency_penalty": 0.1}
    streams = [model.generate(prompt, draft=draft, stream=True, **settings) for draft in drafts for prompt in prompts]
    assert list(map("".join, streams)) == 2 * model.generate(prompts, **settings)
    counts = list(map(statistics_of, streams))
    assert 0 < sum(each.accepted for each in counts) < sum(each.drafted for each in counts)


@pytest.mark.parametrize("family", [*KINDS, "mistral"])
@pytest.mark.exhaustive(when=lambda family: family not in USUAL)
def test_a_saved_prompt_keeps_its_snapshots(saved, family, tmp_path):
    first, second = (ktiree.load(saved(family)) for _ in range(2))
    messages = [message("system", SYSTEM), message("user", FIRST)]
    answer, _ = reply(first, messages)
    first.save_prompt(path := tmp_path / "prompt")
    second.load_prompt(path)
    assert reply(second, messages)[0] == answer
    edited = [messages[0], message("user", "x")]
    text, computed = reply(second, edited)
    assert (text, computed < 20) == (reply(first, edited)[0], True)

    path.write_bytes(path.read_bytes()[:-9])
    third = ktiree.load(saved(family))
    with pytest.raises(ktiree.CheckpointError, match="truncated or damaged"):
        third.load_prompt(path)
    assert third._parts.runner.cache.used_slots == ktiree.load(saved(family))._parts.runner.cache.used_slots
    with pytest.raises(ktiree.CheckpointError, match="from another model"):
        second.load_prompt(DATA / "prompt_of_checkpoint_v1.kv")


@pytest.mark.parametrize(("family", "version"), [("gpt_oss", 3), ("qwen3_5", 3), ("qwen3_5", 4), ("qwen3_5", 5)])
def test_prompts_saved_in_each_format(family, version, tmp_path):
    first, second = (ktiree.load(pinned.save_model(family, tmp_path)) for _ in range(2))
    second.load_prompt(DATA / f"prompt_of_{family}_v{version}.kv")
    prompt = second.tokenize("Once upon a time, ")
    (prefix,) = second._parts.engine._scheduler.prefixes
    assert (list(prefix.tokens), sorted(prefix.allocation.snapshots)) == (prompt, [17, 18])
    resumed = np.stack(tiny_models.decoded_logits(second, [*prompt, 1, 2], 19))
    assert_rows_close(resumed, first.logits([*prompt, 1, 2])[19:], 3e-3)


def test_the_memory_of_a_window_does_not_grow(tmp_path):
    model = ktiree.load(tiny_models.save("gpt_oss", tmp_path, changes={"max_position_embeddings": 20000}))
    model.generate("ab" * 9900, max_tokens=150, **LETTERS)
    with_window, without = (group.pages.array.any(axis=(0, 2, 3)).sum() for group in model._parts.runner.cache.groups)
    assert without == 312
    assert with_window < 30  # A step's pages, and two for each snapshot.


def test_a_long_window_has_the_same_bits_in_any_step(tmp_path):
    """Its segments are then longer than two pages."""
    changes = {"sliding_window": 2100, "max_position_embeddings": 3000}
    model, tokens = ktiree.load(tiny_models.save("mistral", tmp_path, changes=changes)), TOKENS * 5
    logits = model.logits(tokens)
    assert_rows_close(logits, tiny_models.reference_logits(tmp_path, tokens), 3e-3)
    assert_same_bits(np.stack(tiny_models.decoded_logits(model, tokens, 2450)), logits[2450:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", KINDS)
def test_bundles_shards_and_stages(saved, family, tmp_path):
    one = ktiree.Runtime(shards=1)
    expected = ktiree.load(saved(family), runtime=one).logits(TOKENS)
    assert run("bundle", saved(family), "-o", tmp_path / "bundle")[0] == 0
    assert_same_bits(ktiree.load(tmp_path / "bundle", runtime=ktiree.Runtime(shards=2)).logits(TOKENS), expected)
    if family in ON_ONE_HOST:
        return
    hosts = types.SimpleNamespace(
        own_experts=lambda layer, count: list(range(count)),
        join=lambda layer, own: ktiree.MoE(*own.weights, **own.options, runtime=one),
    )
    staged = load_model(
        open_model(saved(family), None, progress=False),
        None,
        CacheOptions(context=None, tokens=None, dtype="f16", target=runnable_targets()[0]),
        one._execution,
        False,
        hosts,
    )
    assert_same_bits(staged.logits(TOKENS), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [family for family in KINDS if family in tiny_configs.CONFIGS])
@pytest.mark.parametrize("options", [{"target": "generic", "shards": 2}, {"target": "avx2"}], ids=["generic", "avx2"])
def test_other_targets(saved, family, options):
    if options["target"] not in [target.name for target in ktiree.tables.targets.runnable_targets()]:
        pytest.skip("this CPU cannot run it")
    tiny_models.assert_matches_transformers(
        ktiree.load(saved(family), runtime=ktiree.Runtime(**options)), saved(family)
    )


@pytest.mark.parametrize(("family", "dtype"), [("gpt_oss", "q8_0"), ("qwen3_5_moe", "bf16"), ("deepseek_v4", "bf16")])
def test_other_cache_types(saved, family, dtype):
    model = ktiree.load(saved(family), cache_dtype=dtype)
    logits = model.logits(TOKENS[:130])
    assert np.median(row_errors(logits, tiny_models.reference_logits(saved(family), TOKENS[:130]))) < 0.02
    assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:130], 100)), logits[100:])


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("gpt_oss", {"sparse_tokens": 512}, "sparse_tokens .* this one has sliding windows"),
        ("qwen3_5_moe", {"sparse_tokens": 512}, "sparse_tokens .* this one has recurrent layers"),
        ("glm_moe_dsa", {"sparse_tokens": 512}, "sparse_tokens .* this one has an indexer"),
        ("glm_moe_dsa", {"cache_dtype": "q8_0"}, "an indexer or pooled keys needs an f16 or bf16 cache"),
        ("qwen3_5_moe", {"shared_cache": "x", "context": 64}, "recurrent layers, so its cache cannot be shared"),
    ],
)
def test_what_makes_no_sense_is_refused(saved, family, options, cause):
    with pytest.raises(ktiree.ArgumentError, match=cause):
        ktiree.load(saved(family), **options)


@pytest.mark.parametrize("family", ON_ONE_HOST)
def test_a_model_that_cannot_be_split_among_hosts_is_refused(saved, family, tmp_path):
    status, _, errors = run("bundle", saved(family), "-o", tmp_path / "bundle", "--expert-group")
    assert (status, ON_ONE_HOST[family] in errors) == (1, True)
