"""The newer families as their makers publish them: inside multimodal models, and with quantized experts."""

import shutil

import numpy as np
import published
import pytest
import safetensors.torch
import tiny_configs
import tiny_models
import torch
import transformers
from commands import run
from reference import assert_rows_close
from tiny_models import TOKENS

import ktiree

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "qwen3_5_moe": (transformers.Qwen3_5MoeConfig, {"depth": 1, "num_heads": 2, "out_hidden_size": 96}),
    "gemma4": (transformers.Gemma4Config, {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}),
    "deepseek_v3": (transformers.Kimi_K25Config, {}),
    "mistral4": (transformers.Mistral3Config, {"head_dim": 16}),
}


def undo_renaming(tensors):
    """On saving Kimi-K2.5, transformers gives the text's layers the name of the tower's. Its makers do not."""
    for name in [name for name in tensors if name.startswith("language_model.") and ".blocks." in name]:
        tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)


@pytest.mark.filterwarnings("error::UserWarning")  # No tensor of the tower may be reported as ignored.
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_runs_as_its_text_model(family, tmp_path):
    kind, tower = WRAPPERS[family]
    text = tiny_configs.CONFIGS[family]
    config = kind(text_config=text.to_dict(), vision_config=TOWER | tower, tie_word_embeddings=text.tie_word_embeddings)
    tiny_models.save(family, tmp_path)
    tiny_models.random_model(config).save_pretrained(tmp_path)
    published.edit_tensors(tmp_path / "model.safetensors", undo_renaming)
    assert any("vis" in name for name in safetensors.torch.load_file(tmp_path / "model.safetensors"))
    tiny_models.assert_close_to_reference(ktiree.load(tmp_path).logits(TOKENS[:130]), tmp_path)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """In floats, and the same with experts in MXFP4. Every expert is in use, so rounding cannot change a route."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats = tiny_models.save("gpt_oss", tmp_path_factory.mktemp("floats"), changes={"num_experts_per_tok": 6})
    packed, parts = shutil.copytree(floats, tmp_path_factory.mktemp("packed"), dirs_exist_ok=True), {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
            parts[name] = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"]).float()

    published.edit_tensors(packed / "model.safetensors", quantize)
    published.edit_tensors(floats / "model.safetensors", lambda tensors: tensors.update(parts))
    tiny_models.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return floats, packed


def test_gpt_oss_keeps_its_mxfp4(gpt_oss):
    floats, packed = gpt_oss
    model = ktiree.load(packed)
    assert model._parts.runner.contents.packings["layers.1.gate"].layout.name == "mxfp4"
    assert_rows_close(model.logits(TOKENS[:60]), tiny_models.reference_logits(floats, TOKENS[:60]), 0.02)


@pytest.mark.parametrize("source", ["floats", "packed", "bundle"])
def test_a_layer_of_gpt_oss_has_its_biases_and_its_activation(gpt_oss, source, tmp_path):
    path = gpt_oss[source != "floats"]
    if source == "bundle":
        assert run("bundle", path, "-o", tmp_path / "bundle")[0] == 0
        path = tmp_path / "bundle"
    x, ids, weights = torch.randn(5, 96), torch.tensor([[0, 2]] * 5), torch.rand(5, 2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt_oss[0]).model.layers[1].mlp.experts
    with torch.no_grad():
        expected = theirs(x, torch.tensor([[5, 1]] * 5), weights).numpy()
    ours = ktiree.MoE.from_checkpoint(path, 1, expert_map=np.array([5, 3, 1]))
    assert_rows_close(ours(x.numpy(), ids.numpy(), weights.numpy()), expected, 1e-4 if source == "floats" else 0.02)


def test_mimos_fused_projection_holds_one_rank_after_another(tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "v_head_dim": 80}
    floats = tiny_models.save("mimo_v2_flash", tmp_path / "floats", changes=sizes)
    fused, values = shutil.copytree(floats, tmp_path / "fused"), {}

    def fuse(tensors):
        for layer in range(3):
            stem = f"model.layers.{layer}.self_attn"
            rows = {name: len(tensors.pop(name)) // 4 for name in (f"{stem}.{part}_proj.weight" for part in "qkv")}
            ranks = [published.fp8(sum(rows.values()), 96, 4 * layer + rank) for rank in range(4)]
            tensors |= {f"{stem}.qkv_proj.{key}": torch.cat([each[key] for each, _ in ranks]) for key in ranks[0][0]}
            shares = zip(*(each.split(list(rows.values())) for _, each in ranks), strict=True)
            values.update(zip(rows, map(torch.cat, shares), strict=True))

    published.edit_tensors(fused / "model.safetensors", fuse)
    published.edit_tensors(floats / "model.safetensors", lambda tensors: tensors.update(values))
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny_models.edit_json(fused / "config.json", quantization_config=scheme)
    for weights, bound in [("f32", 1e-3), (None, 0.1)]:  # FP8's products round their inputs.
        assert_rows_close(
            ktiree.load(fused, weights=weights).logits(TOKENS[:4]), ktiree.load(floats).logits(TOKENS[:4]), bound
        )


def test_qwen3_vls_transposed_experts_in_fp8(tmp_path):
    floats = tiny_models.save("qwen3_vl_moe", tmp_path / "floats")
    packed, values = shutil.copytree(floats, tmp_path / "packed"), {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            experts = [
                published.fp8(*tensors[name].shape[1:], len(values) + 9 * each, block=(32, 32)) for each in range(6)
            ]
            for suffix, key in [("", "weight"), ("_scale_inv", "weight_scale_inv")]:
                tensors[name + suffix] = torch.stack([each[key].mT for each, _ in experts])
            values[name] = torch.stack([each for _, each in experts])

    published.edit_tensors(packed / "model.safetensors", quantize)
    published.edit_tensors(floats / "model.safetensors", lambda tensors: tensors.update(values))
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny_models.edit_json(packed / "config.json", quantization_config=scheme)
    tiny_models.assert_close_to_reference(ktiree.load(packed, weights="f32").logits(TOKENS[:40]), floats)
