"""RMS norm, RoPE and top-k routing."""

import numpy as np
import pytest
from reference import DTYPES, assert_rows_close, assert_same_bits, normal, softmax, wide

import ktiree
from ktiree.ops import rms_norm, rope, top_k_routing

ROUNDING = dict(zip(DTYPES, [1e-5, 1e-3, 8e-3], strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 77), (67, 1024)])
def test_rms_norm(runtime, dtype, shape):
    x, residual, weight = normal(*shape).astype(dtype), normal(*shape, seed=1).astype(dtype), normal(shape[1])

    def expected(rows):
        return rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + 0.1) * weight

    assert_rows_close(rms_norm(x, weight, eps=0.1, runtime=runtime), expected(wide(x)), ROUNDING[dtype])
    y, total = rms_norm(x, weight, eps=0.1, residual=residual, runtime=runtime)
    assert y.dtype == total.dtype == dtype
    assert_rows_close(y, expected(wide(x) + wide(residual)), ROUNDING[dtype])
    assert_rows_close(total, wide(x) + wide(residual), ROUNDING[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [2, 42, 128])
def test_rope(runtime, dtype, channels):
    positions = np.array([0, 1, 63, 4097, 1_000_003])
    x = normal(5, 3, channels).astype(dtype)
    pairs = wide(x[..., : channels // 2]) + 1j * wide(x[..., channels // 2 :])
    pairs *= np.exp(1j * positions[:, None, None] / 5e5 ** (np.arange(0, channels, 2) / channels))
    expected = np.concatenate([pairs.real, pairs.imag], axis=-1)
    assert_rows_close(rope(x, positions, theta=5e5, runtime=runtime), expected, ROUNDING[dtype])


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (5, 5), (32, 8), (387, 3)])
@pytest.mark.parametrize("renormalize", [True, False])
def test_top_k_routing(runtime, experts, k, renormalize):
    logits = normal(21, experts, scale=3).round(1)  # Rounding makes ties, and zeros of both signs.
    logits[0] += 1000
    ids, weights = top_k_routing(logits, k, renormalize=renormalize, runtime=runtime)
    np.testing.assert_array_equal(ids, np.argsort(-logits, axis=1, kind="stable")[:, :k])
    expected = np.take_along_axis(softmax(logits), ids, axis=1)
    np.testing.assert_allclose(weights, expected / (expected.sum(1, keepdims=True) if renormalize else 1), rtol=1e-5)


def test_nan_logits_still_give_distinct_experts(runtime):
    logits = np.array([[np.nan] * 6, [1, np.nan, -np.inf, -np.nan, np.inf, 0]], np.float32)
    ids, _ = top_k_routing(logits, 6, runtime=runtime)
    np.testing.assert_array_equal(np.sort(ids), [range(6)] * 2)


@pytest.mark.parametrize("rows", [slice(0, 1), slice(70, 71), slice(3, 12), slice(1, 68)])
def test_a_row_has_the_same_bits_in_any_batch(runtime, rows):
    x, positions = normal(71, 202), np.arange(71) * 13

    def everything(part):
        return [
            *rms_norm(x[part], x[0], residual=x[::-1][part], runtime=runtime),
            rope(x[part, None], positions[part], runtime=runtime),
            *top_k_routing(x[part], 7, runtime=runtime),
        ]

    for alone, batched in zip(everything(rows), everything(slice(None)), strict=True):
        assert_same_bits(alone, batched[rows])


def test_empty_batches():
    assert rms_norm(normal(0, 8), normal(8)).shape == (0, 8)
    assert rope(normal(0, 2, 8), []).shape == (0, 2, 8)
    assert [part.shape for part in top_k_routing(normal(0, 8), 2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm(normal(2, 8), normal(9)), r"weight must have shape \[8\]"),
        (lambda: rms_norm(normal(2, 8), normal(8), residual=normal(3, 8)), "residual must have shape"),
        (lambda: rms_norm(normal(2, 8), normal(8), residual=normal(2, 8).astype("f2")), "like x"),
        (lambda: rms_norm(normal(2, 8), normal(8), eps=-1), "eps"),
        (lambda: rope(normal(2, 1, 7), [0, 1]), "even"),
        (lambda: rope(normal(2, 1, 8), [0]), "positions must have shape"),
        (lambda: rope(normal(2, 1, 8), [0.5, 1]), "integers"),
        (lambda: top_k_routing(normal(2, 8), 9), "k must be from 1 to 8"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        call()
