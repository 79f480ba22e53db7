"""Each published format is packed with its values intact, and damaged ones are refused by name."""

from functools import partial

import gguf
import numpy as np
import published
import pytest
import reference
import torch
from published import awq, compressed_tensors, floats, fp8, gptq, mxfp4, mxfp8, nvfp4, save_layer
from reference import assert_rows_close, normal, routes

import ktiree
from ktiree.checkpoints.source import find_checkpoint
from ktiree.runtime.runtime import execution_of
from ktiree.weights.pack import plan_import
from ktiree.weights.weight import pack

STEM = "model.layers.3.mlp.experts.1.up_proj"
SYMMETRIC = {"quant_method": "gptq", "sym": True}
# How a matrix is made, its quantization_config, and the layout that it must get.
SCHEMES = {
    "Kimi-K2": (compressed_tensors, {"quant_method": "compressed-tensors"}, "int4"),
    "Kimi-K2 in bytes": (partial(compressed_tensors, packed=torch.uint8), None, "int4"),
    "f16 scales per row": (partial(compressed_tensors, dtype=torch.float16, group=None), None, "q4_0"),
    "compressed zero points": (partial(compressed_tensors, zeros=True, group=128), None, "uint4"),
    "compressed act-order": (partial(compressed_tensors, order=True), None, "int4"),
    "W8A16": (partial(published.compressed_bytes, group=128), None, "int8"),
    "W8A8": (partial(published.compressed_bytes, dtype=torch.float16, packs=False), None, "q8_0"),
    "GPTQ": (gptq, SYMMETRIC, "q4_0"),
    "GPTQ with no config": (gptq, None, "uint4"),
    "GPTQ act-order": (partial(gptq, order=True, group=32), SYMMETRIC, "q4_0"),
    "GPTQ asymmetric": (partial(gptq, symmetric=False, order=True), {"quant_method": "gptq"}, "uint4"),
    "GPTQ with zero points of 0": (partial(gptq, symmetric=False, lowest=0), {"quant_method": "gptq"}, "uint4"),
    "GPTQ v2": (
        partial(gptq, symmetric=False, less=0),
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
        "uint4",
    ),
    "AWQ": (awq, {"quant_method": "awq", "version": "GEMM"}, "uint4"),
    "block FP8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
    "small blocks": (partial(fp8, block=(64, 32), name="weight_scale", dtype=torch.bfloat16), None, "fp8"),
    "FP8 with exponents": (partial(fp8, name="scale", dtype=torch.float8_e8m0fnu), None, "fp8"),
    "FP8 per channel": (partial(fp8, block=(1, None), name="weight_scale"), None, "fp8"),
    "FP8 per channel, flat": (partial(fp8, block=(1, None), name="weight_scale", shape=(-1,)), None, "fp8"),
    "FP8 per tensor": (partial(fp8, block=(None, None), name="weight_scale", shape=()), None, "fp8"),
    "MXFP4": (partial(mxfp4, dtype=torch.float8_e8m0fnu), None, "mxfp4"),
    "compressed MXFP4": (partial(mxfp4, names=("weight_packed", "weight_scale")), None, "mxfp4"),
    "MXFP8": (mxfp8, {"quant_method": "compressed-tensors"}, "fp8"),
    "ModelOpt's NVFP4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
    "compressed NVFP4": (partial(nvfp4, divides=True), {"quant_method": "compressed-tensors"}, "nvfp4"),
    "bf16": (floats, None, "bf16"),
}


def imported(folder):
    return pack(plan_import(find_checkpoint(folder, progress=False).tensors().matrices(STEM), ()), execution_of(None))


def assert_computes(moe, values, bound=0.03):
    x, routing = normal(7, values[0].shape[2]), routes(7, len(values[0]), 2)
    assert_rows_close(moe(x, *routing), reference.moe(x, *routing, *values), bound)


