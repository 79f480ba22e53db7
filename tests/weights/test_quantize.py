import gguf
import numpy as np
import pytest
from reference import BF16, DTYPES, assert_rows_close, matrices, normal

import ktiree


def squared_error(weight, values):
    return np.square(weight - values.astype(np.float64)).sum()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_int8_is_within_half_a_step(runtime, dtype, group_size):
    values = normal(2, 35, 384).astype(dtype)
    weight = ktiree.quantize(values, "int8", group_size=group_size, runtime=runtime)
    groups = values.astype(np.float32).reshape(-1, group_size)
    errors = np.abs(weight.dequantize().reshape(groups.shape) - groups)
    assert (errors <= 0.505 / 127 * np.abs(groups).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 64), (4, 128), (5, 32), (5, 128), (6, 32), (6, 64)])
def test_fitted_scales_beat_rounding_to_the_largest_value(runtime, dtype, bits, group_size):
    values = normal(70, 384).astype(dtype)
    groups = values.astype(np.float64).reshape(-1, group_size)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -(half := 2 ** (bits - 1))
    plain = (np.clip(np.rint(groups / steps), -half, half - 1) * steps).reshape(values.shape)
    weight = ktiree.quantize(values, f"int{bits}", group_size=group_size, runtime=runtime)
    assert squared_error(weight.dequantize(), values) < 0.96 * squared_error(plain, values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotated_formats_stay_close(runtime, dtype):
    values = normal(2, 35, 512).astype(dtype)
    errors = {
        format: squared_error(ktiree.quantize(values, format, runtime=runtime).dequantize(), values)
        for format in ("w4a8", "w8a8")
    }
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    assert errors["w4a8"] < 0.85 * squared_error(
        gguf.dequantize(gguf.quantize(values.astype("f4"), q4_0), q4_0), values
    )
    assert errors["w8a8"] < 0.008**2 * squared_error(0, values)


@pytest.mark.parametrize(("format", "dtype"), [("bf16", BF16), ("f16", np.float16), ("f32", np.float32)])
def test_floats_are_only_rounded(format, dtype):
    values = normal(2, 3, 19, 45)
    weight = ktiree.quantize(values, format)
    assert (weight.shape, weight.format, weight.group_size) == (values.shape, format, None)
    np.testing.assert_array_equal(weight.dequantize(), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("format", ["int4", "int5", "int6", "int8", "w4a8", "w8a8"])
def test_degenerate_groups(runtime, format):
    values = np.stack([np.zeros(256), np.full(256, 0.3), normal(256, scale=1e-30), normal(256, scale=1e30)])
    values = np.vstack([values, np.full(256, 9e36), normal(256) * 10.0 ** -(np.arange(256) // 32)])
    restored = ktiree.quantize(values, format, runtime=runtime).dequantize()
    assert_rows_close(restored, values, {"int4": 0.1, "w4a8": 0.1, "int5": 0.05, "int6": 0.025}.get(format, 0.01))
    assert not ktiree.quantize(np.full((1, 256), 1e-42), format, runtime=runtime).dequantize().any()


def test_a_large_strided_matrix_is_packed_in_pieces():
    values = normal(1056, 2100).T
    assert np.abs(ktiree.quantize(values, "int8").dequantize() - values).max() < 0.03


@pytest.mark.parametrize(
    ("format", "group_size", "bits"),
    [
        ("int4", 32, 4.5),
        ("int4", 128, 4.125),
        ("int8", 32, 8.5),
        ("bf16", None, 16),
        ("w4a8", None, 4.5625),
        ("w8a8", None, 8.0625),
    ],
)
def test_bits_per_weight(format, group_size, bits):
    assert ktiree.quantize(matrices(64, 256), format, group_size=group_size).nbytes * 8 == bits * 64 * 256


@pytest.mark.parametrize(
    ("values", "format", "options", "message"),
    [
        (np.ones((4, 32)), "int3", {}, "one of int4, int8"),
        (np.ones((4, 48)), "int4", {}, "48 inputs"),
        (np.ones((4, 128)), "w4a8", {}, "128 inputs"),
        (np.ones((4, 256)), "w8a8", {"group_size": 32}, "256"),
        (np.ones((4, 96)), "int4", {"group_size": 48}, "one of 32, 64, 128"),
        (np.ones((4, 32)), "int4", {"group_size": "32"}, "must be an integer"),
        (np.ones((4, 32)), "bf16", {"group_size": 32}, "no groups"),
        (np.ones(32), "int4", {}, "shape"),
        (np.ones((0, 32)), "int4", {}, "no size of 0"),
        (np.ones((4, 32), int), "int4", {}, "floats"),
        ([[1.0], [1.0, 2.0]], "bf16", {}, "must be an array"),
        (np.full((4, 32), np.nan), "int4", {}, "NaN"),
        (np.full((4, 32), np.inf, BF16), "bf16", {}, "infinity"),
        (np.full((4, 32), -3e38), "int4", {}, "above 1e37"),
        (np.full((4, 32), 1e6), "f16", {}, "too large for f16"),
    ],
)
def test_bad_arguments(values, format, options, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        ktiree.quantize(values, format, **options)
