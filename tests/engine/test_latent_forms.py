"""Latent attention's expanded form, alone and in one step with the absorbed form."""

import numpy as np
import pytest
import tiny_configs
import tiny_models
from emulation import has_tiles
from near_ties import row_errors
from reference import assert_rows_close, assert_same_bits

import ktiree
from ktiree.engine.generation import Generation
from ktiree.engine.latent_forms import LatentForms

TOKENS = np.random.default_rng(1).integers(0, 259, 1100).tolist()  # More than one segment of expanded pages.
# Without experts, no near tie can decide a row.
CHANGES = tiny_configs.WHOLE_GROUP_LATENTS | {"max_position_embeddings": 1200, "first_k_dense_replace": 2}


@pytest.fixture(scope="module")
def latent_model(tmp_path_factory):
    folder = tiny_models.save("deepseek_v3", tmp_path_factory.mktemp("latent"), changes=CHANGES)
    return folder, tiny_models.reference_logits(folder, TOKENS)


def last_rows(model, prompts):
    """The logits after each prompt, when all arrive together."""
    rows = {}

    def job(index):
        return Generation(prompts[index], lambda logits: rows.setdefault(index, logits.array[0].copy()).argmax(), 1)

    with model._parts.engine.running([job(index) for index in range(len(prompts))]) as handles:
        for handle in handles:
            handle.wait()
    return np.stack([rows[index] for index in range(len(prompts))])


def test_every_row_keeps_the_bound_and_its_bits_in_any_long_chunk(latent_model):
    folder, expected = latent_model
    model = ktiree.load(folder)
    if not model._parts.runner.target.tuned:
        pytest.skip("the generic target has only the absorbed form")
    logits = model.logits(TOKENS)
    assert_rows_close(logits, expected, tiny_models.BOUND)
    for step_tokens in (275, 1100):
        (other := ktiree.load(folder, step_tokens=step_tokens))._parts.runner.latent_forms._wanted_runs = 3
        assert_same_bits(last_rows(other, [TOKENS])[0], logits[-1])
    tiny_models.never_expand(model)
    assert (model.logits(TOKENS[:100]) != logits[:100]).any()


def test_both_forms_share_a_step(latent_model):
    prompts = [TOKENS[300:305], TOKENS[:130], TOKENS[400:420], TOKENS[500:600], TOKENS[700:701]]
    alone = np.concatenate([last_rows(ktiree.load(latent_model[0]), [prompt]) for prompt in prompts])
    assert_same_bits(last_rows(ktiree.load(latent_model[0]), prompts), alone)
    assert_rows_close(alone[1:2], latent_model[1][129:130], tiny_models.BOUND)


@pytest.mark.exhaustive
def test_on_every_target(any_runtime, latent_model):
    if "-on-" in any_runtime.target or any_runtime.target in ("generic", "i8mm", "avx512", "avx512-base"):
        pytest.skip("another target has the same attention, or this one runs no whole model")
    folder, expected = latent_model
    logits = ktiree.load(folder, runtime=any_runtime, cache_tokens=256).logits(TOKENS[:140])
    assert row_errors(logits, expected[:140]).max() < (0.02 if has_tiles(any_runtime) else tiny_models.BOUND)


@pytest.mark.exhaustive
def test_queries_that_grow_with_their_position(tmp_path):
    sizes = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "qk_head_dim": 64, "head_dim": 64}
    rope = tiny_configs.CONFIGS["mistral4"].rope_parameters | {"partial_rotary_factor": 0.5}
    model = ktiree.load(tiny_models.save("mistral4", tmp_path, changes=sizes | {"rope_parameters": rope}))
    assert model._parts.runner.latent_forms.fewest_tokens
    tiny_models.assert_matches_transformers(model, tmp_path)


def test_runs_are_cut_for_more_threads_than_heads(latent_model):
    forms = LatentForms(ktiree.load(latent_model[0])._parts.runner.model, threads=8)
    assert forms.fewest_tokens == 60
    arguments = forms.arguments([0, 2, 202, 261, 321])
    assert arguments["expanded_runs"] == [2, 66, 68, 67, 135, 67, 261, 60]
    assert arguments["absorbed_rows"] == [0, 1, *range(202, 261)]
