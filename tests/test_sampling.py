import numpy as np
import pytest
from reference import normal, softmax

import ktiree
from ktiree.ops.sampling import Sampler
from ktiree.runtime.buffers import Buffer
from ktiree.runtime.runtime import kernels_of


def draws(runtime, logits, count, temperature=1.0, top_k=None, top_p=None, seed=0):
    sampler = Sampler(kernels_of(runtime), temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    buffer = Buffer(np.asarray(logits, np.float32))
    return [sampler(buffer) for _ in range(count)]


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


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_name_a_token(runtime, value):
    for temperature in (0, 1):
        assert 0 <= draws(runtime, np.full(33, value), 1, temperature, top_k=3, top_p=0.5)[0] < 33


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_k": 1.5}, {"top_p": 1.1}, {"seed": -1}])
def test_bad_settings(bad):
    with pytest.raises(ktiree.ArgumentError, match=next(iter(bad))):
        draws(None, normal(4), 1, **bad)