@pytest.mark.parametrize(("make", "config", "layout"), SCHEMES.values(), ids=SCHEMES)
def test_safetensors_schemes(tmp_path, make, config, layout):
    values = save_layer(tmp_path, make, config=config and {"quantization_config": config})
    weight = imported(tmp_path)
    assert weight.format == layout
    np.testing.assert_allclose(weight.dequantize(), values[1][1], rtol=1e-6 * (layout == "nvfp4"))
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, layer=3), values)


@pytest.mark.parametrize("block", [(128, 128), (1, None)])
def test_fp8_takes_any_size(runtime, tmp_path, block):
    values = save_layer(tmp_path, partial(fp8, block=block), hidden=301, intermediate=190)
    np.testing.assert_array_equal(imported(tmp_path).dequantize(), values[1][1])
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, 3, runtime=runtime), values, 0.01)


@pytest.mark.parametrize("type", published.GGUF_TYPES)
def test_gguf_types(runtime, type):
    inputs = 3 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]  # Most such rows end within a word.
    data, values = published.gguf_blocks(type, 2, 37, inputs)
    weight = ktiree.Weight.from_gguf(data, type, runtime=runtime)
    assert (weight.format, weight.shape) == (type.lower(), values.shape)
    np.testing.assert_array_equal(weight.dequantize(), values)


@pytest.mark.parametrize("type", [each for each in published.GGUF_TYPES if each not in ("MXFP4", "NVFP4")])
def test_scales_may_be_subnormal(runtime, type):
    """As many of a real model's are."""
    data, _ = published.gguf_blocks(type, 32, 256)
    kind = gguf.GGMLQuantizationType[type]
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    published.with_scale(blocks, type, np.linspace(1e-7, 5e-5, len(blocks)))
    x, linear = normal(2, 256), ktiree.Linear(ktiree.Weight.from_gguf(data, type), runtime=runtime)
    assert_rows_close(linear(x), reference.wide(x) @ gguf.dequantize(data, kind).T, 0.1)


def test_nvfp4_that_is_damaged(tmp_path):
    for change, message in [
        (lambda tensors: tensors.pop(f"{STEM}.weight_scale_2"), "needs one float in either weight_scale_2"),
        (lambda tensors: tensors[f"{STEM}.weight_scale_2"].fill_(torch.nan), "scale that is NaN"),
        (lambda tensors: tensors[f"{STEM}.weight_scale"].view(torch.uint8)[3].fill_(0x7F), "NaN or negative"),
    ]:
        save_layer(tmp_path, nvfp4)
        published.edit_tensors(tmp_path / "model.safetensors", change)
        with pytest.raises(ktiree.CheckpointError, match=message):
            ktiree.MoE.from_checkpoint(tmp_path, 3)


@pytest.mark.parametrize("type", ["F32", "F16", "BF16"])
def test_gguf_floats(type):
    kind = gguf.GGMLQuantizationType[type]
    data = gguf.quantize(normal(5, 7), kind)
    for given in (data, data.view(np.uint8)):
        np.testing.assert_array_equal(ktiree.Weight.from_gguf(given, kind).dequantize(), gguf.dequantize(data, kind))


@pytest.mark.parametrize("type", ["TQ1_0", "TQ2_0"])
def test_other_gguf_types_are_widened(type):
    data = gguf.quantize(normal(4, 64, 512), gguf.GGMLQuantizationType[type])
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[type])
    cost = rf"{type}; widening to int8 takes 0\.139 MB of memory instead of {data.nbytes / 1e6:.3g} MB"
    with pytest.warns(UserWarning, match=cost) as warnings:
        weight = ktiree.Weight.from_gguf(data, type)
    assert len(warnings) == 1
    assert_rows_close(weight.dequantize(), values, 0.008)


