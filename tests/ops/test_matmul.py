"""Linear, MLP and MoE compute the right thing on every target."""

import numpy as np
import pytest
import reference
from emulation import assert_paths_agree, make_runtime, tiles_from
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, assert_rows_close, assert_same_bits, matrices, normal, routes

import ktiree
from ktiree.ops.matmul import CHUNK_TOKENS

FORMATS = [("int4", 32), ("int4", 64), ("int4", 128), ("int8", 32), ("int8", 128), ("bf16", None), ("f16", None)]
FORMATS += [("f32", None), ("w4a8", 256), ("w8a8", 256), ("int5", 32), ("int6", 64)]
BOUNDS = {
    "int5": 0.03,
    "int6": 0.03,
    "int4": 0.03,
    "int8": 0.03,
    "w4a8": 0.03,
    "w8a8": 0.03,
    "bf16": 0.01,
    "f16": 1e-5,
    "f32": 1e-5,
}


def experts(runtime, formats, count=8, hidden=256, intermediate=256, group_size=None, **options):
    """An MoE and its dequantized weights."""
    shapes = [(count, intermediate, hidden)] * 2 + [(count, hidden, intermediate)]
    packed = [
        ktiree.quantize(matrices(*shape, seed=seed), format, group_size=group_size, runtime=runtime)
        for seed, (shape, format) in enumerate(zip(shapes, formats, strict=True))
    ]
    return ktiree.MoE(*packed, runtime=runtime, **options), [weight.dequantize() for weight in packed]


@pytest.mark.parametrize(("format", "group_size"), FORMATS)
def test_linear_at_every_tile_height(runtime, format, group_size):
    inputs = 3 * group_size if group_size else 77
    weight = ktiree.quantize(matrices(83, inputs), format, group_size=group_size, runtime=runtime)
    linear = ktiree.Linear(weight, runtime=runtime)
    for tokens in [*range(1, 18), 95, 96, 97, 200]:
        x = normal(tokens, inputs)
        assert_rows_close(linear(x), reference.wide(x) @ weight.dequantize().T, BOUNDS[format])


@pytest.mark.parametrize(("format", "low"), [("int4", -8), ("int8", -127)])
def test_integer_tiles_are_exact(runtime, format, low):
    random = np.random.default_rng(0)
    values = random.integers(low, -low, (48, 128)).astype(np.float32)
    values[:, ::32] = low  # Makes every scale 1.
    values[0] = low
    x = random.integers(-127, 128, (13, 128)).astype(np.float32)
    x[:, 1::32] = 127
    x[0], x[1] = 127, -127  # With the extreme weights, these saturate any sum that can.
    values[1, np.arange(128) % 32 > 0] = -low - 1
    weight = ktiree.quantize(values, format, runtime=runtime)
    np.testing.assert_array_equal(weight.dequantize(), values)
    linear = ktiree.Linear(weight, runtime=runtime)
    np.testing.assert_array_equal(linear(x), reference.wide(x) @ values.T)
    np.testing.assert_array_equal(linear(x[:1]), reference.wide(x[:1]) @ values.T)


@pytest.mark.parametrize(("format", "group_size"), FORMATS)
@pytest.mark.parametrize("tokens", [1, 7, 65])
def test_moe(runtime, format, group_size, tokens):
    hidden, intermediate = (768, 256) if group_size == 256 else (384, 128)
    moe, weights = experts(runtime, [format] * 3, hidden=hidden, intermediate=intermediate, group_size=group_size)
    x, routing = normal(tokens, hidden), routes(tokens, 8, 3)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights), BOUNDS[format])


@pytest.mark.parametrize(
    "formats",
    ["int4 int8 bf16", "bf16 int4 int8", "int8 f32 int4", "w4a8 int4 bf16", "bf16 w8a8 int8", "int4 int4 w4a8"],
)
def test_projections_may_differ_in_format(runtime, formats):
    moe, weights = experts(runtime, formats.split(), intermediate=256 if formats.endswith("a8") else 160)
    x, routing = normal(9, 256), routes(9, 8, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights), 0.03)


@pytest.mark.parametrize(("hidden", "intermediate"), [(1, 1), (17, 33), (100, 7), (63, 130)])
def test_float_weights_take_any_size(runtime, hidden, intermediate):
    moe, weights = experts(runtime, ["f16"] * 3, count=3, hidden=hidden, intermediate=intermediate)
    x, routing = normal(5, hidden), routes(5, 3, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights), 1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_results_have_the_type_of_x(runtime, dtype):
    moe, weights = experts(runtime, ["bf16"] * 3)
    gate, up, down = (stack[0] for stack in weights)
    x, routing = normal(5, 256).astype(dtype), routes(5, 8, 2)
    for result, expected in [
        (moe(x, *routing), reference.moe(x, *routing, *weights)),
        (ktiree.MLP(gate, up, down, runtime=runtime)(x), reference.mlp(x, gate, up, down)),
        (ktiree.Linear(gate, runtime=runtime)(x), reference.wide(x) @ gate.T),
    ]:
        assert result.dtype == dtype
        assert_rows_close(result, expected, 0.01)


