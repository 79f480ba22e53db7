"""The forward pass on every target and from every kind of checkpoint, on small random models."""

import itertools
import multiprocessing
import resource
import shutil
import sys
from functools import partial

import numpy as np
import published
import pytest
import tiny_models
import torch
from emulation import has_tiles, is_not_the_best
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree


@pytest.mark.parametrize("family", ["granitemoe", pytest.param("deepseek_v3", marks=pytest.mark.exhaustive)])
def test_every_target(runtime, family, tmp_path):
    tiny_models.save(family, tmp_path)
    tiny_models.assert_matches_transformers(ktiree.load(tmp_path, runtime=runtime), tmp_path)


@pytest.mark.exhaustive
def test_one_token_skips_the_copy_of_rows_that_tiles_need(amx_runtime, tiny_granite):
    model, tokens = ktiree.load(tiny_granite, runtime=amx_runtime), tiny_models.TOKENS[:12]
    expected = tiny_models.reference_logits(tiny_granite, tokens)[3:]
    assert_rows_close(np.stack(tiny_models.decoded_logits(model, tokens, 3)), expected, 0.02)


@pytest.mark.parametrize(
    ("dtype", "weights", "bound"),
    [
        (torch.bfloat16, None, 0.02),
        (torch.float16, None, 3e-3),
        (torch.float32, "int8", 0.06),
        (torch.float32, "int4", 0.4),
        (torch.float32, "int6", 0.12),
    ],
)
@pytest.mark.exhaustive(when=lambda dtype, weights, **_: dtype == torch.float16 or weights == "int8")
def test_formats_from_a_sharded_checkpoint(tmp_path, dtype, weights, bound):
    tiny_models.save("llama", tmp_path, dtype=dtype, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    logits = ktiree.load(tmp_path, weights=weights).logits(TOKENS[:70])
    assert_rows_close(logits, tiny_models.reference_logits(tmp_path, TOKENS[:70]), bound)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("deepseek_v3", {"hidden_act": "gelu_pytorch_tanh"}, {}),
        ("llama", {"hidden_act": "gelu", "mlp_bias": True}, {}),
        ("granitemoe", {"hidden_act": "relu2"}, {"target": "generic", "shards": 2}),  # In stages.
        ("arcee", {}, {"target": "generic"}),
    ],
)
@pytest.mark.exhaustive(when=lambda family, **_: family != "deepseek_v3")
def test_activations_and_biases(family, changes, options, tmp_path):
    tiny_models.save(family, tmp_path, changes=changes)
    tiny_models.assert_matches_transformers(ktiree.load(tmp_path, runtime=ktiree.Runtime(**options)), tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
@pytest.mark.exhaustive(when=lambda runtime, family: family != "granitemoe" or is_not_the_best(runtime))
def test_rotated_weights(runtime, family, tmp_path):
    """The embedding, and inputs that 256 does not divide, stay in int8."""
    if family != "granitemoe" and is_not_the_best(runtime._execution.target):
        pytest.skip("one family is enough for the other targets")
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256)
    tiny_models.save(family, tmp_path, changes=sizes)
    model = ktiree.load(tmp_path, weights="w8a8", runtime=runtime)
    assert {"w8a8", "int8"} <= {each.layout.name for each in model._parts.runner.contents.packings.values()}
    logits, expected = model.logits(TOKENS[:40]), tiny_models.reference_logits(tmp_path, TOKENS[:40])
    # The median, since rounding may change a route.
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.06
    if not has_tiles(runtime):
        assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:40], 36)), logits[36:])


def test_only_the_routed_experts_are_quantized(tiny_granite):
    model = ktiree.load(tiny_granite, weights="int5-experts")
    formats = {name.split(".")[-1]: each.layout.name for name, each in model._parts.runner.contents.packings.items()}
    assert {role: format for role, format in formats.items() if format != "f32"} == dict.fromkeys(
        ["gate", "up", "down"], "int5"
    )
    logits, expected = model.logits(TOKENS[:40]), tiny_models.reference_logits(tiny_granite, TOKENS[:40])
    # Five bits err by 4% on normal weights, and an expert has three matrices: 7% in all.
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.08


