"""Every layout meets every tile on every target, in few enough calls for an emulator."""

import functools

import gguf
import ik_types
import ml_dtypes
import numpy as np
import published
import pytest
import reference
from emulation import STAND_INS, assert_paths_agree, has_tiles, has_tiles_on_avx2, make_runtime
from reference import assert_rows_close, assert_same_bits, matrices, normal

import ktiree
from ktiree.bundles.experts import read_experts
from ktiree.runtime.runtime import execution_of
from ktiree.tables.layouts import FORMATS, LAYOUTS
from ktiree.tables.targets import runnable_targets

ROWS = [*range(1, 14), 16, 17, 33, 49, 97]  # Of each expert in turn.
HIDDEN, INTERMEDIATE = 768, 256  # Hidden is more than one chunk of unpacked weights.


def is_emulated_variation(target, type):
    """Three of ik_llama.cpp's types have its three kinds of codes: levels, pairs and a trellis."""
    return target not in runnable_targets() and type in ik_types.PLAIN.keys() - {"IQ4_KS", "IQ2_KL", "IQ2_KT"}


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    @functools.cache
    def of_layout(name):
        """Gate, up and down, and their values."""
        shapes = [(len(ROWS), INTERMEDIATE, HIDDEN)] * 2 + [(len(ROWS), HIDDEN, INTERMEDIATE)]
        if name in FORMATS:
            size = 64 if name == "int4" else None
            packed = [
                ktiree.quantize(matrices(*shape, seed=i), name, group_size=size) for i, shape in enumerate(shapes)
            ]
            return packed, [weight.dequantize() for weight in packed]
        if name not in ("fp8", "uint4"):
            blocks = [published.gguf_blocks(name.upper(), *shape, seed=i) for i, shape in enumerate(shapes)]
            return [ktiree.Weight.from_gguf(data, name) for data, _ in blocks], [values for _, values in blocks]
        make = {"fp8": published.fp8, "uint4": functools.partial(published.gptq, symmetric=False, order=True)}[name]
        folder = tmp_path_factory.mktemp(name)
        values = published.save_layer(folder, make, experts=len(ROWS), hidden=HIDDEN, intermediate=INTERMEDIATE)
        return read_experts(folder, 3, None, execution_of(None))[0], values

    return of_layout


@pytest.fixture(scope="module")
def every_height(stacks):
    @functools.cache
    def of_layout(name):
        """Inputs that give each expert its rows, and the result, which all targets share."""
        ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(ROWS)), ROWS))
        ids = np.stack([ids, np.full_like(ids, -1)], axis=1)
        inputs = normal(len(ids), HIDDEN), ids, np.ones(ids.shape, np.float32)
        return inputs, reference.moe(*inputs, *stacks(name)[1])

    return of_layout


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.exhaustive(when=lambda any_runtime, layout: any_runtime.name == "i8mm" and layout in ("f16", "f32", "fp8"))
@pytest.mark.exhaustive(when=lambda any_runtime, layout: is_emulated_variation(any_runtime, layout.upper()))
def test_every_tile_height(any_runtime, stacks, every_height, layout):
    packed, _ = stacks(layout)
    assert {weight.format for weight in packed} == {layout}
    (x, ids, shares), expected = every_height(layout)
    moe = ktiree.MoE(*packed, runtime=any_runtime)
    y = moe(x, ids, shares)
    assert_rows_close(y, expected, 0.03 if LAYOUTS[layout].is_integer else 0.01)

    one_of_each = np.unique(ids[:, 0], return_index=True)[1]
    alone = moe(x[one_of_each], ids[one_of_each], shares[one_of_each])
    if LAYOUTS[layout].is_rotated or layout in ("f16", "f32"):
        assert_same_bits(alone, y[one_of_each])
    else:
        assert_paths_agree(any_runtime, alone, y[one_of_each], 0.03 if LAYOUTS[layout].is_integer else 0.003)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", STAND_INS, ids=lambda target: target.name)
def test_stand_ins_give_the_hardwares_bits(target, stacks):
    if STAND_INS[target] not in runnable_targets():
        pytest.skip("this CPU lacks the instructions themselves")
    with make_runtime(target) as emulated, make_runtime(STAND_INS[target]) as real:
        for layout in LAYOUTS:
            x, routing = normal(20, HIDDEN), reference.routes(20, 3, 1)
            assert_same_bits(*(ktiree.MoE(*stacks(layout)[0], runtime=each)(x, *routing) for each in (emulated, real)))


def one_byte_throughout(type):
    """A matrix with an output for each byte, and its values."""
    if type in ik_types.PLAIN:  # test_ik_types.py holds these values to ik_llama.cpp's.
        blocks = np.repeat(np.arange(256, dtype=np.uint8)[:, None, None], ik_types.block_bytes(type), 2)
        scale = {"IQ2_KT": 1 / 1.05, "IQ3_KT": 1 / 1.01}.get(type, 1)
        weight = ktiree.Weight.from_gguf(ik_types.with_scales(type, blocks, np.full(256, scale)), type)
        return weight, weight.dequantize()
    kind = gguf.GGMLQuantizationType[type]
    data = np.repeat(np.arange(256, dtype=np.uint8)[:, None], gguf.GGML_QUANT_SIZES[kind][1], axis=1)
    if type == "MXFP4":
        data[:, 0] = 128
    elif type == "NVFP4":
        data[:, :4] = 0x48
    else:
        published.with_scale(data, type, np.ones(256))
    return ktiree.Weight.from_gguf(data, kind), gguf.dequantize(data, kind)