def test_skipped_and_repeated_ids(runtime):
    moe, weights = experts(runtime, ["int4"] * 3)
    ids = np.array([[0, -1, 8], [3, 3, 3], [-5, 2**40, -(2**63)], [7, 2**32 + 1, 7]])
    x, shares = normal(4, 256), routes(4, 8, 3)[1]
    expected = reference.moe(x, ids, shares, *weights)
    shares[0, 1] = np.nan  # A skipped route's weight is never used.
    y = moe(x, ids, shares)
    assert_rows_close(y, expected, 0.03)
    assert not y[2].any()
    assert not moe(x, np.full((4, 3), -1), shares).any()


def test_swiglu_limit(runtime):
    moe, weights = experts(runtime, ["f32"] * 3, swiglu_limit=0.5)
    x, routing = normal(5, 256), routes(5, 8, 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights, limit=0.5), 1e-5)


def test_silu_over_its_whole_range(runtime):
    gate, up, down = (ktiree.quantize(np.array(m), "f32") for m in ([[1.0, 0]], [[0, 1.0]], [[1.0], [0]]))
    gates = np.linspace(-100, 100, 801, dtype=np.float32)
    y = ktiree.MLP(gate, up, down, runtime=runtime)(np.stack([gates, np.ones_like(gates)], axis=1))
    np.testing.assert_allclose(y[:, 0], gates / (1 + np.exp(-reference.wide(gates))), rtol=1e-5, atol=1e-30)


def test_many_tokens_on_one_expert_cross_runs_and_chunks(runtime):
    moe, weights = experts(runtime, ["int4"] * 3, count=2, hidden=64, intermediate=64)
    tokens = CHUNK_TOKENS + 1
    x, ids, shares = normal(tokens, 64), np.ones((tokens, 1), int), np.ones((tokens, 1))
    y = moe(x, ids, shares)
    assert_rows_close(y, reference.moe(x, ids, shares, *weights), 0.05)  # Rows this short average less.
    assert_paths_agree(runtime, moe(x[-1:], ids[-1:], shares[-1:]), y[-1:], 0.05)


@pytest.mark.parametrize("format", ["int4", "int8", "w4a8", "bf16"])
def test_a_row_has_the_same_bits_in_any_batch(runtime, format):
    hidden, intermediate = (256, 256) if format == "w4a8" else (96, 160)
    moe, _ = experts(runtime, [format] * 3, count=4, hidden=hidden, intermediate=intermediate)
    x, (ids, shares) = normal(150, hidden), routes(150, 4, 3)

    @given(st.lists(st.integers(0, 149), min_size=1, max_size=40))
    def check(rows):
        assert_same_bits(moe(x[rows], ids[rows], shares[rows]), whole[rows])

    with tiles_from(runtime, 1):
        whole = moe(x, ids, shares)
        check()


@pytest.mark.parametrize("threads", [1, 5])
def test_bits_do_not_depend_on_the_thread_count(runtime, threads):
    x, routing = normal(50, 256), routes(50, 8, 2)
    with make_runtime(runtime._execution.target, threads) as other:
        results = [experts(each, ["int4"] * 3)[0](x, *routing) for each in (runtime, other)]
    assert_same_bits(*results)


@pytest.mark.parametrize("format", ["int4", "int8", "w4a8", "bf16"])
@pytest.mark.parametrize("tokens", [6, 60])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_shows_in_its_own_row_only(runtime, format, tokens, poison):
    moe, _ = experts(runtime, [format] * 3)
    x, routing = normal(tokens, 256), routes(tokens, 8, 2)
    clean = moe(x, *routing)
    x[2, 40] = poison
    y = moe(x, *routing)
    assert not np.isfinite(y[2]).any()
    assert_same_bits(np.delete(y, 2, axis=0), np.delete(clean, 2, axis=0))


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
@pytest.mark.parametrize("format", ["int4", "w4a8"])
def test_activations_of_any_magnitude(runtime, format, scale):
    weight = ktiree.quantize(matrices(64, 256), format, runtime=runtime)
    for x in (normal(3, 256, scale=scale), normal(14, 256, scale=scale)):
        assert_rows_close(ktiree.Linear(weight, runtime=runtime)(x), reference.wide(x) @ weight.dequantize().T, 0.03)


def test_rotation_spreads_an_outlier(runtime):
    """It meets only zeros, so the result is made of the small inputs that share its scale."""
    values, x = matrices(64, 256), normal(5, 256)
    values[:, 7], x[:, 7] = 0, 30
    weight = ktiree.quantize(values, "w8a8", runtime=runtime)
    # Without the rotation, a step of 30 / 127 would make an error of 7%.
    assert_rows_close(ktiree.Linear(weight, runtime=runtime)(x), reference.wide(x) @ weight.dequantize().T, 0.03)


@pytest.mark.slow
def test_an_expert_of_kimi_size(runtime):
    moe, weights = experts(runtime, ["int4"] * 3, count=1, hidden=7168, intermediate=2048)
    x, routing = normal(19, 7168), routes(19, 1, 1)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *weights), 0.03)
