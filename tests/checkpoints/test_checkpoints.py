"""Checkpoints load as people save them, and damaged ones are refused by name."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tiny_models
from reference import assert_same_bits

import ktiree

NORM = "model.layers.1.input_layernorm.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


def refused(source, message, **options):
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(source, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_saved_on_windows(folder, tiny_granite, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert ktiree.load(folder).generate("é", max_tokens=5) == ktiree.load(tiny_granite).generate("é", max_tokens=5)


def test_a_file_names_its_folder(folder, tiny_granite):
    renamed = (folder / "model.safetensors").rename(folder / "final.safetensors")
    assert_same_bits(ktiree.load(renamed).logits([1]), ktiree.load(str(tiny_granite)).logits([1]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type must be one of deepseek_v3, kimi_k2, .*, not 'mamba'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size must be an integer"),
        ({"hidden_size": 128}, r"is \[259, 96\], but the config implies \[259, 128\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 1 to 1024"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_experts_per_tok": 6}, "must not exceed num_local_experts"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a finite number"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "not 'longrope'"),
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


def test_a_hub_model_is_downloaded_shard_by_shard_and_once(tmp_path, monkeypatch, capsys):
    remote = tiny_models.save("granitemoe", tmp_path / "remote", max_shard_size="500KB")
    local = shutil.copytree(remote, tmp_path / "revision", ignore=shutil.ignore_patterns("*.safetensors"))
    downloads = []

    def download(hub_id, name, revision, tqdm_class):
        downloads.append((name, revision))
        with tqdm_class(total=2000, initial=0) as bar:
            bar.update(2000)
        shutil.copy(remote / name, local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda hub_id, **options: str(local))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for _ in range(2):
        assert_same_bits(ktiree.load("owner/name").logits([1]), ktiree.load(remote).logits([1]))
    assert downloads == [(shard.name, "revision") for shard in sorted(remote.glob("*.safetensors"))]
    assert "Downloading 2/" in capsys.readouterr().err