def test_both_spellings_of_a_checkpoint(tiny_granite, tmp_path):
    """Tensor names as transformers 5 has them in memory, and a config as version 4 wrote it."""
    tiny_models.save("granitemoe", tmp_path, save_original_format=False)
    old_rope = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}
    tiny_models.edit_json(tmp_path / "config.json", **old_rope)
    assert_same_bits(ktiree.load(tmp_path).logits(TOKENS[:9]), ktiree.load(tiny_granite).logits(TOKENS[:9]))


@pytest.mark.parametrize(
    ("family", "make"),
    [
        ("llama", partial(published.gptq, order=True, group=32)),
        ("llama", partial(published.awq, group=32)),
        ("granitemoe", partial(published.gptq, order=True, group=32, symmetric=False)),
        ("granitemoe", published.compressed_tensors),
        ("granitemoe", partial(published.fp8, block=(32, 32))),
    ],
    ids=["dense GPTQ", "AWQ", "routed GPTQ", "compressed-tensors", "FP8"],
)
@pytest.mark.exhaustive(when=lambda family, make: family == "llama" or make is published.compressed_tensors)
def test_quantized_checkpoints(tmp_path, family, make):
    """Every projection is quantized, and each expert on its own, as the quantizing tools save them."""
    # With every expert in use, rounding cannot change a route.
    original = tiny_models.save(
        family, tmp_path / "floats", changes={"num_experts_per_tok": 5, "attention_multiplier": 0.1, "mlp_bias": True}
    )
    floats, quantized = published.load(original / "model.safetensors"), {}
    for name, tensor in floats.items():
        block = name.rpartition(".block_sparse_moe.")[0] + ".block_sparse_moe.experts"
        if "input_linear" in name:
            halves = [(f"{block}.{e}.w1", f"{block}.{e}.w3") for e in range(len(tensor))]
            matrices = zip(itertools.chain(*halves), tensor.view(2 * len(tensor), -1, tensor.shape[2]), strict=True)
        elif "output_linear" in name:
            matrices = [(f"{block}.{e}.w2", matrix) for e, matrix in enumerate(tensor)]
        elif name.endswith("_proj.weight"):
            matrices = [(name.removesuffix(".weight"), tensor)]
        else:
            matrices, quantized[name] = [], tensor
        for stem, matrix in matrices:
            parts, matrix[...] = make(*matrix.shape, len(quantized))
            quantized |= {f"{stem}.{part}": values for part, values in parts.items()}
    quantized |= {name: tensor for name, tensor in floats.items() if name.endswith(".bias")}  # Over GPTQ's zeros.
    published.save(floats, original / "model.safetensors")
    published.save(quantized, shutil.copytree(original, tmp_path / "quantized") / "model.safetensors")
    tiny_models.edit_json(tmp_path / "quantized/config.json", quantization_config={"weight_block_size": [32, 32]})

    model = ktiree.load(tmp_path / "quantized")
    logits = model.logits(TOKENS[:30])
    assert_rows_close(logits, tiny_models.reference_logits(original, TOKENS[:30]), 0.05)
    assert_rows_close(np.stack(tiny_models.decoded_logits(model, TOKENS[:30], 28)), logits[28:], 0.01)


def test_a_step_copies_neither_cache_nor_weights(folder):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    model = ktiree.load(folder)
    model.logits([1])
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model.logits([2])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 50


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_model_works_in_a_forked_child(tiny_granite):
    model = ktiree.load(tiny_granite)
    expected = model.generate("Hi", max_tokens=5)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(model.generate("Hi", max_tokens=5) != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_mistakes_leave_the_model_usable(tiny_granite):
    with ktiree.load(tiny_granite, context=64) as model:
        expected = model.logits(TOKENS[:64])
        for tokens, message in [
            ([259], "token id 259 is outside"),
            ([-1], "token id -1 is outside"),
            ([0.5], "integers"),
            ([[1]], "shape"),
            (TOKENS[:65], "context holds 64"),
        ]:
            with pytest.raises(ktiree.ArgumentError, match=message):
                model.logits(tokens)
        assert model.logits([]).shape == (0, 259)
        assert_same_bits(model.logits(torch.tensor(TOKENS[:64])), expected)
    with pytest.raises(ktiree.Error, match="model is closed"):
        model.logits([1])
