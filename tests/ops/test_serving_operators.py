"""The small operators around a serving engine's matmuls."""

import numpy as np
import pytest
import reference
import torch
from emulation import is_foreign
from reference import BF16, assert_rows_close, assert_same_bits, matrices, normal, softmax, wide

import ktiree
from ktiree import ops


def sylvester(size):
    return np.kron([[1, 1], [1, -1]], sylvester(size // 2)) if size > 1 else np.ones((1, 1))


def turned(x, angles, interleaved):
    first, second = (
        (slice(0, None, 2), slice(1, None, 2))
        if interleaved
        else (slice(angles.shape[1]), slice(angles.shape[1], None))
    )
    result, pairs = wide(x), (wide(x[..., first]) + 1j * wide(x[..., second])) * np.exp(1j * angles[:, None])
    result[..., first], result[..., second] = pairs.real, pairs.imag
    return result


def angles_at(positions, channels):
    return np.outer(positions, 10000.0 ** (-np.arange(0, channels, 2) / channels))


def test_a_packed_batch():
    batch = ops.PackedBatch([3, 0, 1, 2], cached=[0, 5, 9, 64])
    assert (batch.offsets.tolist(), batch.owners.tolist()) == ([0, 3, 3, 4, 6], [0, 0, 0, 2, 3, 3])
    assert batch.positions.tolist() == [0, 1, 2, 9, 64, 65]
    assert (batch.last_rows().tolist(), batch.last_rows([1, 1, 9, 9]).tolist()) == ([2, 3, 5], [2, 3, 4, 5])
    assert batch.first_rows([3, 0, 0, 1]).tolist() == [0, 1, 2, 4]
    prefills_first, rows = batch.reordered([3, 0, 2])
    assert (prefills_first.positions.tolist(), rows.tolist()) == ([64, 65, 0, 1, 2, 9], [4, 5, 0, 1, 2, 3])
    assert ops.PackedBatch([]).last_rows().size == 0


def test_gathering_splitting_and_merging_rows(runtime):
    x, kinds = normal(6, 33).astype(BF16), np.array([0, 1, 1, 0, 0, 2])
    assert_same_bits(ops.gather_rows(x, [5, 0, 5], runtime=runtime), x[[5, 0, 5]])
    for each in (kinds, kinds * 0, kinds >= 0):
        text, image = ops.split_rows(x, each, runtime=runtime)
        assert_same_bits(image, x[each != 0])
        assert_same_bits(ops.merge_rows(text, image, each, runtime=runtime), x)
    assert isinstance(ops.merge_rows(*ops.split_rows(torch.ones(6, 2), kinds), kinds), torch.Tensor)


def test_image_boundaries():
    tokens = [1, 2, *[9] * 4, *[9] * 2, 3, *[9] * 1]
    found = ops.image_boundaries(tokens, [[1, 4, 4], [1, 2, 4], [1, 2, 2]], 9)
    assert found.tolist() == [[0, 2, 6, 8, 9, 10], [0, 0, 1, 2, 2, 3]]
    assert (ops.image_boundaries([1], [], 9).tolist(), ops.image_boundaries([], [], 9).tolist()) == (
        [[0, 1], [0, 0]],
        [[0], [0]],
    )


def test_norm_with_biases_and_int8(runtime):
    (x, residual), (weight, bias, norm_bias) = normal(2, 5, 70), normal(3, 70)
    total = wide(x) + bias + residual
    wanted = total / np.sqrt((total**2).mean(axis=1, keepdims=True) + 1e-6) * weight + norm_bias
    options = {"residual": residual, "bias": bias, "norm_bias": norm_bias, "runtime": runtime}
    for found, expected in zip(ops.rms_norm(x, weight, **options), (wanted, total), strict=True):
        assert_rows_close(found, expected, 1e-5)
    codes, _ = ops.rms_norm(x, weight, int8_scale=2.5, **options)
    assert codes.dtype == np.int8
    assert np.abs(codes - np.clip(wanted * 127 / 2.5, -127, 127)).max() <= 0.501
    assert ops.rms_norm(x.astype(BF16), weight, bias=bias, runtime=runtime).dtype == BF16


@pytest.mark.exhaustive(when=is_foreign)
def test_quantizing_rows(any_runtime):
    x = np.array([[0.5, 1.5, -2.5, 127, 0.49999997, -126.5], [0] * 6, [np.nan, 1, 2, 3, 4, 5]], np.float32)
    codes, scales = ops.quantize_rows(x, runtime=any_runtime)
    assert codes.tolist() == [[0, 2, -2, 127, 0, -126], [0] * 6, [0] * 6]
    np.testing.assert_array_equal(scales, [127, 0, np.nan])
    codes, _ = ops.quantize_rows(x[:1], 7, bits=4, rounding="half_away", runtime=any_runtime)
    assert codes.tobytes() == bytes([0x21, 0x7D, 0x90])


@pytest.mark.parametrize(("bits", "largest"), [(8, 127), (4, 7)])
def test_a_weight_only_linear(runtime, bits, largest):
    weight, x, bias = matrices(50, 96), normal(7, 96), normal(50)
    codes, scales = ops.quantize_rows(weight, bits=bits, runtime=runtime)
    steps = np.abs(weight).max(axis=1, keepdims=True) / largest
    packed = ktiree.Weight.from_rows(codes, scales, bits=bits, runtime=runtime)
    np.testing.assert_allclose(packed.dequantize(), np.round(weight / steps) * steps, rtol=4e-3)
    found = ktiree.Linear(packed, bias=bias, runtime=runtime)(x)
    assert_rows_close(found, wide(x) @ (np.round(weight / steps) * steps).T + bias, 0.015)


def test_shift_smooth_and_hadamard(runtime):
    x, (shift, smooth) = normal(5, 96), normal(2, 96)
    assert_rows_close(ops.shift_and_smooth(x, shift, smooth, runtime=runtime), (wide(x) + shift) * smooth, 1e-6)
    assert_same_bits(ops.shift_and_smooth(x, smooth=2, runtime=runtime), 2 * x)
    for block in (1, 2, 32):
        assert_rows_close(
            ops.hadamard(x, block, runtime=runtime), (x.reshape(-1, block) @ sylvester(block)).reshape(5, 96), 1e-6
        )


@pytest.mark.parametrize("format", ["f32", "int8", "int4"])
def test_dispatched_experts(runtime, format):
    first, second = (ktiree.quantize(matrices(*shape), format) for shape in [(4, 128, 96), (4, 96, 64)])
    extras = {
        "first_bias": normal(4, 128),
        "second_bias": normal(4, 96),
        "shift": normal(64),
        "smooth": normal(4, 64, scale=0.2),
    }
    experts = ops.DispatchedExperts(first, second, hadamard=16, runtime=runtime, **extras)
    rows, counts, wanted = normal(110, 96), [3, 0, 100, 7], []
    for row, e in zip(wide(rows), np.repeat(range(4), counts), strict=True):
        gate, up = np.split(first.dequantize()[e] @ row + extras["first_bias"][e], 2)
        hidden = (gate / (1 + np.exp(-gate)) * up + extras["shift"]) * extras["smooth"][e]
        wanted.append(
            second.dequantize()[e] @ (hidden.reshape(-1, 16) @ sylvester(16)).reshape(-1) + extras["second_bias"][e]
        )
    found = experts(rows, [0, 3, 3, 103, 110])
    assert_rows_close(found, np.array(wanted), 1e-5 if format == "f32" else 0.03)
    padded, used = np.full((4, 101, 96), np.nan, np.float32), np.arange(101) < np.array(counts)[:, None]
    padded[used] = rows
    by_capacity = experts(padded, counts=counts)
    assert_same_bits(by_capacity[used], found)
    assert not by_capacity[~used].any()


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_with_a_bias(runtime, renormalize):
    logits, bias = normal(9, 37), normal(37, scale=0.05)
    ids, weights = ops.top_k_routing(logits, 4, bias=bias, renormalize=renormalize, runtime=runtime)
    np.testing.assert_array_equal(ids, np.argsort(-softmax(logits) - bias, axis=1)[:, :4])
    wanted = np.take_along_axis(softmax(logits), ids, axis=1)
    np.testing.assert_allclose(weights, wanted / (wanted.sum(axis=1, keepdims=True) if renormalize else 1), rtol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_both_styles_of_rope(runtime, interleaved):
    x, positions, own = normal(4, 3, 20), [0, 5, 100_000, 2], normal(4, 10)
    assert_rows_close(
        ops.rope(x, positions, interleaved=interleaved, runtime=runtime),
        turned(x, angles_at(positions, 20), interleaved),
        1e-5,
    )
    found = ops.rope(x, angles=(np.cos(own), np.sin(own)), interleaved=interleaved, runtime=runtime)
    assert_rows_close(found, turned(x, own, interleaved), 1e-5)


@pytest.mark.parametrize(("kind", "interleaved"), [("f16", False), ("int8", True), ("int8 with zeros", False)])
def test_block_attention(runtime, kind, interleaved):
    cache = ktiree.KVCache(
        layers=2,
        kv_heads=2,
        query_heads=4,
        head_dim=32,
        max_tokens=192,
        dtype="f16" if kind == "f16" else "q8_0",
        runtime=runtime,
    )
    scales, zeros = np.linspace(20, 70, 128).reshape(2, 2, 32), np.round(normal(2, 2, 32, scale=9)) * ("zeros" in kind)
    int8 = {
        f"{side}_{name}": each[i].reshape(-1)
        for i, side in enumerate(["key", "value"])
        for name, each in [("scale", scales), ("zero", zeros)]
    }
    shift, smooth = normal(2, 128)
    attend = ops.BlockAttention(
        cache, 1, interleaved=interleaved, shift=shift, smooth=smooth, **{} if kind == "f16" else int8
    )

    def wanted(qkv, count):
        queries, keys, values = np.split(qkv.reshape(len(qkv), 8, 32), [4, 6], axis=1)
        queries, keys = (turned(each, angles_at(range(len(qkv)), 32), interleaved) for each in (queries, keys))
        if kind != "f16":
            keys, values = (
                (np.clip(np.round(each * s + z), -127, 127) - z) / s
                for each, s, z in zip((keys, values), scales, zeros, strict=True)
            )
        return (reference.exact_attention(queries[-count:], keys, values)[0].reshape(count, -1) + shift) * smooth

    sequences, long, short = [cache.sequence(), cache.sequence()], normal(71, 256), normal(9, 256)
    found = attend(np.concatenate([long[:70], short[:2]]), sequences, [70, 2])
    assert_rows_close(found, np.concatenate([wanted(long[:70], 70), wanted(short[:2], 2)]), 2e-3)
    with pytest.raises(ktiree.CacheFullError):
        attend(normal(101, 256), sequences, [1, 100])
    found = attend(np.concatenate([long[70:], short[2:]]), sequences, [1, 7])
    assert_rows_close(found, np.concatenate([wanted(long, 1), wanted(short, 7)]), 2e-3)
    assert attend(long[:0], sequences, [0, 0]).shape == (0, 128)


X = normal(4, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.PackedBatch([1, -1]), "counts must be from 0"),
        (lambda: ops.PackedBatch([1]).reordered([1]), "below 1"),
        (lambda: ops.gather_rows(X, [4]), "below the 4"),
        (lambda: ops.merge_rows(X, X, [0, 1]), r"first must have shape \[1, H\]"),
        (lambda: ops.image_boundaries([9, 9, 1], [[1, 4, 4]], 9), "2 image tokens from 0 on do not fit grid 0"),
        (lambda: ops.hadamard(X, 12), "power of two"),
        (lambda: ops.quantize_rows(X, bits=3), "bits must be 8"),
        (lambda: ops.shift_and_smooth(X, [1, 2]), r"shift must have shape \[32\]"),
        (lambda: ktiree.Weight.from_rows(np.zeros((4, 30), np.int8), 1), "multiple of 32"),
        (lambda: ops.rope(X[None]), "positions must hold integers"),
        (lambda: ops.rope(X[None], [0], angles=(X, X)), "without positions"),
        (lambda: ops.DispatchedExperts(X[None], X[None]), r"first must have shape \[1, 64, 4\]"),
        (
            lambda: ops.BlockAttention(
                ktiree.KVCache(layers=1, kv_heads=1, query_heads=1, head_dim=32, max_tokens=1), 0, key_scale=1
            ),
            "q8_0",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        call()