@pytest.mark.parametrize("type", published.GGUF_TYPES)
def test_gguf_types_keep_their_size(type):
    data, _ = published.gguf_blocks(type, 64, 512)
    assert (
        ktiree.Weight.from_gguf(data, type).nbytes
        <= {"IQ2_XXS": 1.13, "IQ2_XS": 1.11, "IQ3_XXS": 1.09, "IQ4_XS": 1.08}.get(type, 1.06) * data.nbytes
    )


@pytest.mark.parametrize(
    ("make", "bits"), [(compressed_tensors, 4.5), (fp8, 8), (mxfp4, 4.25), (nvfp4, 4.5), (mxfp8, 8.25)]
)
def test_safetensors_schemes_keep_their_size(tmp_path, make, bits):
    save_layer(tmp_path, make)
    assert 8 * imported(tmp_path).nbytes <= (1.1 if make is mxfp8 else 1.06) * bits * 128 * 256


@pytest.mark.parametrize(
    ("data", "type", "message"),
    [
        (np.zeros((2, 18), np.uint8), "Q9_9", "type Q9_9, which neither"),
        (np.zeros((2, 292), np.uint8), "Q8_K", "type Q8_K, which neither"),
        (np.zeros((2, 18), np.uint8), None, "type must be a name"),
        (np.zeros((2, 19), np.uint8), "Q4_0", "rows of 19 bytes"),
        (np.zeros((2, 18), np.float32), "Q4_0", "must be uint8"),
        (np.zeros(18, np.uint8), "Q4_0", "shape"),
        *(
            (np.full((2, size), 255, np.uint8), type, "NaN")
            for type, size in [("Q4_K", 144), ("MXFP4", 17), ("F16", 2)]
        ),
    ],
)
def test_bad_gguf_data(data, type, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        ktiree.Weight.from_gguf(data, type)


@pytest.mark.parametrize(
    ("block", "names"),
    [
        ("model.layers.3.block_sparse_moe", ("w1", "w3", "w2")),
        ("layers.3.ffn", ("w1", "w3", "w2")),
        ("language_model.model.layers.3.mlp", published.PROJECTIONS),
    ],
)
def test_the_names_that_experts_have(tmp_path, block, names):
    values = save_layer(tmp_path, floats, block=block, names=names, experts=11)
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, layer=3), values, 0.01)


def test_stacked_experts_with_gate_above_up(tmp_path):
    tensors, values = {}, []
    for name, shape in [("gate_up_proj", (256, 256)), ("down_proj", (256, 128))]:
        parts, matrices = zip(*(fp8(*shape, seed) for seed in range(3)), strict=True)
        for part, suffix in [("weight", ""), ("weight_scale_inv", "_scale_inv")]:
            tensors[f"model.layers.0.mlp.experts.{name}{suffix}"] = torch.stack([each[part] for each in parts])
        values.append(np.stack(matrices))
    published.save(tensors, tmp_path / "model.safetensors")
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, 0), [*np.split(values[0], 2, axis=1), values[1]], 0.01)


@pytest.mark.parametrize(("make", "weights", "bound"), [(fp8, "int8", 0.04), (partial(gptq, order=True), "f32", 1e-5)])
def test_converting_on_request(tmp_path, make, weights, bound):
    values = save_layer(tmp_path, make)
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, 3, weights=weights), values, bound)


def test_a_bias_that_only_one_expert_has(tmp_path):
    gate, up, down = save_layer(tmp_path, partial(floats, dtype=torch.float32))
    bias = normal(down.shape[1])
    saved = {"model.layers.3.mlp.experts.1.down_proj.bias": torch.from_numpy(bias)}
    published.edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(saved))
    x, (ids, weights) = normal(7, gate.shape[2]), routes(7, len(gate), 2)
    expected = reference.moe(x, ids, weights, gate, up, down) + np.outer((weights * (ids == 1)).sum(axis=1), bias)
    assert_rows_close(ktiree.MoE.from_checkpoint(tmp_path, 3)(x, ids, weights), expected, 1e-5)


