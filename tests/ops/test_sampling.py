import types

import numpy as np
import pytest
from reference import normal, softmax

import ktiree
from ktiree.ops import Sampler, top_p_candidates
from ktiree.ops.logprobs import token_logprobs
from ktiree.ops.sampling import constrain, sample_batch
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.runtime import execution_of


def draws(runtime, logits, count, temperature=1.0, top_k=None, top_p=None, seed=0):
    sampler = Sampler(runtime=runtime, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    return [sampler(np.asarray(logits, np.float32)) for _ in range(count)]


def only(tokens):
    def fill_mask(mask):
        mask[:] = np.packbits(np.isin(np.arange(32 * len(mask)), list(tokens)), bitorder="little").view(np.int32)
        return True

    return types.SimpleNamespace(fill_mask=fill_mask, advance=lambda token: None)


@pytest.mark.parametrize("allowed", [[0], [15, 16], [31, 32, 47], [100], range(3, 101, 7)])
def test_a_mask_leaves_its_tokens_and_a_bias_ranks_them(runtime, allowed):
    logits, biases = normal(101), normal(101, seed=1)
    sampler = Sampler(runtime=runtime, logit_bias=dict(enumerate(biases.tolist())))
    constrain(sampler, only(allowed))
    assert sampler.candidates(logits, 101)[0] == sorted(allowed, key=lambda token: -(logits + biases)[token])
    assert {sampler(logits) for _ in range(30)} <= set(allowed)


@pytest.mark.parametrize("size", [1, 7, 49155])
def test_logprobs(runtime, size):
    logits = 5 * normal(size) + 100
    expected = np.log(softmax(logits.astype(np.float64)))
    scored = token_logprobs(execution_of(runtime), Buffer(logits[None].copy()), size // 2, 5)
    assert list(scored.top) == np.argsort(-logits)[:5].tolist()
    np.testing.assert_allclose([scored.logprob, *scored.top.values()], expected[[size // 2, *scored.top]], atol=1e-4)


@pytest.mark.parametrize("size", [1, 7, 49155])
def test_greedy_takes_the_first_best(runtime, size):
    logits = normal(size) - 10
    logits[-1] = logits.max()
    assert draws(runtime, logits, 1, temperature=0) == [logits.argmax()]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, None), (0.5, None, None), (2, 5, None), (1, None, 0.7), (1.5, 9, 0.8)]
)
def test_draws_follow_the_distribution(runtime, temperature, top_k, top_p):
    logits, count = normal(21), 2000
    order = np.argsort(-logits)[:top_k]
    shares = softmax(logits[order] / temperature)
    kept = np.cumsum(shares) - shares < (top_p or 2)
    expected = np.zeros(21)
    expected[order[kept]] = count * shares[kept] / shares[kept].sum()
    seen = np.bincount(draws(runtime, logits, count, temperature, top_k, top_p), minlength=21)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"temperature": 1e-20}])
def test_the_narrowest_settings_are_greedy(runtime, narrow):
    logits = normal(5000)
    assert set(draws(runtime, logits, 5, **narrow)) == {logits.argmax()}


def test_a_seed_repeats():
    first, again, other = (draws(None, normal(1000), 20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_broken_logits_are_refused(runtime, settings):
    for places, value in [(20, np.nan), (20, -np.nan), (20, np.inf), (slice(None), -np.inf)]:
        logits = normal(33)
        logits[places] = value
        with pytest.raises(ktiree.ArgumentError, match="NaN or infinity"):
            Sampler(runtime=runtime, **settings)(logits)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.5}, {"banned_tokens": [0, 1, 3]}])
def test_an_extreme_draw_gives_no_forbidden_token(runtime, narrow, uniform):
    sampler = Sampler(runtime=runtime, **narrow)
    sampler._random = types.SimpleNamespace(random=lambda dtype: uniform)
    assert sampler(np.array([0, 1, 9, -np.inf], np.float32)) == 2


