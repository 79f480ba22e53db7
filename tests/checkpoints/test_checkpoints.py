"""Checkpoints load as people save them, and damaged ones are refused by name."""

import json

import numpy as np
import published
import pytest
import safetensors.numpy
import tiny_models
import torch
from reference import assert_rows_close, assert_same_bits

import ktiree

NORM = "model.layers.1.input_layernorm.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


def refused(source, message, **options):
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(source, **options)


def test_a_text_file_in_another_encoding_is_refused_with_the_remedy(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16")
    refused(folder, "chat_template.jinja is not UTF-8 text .*; save it as UTF-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_saved_on_windows(folder, tiny_granite, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig" if path.stem == "tokenizer" else encoding, newline="\r\n")
    assert ktiree.load(folder).generate("é", max_tokens=5) == ktiree.load(tiny_granite).generate("é", max_tokens=5)


def test_a_file_names_its_folder(folder, tiny_granite):
    renamed = (folder / "model.safetensors").rename(folder / "final.safetensors")
    assert_same_bits(ktiree.load(renamed).logits([1]), ktiree.load(str(tiny_granite)).logits([1]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type must be one of .*deepseek_v3, kimi_k2, .*, not 'mamba'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size must be a valid integer"),
        ({"hidden_size": 128}, r"is \[259, 96\], but the config implies \[259, 128\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be less than or equal to 1024"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but there are only 5 experts"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a finite number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be a valid boolean"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"hidden_act": "mish"}, "hidden_act must be one of silu, .* not 'mish'"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method must be one of"),
    ],
)
def test_a_config_that_cannot_run(folder, changes, message):
    tiny_models.edit_json(folder / "config.json", **changes)
    refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_a_truncated_file(folder, name, kept):
    ktiree.load(folder)  # A cached copy must not hide the damage.
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * kept)])
    refused(folder, f"{name} is truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\xff" * 64, "truncated or damaged"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_a_file_that_is_not_safetensors(folder, content, message):
    (folder / "model.safetensors").write_bytes(content)
    refused(folder, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (NORM, lambda values: values * np.nan, f"{NORM} holds NaN"),
        (QUERY, lambda values: values * np.inf, f"{QUERY} holds NaN or infinity"),
        (QUERY, lambda values: values.astype(np.int8), f"{QUERY} is int8"),
    ],
)
def test_a_bad_tensor(folder, name, change, message):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    safetensors.numpy.save_file(tensors | {name: change(tensors[name])}, folder / "model.safetensors")
    refused(folder, message, weights="int4")


@pytest.mark.parametrize(
    ("shard", "message"),
    [("gone.safetensors", "gone.safetensors is missing"), ("../x", "outside its folder"), ("/x", "outside its folder")],
)
def test_a_bad_index(folder, shard, message):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = {"weight_map": {NORM: "first.safetensors", QUERY: shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, message)


def test_missing_things(folder):
    refused(folder / "nowhere", "neither a folder nor a hub id")
    pickled = (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "holds no safetensors or GGUF files")
    refused(pickled, "neither safetensors nor GGUF")
    pickled.rename(folder / "model.safetensors")
    (folder / "config.json").unlink()
    refused(folder, r"config\.json is missing")


@pytest.mark.parametrize("bad", [{"weights": "q4"}, {"context": 0}, {"context": 701}])
def test_bad_arguments(tiny_granite, bad):
    with pytest.raises(ktiree.ArgumentError, match=next(iter(bad))):
        ktiree.load(tiny_granite, **bad)


def add_tensors(folder, **tensors):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()) | tensors, path, {"format": "pt"})


def test_a_tied_config_beside_a_head(folder, tiny_granite):
    embedding = safetensors.numpy.load_file(folder / "model.safetensors")["model.embed_tokens.weight"].copy()
    add_tensors(folder, **{"lm_head.weight": embedding})
    assert "head" not in ktiree.load(folder)._parts.runner.contents.packings
    embedding[-1] *= -3
    add_tensors(folder, **{"lm_head.weight": embedding})
    with pytest.warns(UserWarning, match="ties lm_head to the embedding, but the two differ"):
        logits = ktiree.load(folder).logits([1, 2, 3])
    assert_rows_close(logits, tiny_models.reference_logits(folder, [1, 2, 3]), 3e-3)


@pytest.mark.parametrize("name", ["model.embed_positions.weight", "lm_head.lora_A.weight", "model.layers.1.scale"])
def test_a_tensor_that_would_change_the_logits_is_refused(folder, name):
    add_tensors(folder, **{name: np.ones(4, np.float32)})
    refused(folder, f"{name} belongs to a feature")


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["v_head.weight", "score.weight"], "score.weight and 1 more will be ignored"),
        (["model.layers.2.input_layernorm.weight"], "layers.2.input_layernorm.weight will be ignored"),
        (["model.layers.2.input_layernorm.weight", "model.layers.2.eh_proj.weight", "mtp.layers.0.norm.weight"], None),
    ],
)
def test_any_other_tensor_is_named_unless_it_only_drafts(folder, recwarn, names, warning):
    add_tensors(folder, **{name: np.ones(4, np.float32) for name in names})
    ktiree.load(folder)
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)


def test_one_layers_experts_leave_no_tensor_unread(tmp_path):
    published.save_layer(tmp_path, published.floats)
    extra = {"model.layers.3.mlp.experts.1.up_proj.pre_quant_scale": torch.ones(256)}
    published.edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(extra))
    with pytest.raises(ktiree.CheckpointError, match="pre_quant_scale belongs to a feature"):
        ktiree.MoE.from_checkpoint(tmp_path, 3)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_yarn_extends_the_context_as_on_qwens_model_card(tmp_path, key):
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}, "max_position_embeddings": 40}
    folder, tokens = tiny_models.save("qwen3_moe", tmp_path, changes=plain), tiny_models.TOKENS[:128]
    yarn = {"factor": 4.0, "original_max_position_embeddings": 32}
    tiny_models.edit_json(folder / "config.json", rope_scaling={key: "yarn"} | yarn)
    model = ktiree.load(folder)
    with pytest.raises(ktiree.ArgumentError, match="context holds 128"):
        model.logits([*tokens, 0])
    yarn |= plain["rope_parameters"] | {"rope_type": "yarn"}
    tiny_models.edit_json(folder / "config.json", rope_scaling=yarn, rope_parameters=yarn)
    assert_rows_close(model.logits(tokens), tiny_models.reference_logits(folder, tokens), 3e-3)