@pytest.mark.parametrize("type", [*published.GGUF_TYPES, *ik_types.PLAIN])
@pytest.mark.exhaustive(when=lambda any_runtime, type: is_emulated_variation(any_runtime, type))
def test_extreme_integers_are_exact(any_runtime, type):
    """Each output has one byte throughout, which gives every sum that could overflow."""
    weight, values = one_byte_throughout(type)
    x = np.zeros((14, values.shape[1]), np.float32)
    x[:, :32] = np.random.default_rng(0).integers(-127, 128, (14, 32))
    x[:, 0], x[0, :32], x[1, :32] = 127, 127, -127
    linear = ktiree.Linear(weight, runtime=any_runtime)
    for rows in (x, x[:2]):
        # AMX's tiles hold a weight in bf16, which is too short for a level times its multiplier.
        is_rounded = has_tiles(any_runtime) and len(rows) > 2 and LAYOUTS[weight.format].multipliers
        largest = np.abs(rows) @ np.abs(values).T
        # Beyond f32's integers each of the 32 terms may be rounded. Two trellises have a factor that is no integer.
        is_inexact = (largest > 2**24) | (type in ("IQ2_KT", "IQ3_KT"))
        slack = (
            largest / 2**7 + 0.1 if is_rounded else largest / 2 ** (19 if type in ik_types.PLAIN else 21) * is_inexact
        )
        assert (np.abs(linear(rows) - reference.wide(rows) @ values.T) <= slack).all()


def test_extreme_rotated_integers_do_not_overflow(any_runtime):
    """Rotated, the first inputs of each 32 are flat, which gives the largest sums of a superblock."""
    values = np.zeros((2, 512), np.float32)
    values[:, ::32] = [[1], [-1]]
    for format in ("w4a8", "w8a8"):
        weight = ktiree.quantize(values, format)
        for x in (values, values.repeat(7, axis=0)):
            y = ktiree.Linear(weight, runtime=any_runtime)(x)
            np.testing.assert_allclose(y, reference.wide(x) @ weight.dequantize().T, rtol=1e-5)


def test_gate_and_up_may_need_different_encodings(any_runtime, stacks):
    parts = [(stacks(name)[0][i], stacks(name)[1][i]) for i, name in enumerate(["fp8", "q4_k", "q6_k"])]
    x, routing = normal(40, HIDDEN), reference.routes(40, 5, 2)
    y = ktiree.MoE(*(weight for weight, _ in parts), runtime=any_runtime)(x, *routing)
    assert_rows_close(y, reference.moe(x, *routing, *(values for _, values in parts)), 0.03)


@pytest.mark.exhaustive(when=has_tiles_on_avx2)
def test_attention(any_runtime):
    cache = ktiree.KVCache(layers=1, kv_heads=2, query_heads=6, head_dim=40, max_tokens=200, runtime=any_runtime)
    keys, values, queries = normal(150, 2, 40), normal(150, 2, 40, seed=1), normal(29, 6, 40)
    (sequence := cache.sequence()).append(0, keys, values)
    result = sequence.attend(0, queries)
    assert_rows_close(result, reference.attention(queries, keys, values), 1e-4)
    assert_same_bits(sequence.attend(0, queries[-1:]), result[-1:])


@pytest.mark.exhaustive(when=has_tiles_on_avx2)
@pytest.mark.parametrize(("heads", "depth", "width"), [(4, 32, 32), (8, 128, 128), (11, 160, 288), (16, 576, 512)])
def test_attention_in_16_bits(any_runtime, heads, depth, width):
    """Tokens differ in size, one channel stands out, equal signs make the largest sums, and stale NaNs follow."""
    sizes = {"kv_heads": 1, "query_heads": heads, "head_dim": depth, "value_dim": width}
    sequence = ktiree.KVCache(layers=1, **sizes, max_tokens=192, dtype="bf16", runtime=any_runtime).sequence()
    sequence.append(0, np.full((192, 1, depth), np.nan, np.float32), np.full((192, 1, width), np.nan, np.float32))
    sequence.truncate(0)
    keys, values, queries = normal(150, 1, depth), normal(150, 1, width, seed=1), normal(13, heads, depth, seed=2)
    keys[..., 3] *= 8
    values *= 10 ** normal(150, 1, 1) * 1e6  # Beyond f16.
    keys[:64], values[:64], keys[70], values[71], queries[0], queries[1] = 1, -3e6, 0, 0, 0.3, 0
    sequence.append(0, keys, values)
    stored = (each.astype(ml_dtypes.bfloat16) for each in (keys, values))
    result = sequence.attend(0, queries)
    assert_rows_close(result, reference.exact_attention(queries, *stored)[0], 0.01 if has_tiles(any_runtime) else 5e-3)
    assert_paths_agree(any_runtime, sequence.attend(0, queries[-1:]), result[-1:], 0.01)


@pytest.mark.exhaustive(when=lambda any_runtime, dtype: dtype != "bf16")
@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0"])
def test_a_later_token_that_is_not_finite_reaches_no_earlier_one(any_runtime, dtype):
    sizes = {"kv_heads": 1, "query_heads": 8, "head_dim": 32, "value_dim": 64}
    sequence = ktiree.KVCache(layers=1, **sizes, max_tokens=128, dtype=dtype, runtime=any_runtime).sequence()
    keys, values, queries = normal(90, 1, 32), normal(90, 1, 64, seed=1), normal(12, 8, 32, seed=2)
    sequence.append(0, keys, values)
    clean = sequence.attend(0, queries)
    sequence.truncate(80)
    values[83, 0, 40], keys[85, 0, 1] = np.nan, np.inf
    sequence.append(0, keys[80:], values[80:])
    result = sequence.attend(0, queries)
    assert_same_bits(result[:5], clean[:5])
    assert np.isnan(result[5:]).any(axis=-1).all()