@pytest.mark.parametrize(("temperature", "min_p"), [(1, 0.3), (3, 0.6), (1, 1)])
def test_min_p_keeps_what_transformers_keeps(runtime, temperature, min_p):
    import torch
    from transformers import MinPLogitsWarper

    logits = normal(21)
    kept = (
        MinPLogitsWarper(min_p)(None, torch.tensor(logits / temperature)[None])[0].isfinite().nonzero()[:, 0].tolist()
    )
    sampler = Sampler(runtime=runtime, temperature=temperature, min_p=min_p, seed=0)
    assert sorted({sampler(logits) for _ in range(500)}) == sorted(sampler.candidates(logits, 21)[0]) == kept


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_k": 1.5}, {"top_p": 1.1}, {"min_p": 2}, {"seed": -1}])
def test_bad_settings(bad):
    with pytest.raises(ktiree.ArgumentError, match=next(iter(bad))):
        Sampler(**bad)


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.5, 0, 0), (1, 0.2, 0), (1, 0, 0.7), (0.9, 0.3, -0.1)]
)
def test_penalties_bans_and_the_minimum_length(runtime, repetition, frequency, presence):
    logits = normal(13) - 0.8
    banned, *ends = np.argsort(-logits)[:3].tolist()
    penalties = {"repetition_penalty": repetition, "frequency_penalty": frequency, "presence_penalty": presence}
    sampler = Sampler(
        temperature=0, banned_tokens={banned}, end_tokens=ends, min_tokens=20, runtime=runtime, **penalties
    )
    counts = np.zeros(13)
    for step in range(40):
        penalized = np.where(logits < 0, logits * repetition, logits / repetition) - counts * frequency - presence
        scores = np.where(counts > 0, penalized, logits)
        scores[[banned, *ends] if step < 20 else banned] = -np.inf
        assert sampler(logits) == scores.argmax()
        counts[scores.argmax()] += 1
    assert counts[ends].any()


def test_top_p_candidates(runtime):
    logits = np.log(np.array([[0.1, 0.4, 0.1, 0.3, 0.1]] * 4, np.float32))
    ids, shares, counts = top_p_candidates(logits, [0, 0.5, 0.75, 1], 4, runtime=runtime)
    assert (ids.tolist(), counts.tolist()) == ([[1, 3, 0, 2]] * 4, [1, 2, 3, 4])
    np.testing.assert_allclose(shares, [[0.4, 0.3, 0.1, 0.1]] * 4, rtol=1e-5)


def test_a_batch_chooses_what_each_row_would_alone(runtime):
    kinds = [{"temperature": 0}, {"top_k": 5, "presence_penalty": 3}, {"top_p": 0.8}, {"banned_tokens": range(90)}, {}]
    kinds += [{"logit_bias": {3: 4}}, {"logit_bias": {100: 3}, "frequency_penalty": 1}]
    together, alone = ([Sampler(runtime=runtime, seed=1, **kind) for kind in kinds] for _ in range(2))
    for samplers in (together, alone):
        constrain(samplers[2], only([17, 40]))
        constrain(samplers[6], only(range(80, 101)))
    for step in range(20):
        rows = [Buffer(row[None].copy()) for row in normal(len(kinds), 101, seed=step)]
        expected = [sampler(row.array[0]) for sampler, row in zip(alone, rows, strict=True)]
        sample_batch(list(zip(together, rows, strict=True)))
        for row in rows:
            row.array[...] = np.nan  # The choices have been made.
        assert [sampler(row) for sampler, row in zip(together, rows, strict=True)] == expected


def test_only_the_repetition_penalty_counts_the_prompt(runtime):
    logits = normal(13) - 0.3
    prompt = np.argsort(-logits)[[0, 0, 1, 3]].tolist()
    penalties = {"repetition_penalty": 1.7, "frequency_penalty": 0.2, "presence_penalty": 0.4}
    sampler = Sampler(temperature=0, prompt=prompt, end_tokens=prompt[:1], min_tokens=2, runtime=runtime, **penalties)
    counts, in_prompt = np.zeros(13), np.isin(np.arange(13), prompt)
    for step in range(30):
        repeated = np.where(in_prompt | (counts > 0), np.where(logits < 0, logits * 1.7, logits / 1.7), logits)
        scores = repeated - 0.2 * counts - 0.4 * (counts > 0)
        scores[prompt[:1] if step < 2 else []] = -np.inf
        assert sampler(logits) == scores.argmax()
        counts[scores.argmax()] += 1