def test_the_limit_comes_from_the_config(tmp_path):
    values = save_layer(tmp_path, partial(floats, dtype=torch.float32), config={"swiglu_limit": 0.5})
    assert_computes(ktiree.MoE.from_checkpoint(tmp_path, 3), [*values, 0.5], 1e-5)


@pytest.mark.parametrize(
    ("make", "part", "change", "message"),
    [
        (compressed_tensors, "weight_scale", lambda t: t * np.nan, "weight_packed has a scale that is NaN"),
        (compressed_tensors, "weight_scale", lambda t: t[:5], r"weight_packed has scales of shape \[5, 8\]"),
        (compressed_tensors, "weight_scale", lambda t: t.repeat(1, 2), "weight_packed has 16 groups of 16 inputs"),
        (compressed_tensors, "weight_scale", lambda t: t.half(), "weight_packed is q4_0 in groups of 32; choose"),
        (
            compressed_tensors,
            "weight_scale",
            lambda t: t.to(torch.float8_e4m3fn),
            "weight_packed is quantized in a way",
        ),
        (compressed_tensors, "weight_scale", None, "weight_packed is int32, and has no scales"),
        (compressed_tensors, "weight_shape", lambda t: t // 2, "weight_packed is not 128 rows of 256 4-bit codes"),
        (compressed_tensors, "weight_packed", None, "weight is missing"),
        (gptq, "g_idx", lambda t: t * 0, "qweight has a g_idx that does not give"),
        (gptq, "qzeros", lambda t: t.repeat(1, 3), "qweight is not 4-bit"),
        (awq, "scales", lambda t: t * np.inf, "qweight has a scale that is NaN, infinite"),
        (fp8, "weight", lambda t: torch.full(t.shape, np.nan).to(t.dtype), "weight holds NaN"),
        (fp8, "weight", lambda t: t.to(torch.float8_e5m2), "weight is quantized in a way.*float8_e5m2"),
        (fp8, "weight_scale_inv", lambda t: t.repeat(3, 1), "weight is .* do not cut into blocks"),
        (mxfp4, "scale", lambda t: t | 255, "weight has a scale that is NaN"),
        (floats, "weight", lambda t: t * np.nan, "weight holds NaN"),
        (floats, "weight", lambda t: t[1:], r"weight is \[127, 256\], but the layer's first gate implies"),
        (floats, "weight", lambda t: t[0], "weight has shape .* no matrix"),
    ],
)
def test_a_bad_tensor(tmp_path, make, part, change, message):
    def damage(tensors):
        original = tensors.pop(f"{STEM}.{part}")
        tensors.update({f"{STEM}.{part}": change(original)} if change else {})

    save_layer(tmp_path, make)
    published.edit_tensors(tmp_path / "model.safetensors", damage)
    with pytest.raises(ktiree.CheckpointError, match=f"{STEM}.{message}"):
        ktiree.MoE.from_checkpoint(tmp_path, 3)


@pytest.mark.parametrize(
    ("layer", "config", "message"),
    [
        (0, None, "layer 0 has no routed experts; layers 3 to 3 have some"),
        (3, {"n_routed_experts": 4}, r"experts\.3\.gate_proj\.weight is missing"),
        (3, {"num_experts": 2}, "3 experts, not 2"),
        (3, {"hidden_act": "mish"}, "not 'mish'"),
        (3, {"quantization_config": {"quant_method": "bitsandbytes"}}, "not 'bitsandbytes'"),
        (3, {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "'gemv' is not supported"),
        (3, {"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "not 'marlin'"),
        (3, {"quantization_config": {"transform_config": {"config_groups": {}}}}, "rotated weights"),
    ],
)
def test_a_layer_that_cannot_run(tmp_path, layer, config, message):
    save_layer(tmp_path, floats, config=config)
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.MoE.from_checkpoint(tmp_path, layer)
