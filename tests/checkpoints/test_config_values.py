"""A null in a config means what it means in transformers, and a value that cannot be read is refused by name."""

import json
import re

import pytest
import tiny_configs
import tiny_models

import ktiree
from ktiree.checkpoints.families import read_config
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary

YARN = tiny_configs.YARN


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder)


def config_of(family):
    return json.loads(tiny_configs.CONFIGS[family].get_text_config().to_json_string(use_diff=False))


@pytest.mark.exhaustive(when=lambda family: family not in ("granitemoe", "deepseek_v3", "qwen3", "gemma4"))
@pytest.mark.parametrize("family", tiny_configs.CONFIGS)
def test_a_null_that_transformers_rejects_is_refused_or_has_no_effect(family, tmp_path):
    config, kind = config_of(family), type(tiny_configs.CONFIGS[family].get_text_config())
    model = described(tmp_path, config)
    for key in config:
        try:
            found = described(tmp_path, config | {key: None})
        except ktiree.CheckpointError:
            continue
        # These sizes are derived from the others, and then checked against the tensors' shapes.
        if found != model and key not in ("num_key_value_heads", "head_dim", "intermediate_size"):
            kind(**config | {key: None})


@pytest.mark.parametrize(
    ("family", "nulls", "meaning"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": None}, {"rope_interleave": False}),
        ("llama", {"head_dim": None, "num_key_value_heads": None}, {"head_dim": 24, "num_key_value_heads": 4}),
        ("mistral", {"sliding_window": None}, {"sliding_window": 0}),
        ("llama", {"rope_scaling": None, "quantization_config": None}, {}),
        (
            "llama",
            {"rope_parameters": YARN | {"beta_fast": None, "attention_factor": None, "truncate": None}},
            {"rope_parameters": YARN | {"truncate": False}},
        ),
        (
            "glm4_moe",
            {"rope_parameters": None, "partial_rotary_factor": None},
            {"rope_parameters": None, "partial_rotary_factor": 1.0},
        ),
    ],
)
def test_what_a_legal_null_means(family, nulls, meaning, tmp_path):
    assert described(tmp_path, config_of(family) | nulls) == described(tmp_path, config_of(family) | meaning)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"norm_topk_prob": None, "rope_interleave": None}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": None, "truncate": None}}),
    ],
)
def test_legal_nulls_give_the_logits_of_transformers(family, changes, tmp_path):
    tiny_models.edit_json(tiny_models.save(family, tmp_path) / "config.json", **changes)
    tiny_models.assert_close_to_reference(ktiree.load(tmp_path).logits(tiny_models.TOKENS[:130]), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "key"),
    [
        *(("granitemoe", {key: None}, key) for key in ("rms_norm_eps", "logits_scaling", "hidden_act")),
        *(("deepseek_v3", {key: None}, key) for key in ("routed_scaling_factor", "n_group", "first_k_dense_replace")),
        ("glm4_moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3", {"head_dim": None}, "head_dim"),
        ("gpt_oss", {"sliding_window": None, "layer_types": None}, "sliding_window"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit"),
        ("minimax_m2", {"use_qk_norm": None}, "use_qk_norm"),
        ("minimax_m2", {"rotary_dim": 0}, "rotary_dim"),
        ("qwen4_exp", {"eos_token_id": None}, "eos_token_id"),
        ("deepseek_v3", {"rope_interleave": "false"}, "rope_interleave"),
        ("deepseek_v4", {"rope_parameters": None, "compress_rope_theta": 0}, "compress_rope_theta"),
        ("llama", {"num_key_value_heads": 0}, "num_key_value_heads"),
        ("llama", {"text_config": "llama"}, "text_config"),
        ("llama", {"rope_scaling": ""}, "rope_scaling"),
        ("llama", {"rope_parameters": False}, "rope_parameters"),
        ("llama", {"rope_parameters": {"type": None, "factor": 4}}, "rope_parameters.type"),
        *(
            ("llama", {"rope_parameters": YARN | {key: value}}, key)
            for key, value in [
                *(("rope_theta", None), ("rope_theta", 0), ("rope_type", ""), ("factor", 0), ("beta_fast", False)),
                *(("original_max_position_embeddings", None), ("truncate", "no"), ("mscale", "")),
            ]
        ),
        ("llama", {"quantization_config": ""}, "quantization_config"),
        ("llama", {"quantization_config": {"quant_method": "fp8", "weight_block_size": []}}, "weight_block_size"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "checkpoint_format": ""}}, "checkpoint_format"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "sym": "false"}}, "sym"),
        ("llama", {"quantization_config": {"quant_method": "awq", "version": 0}}, "version"),
    ],
)
def test_an_unreadable_value_is_refused_by_name(family, changes, key, tmp_path):
    with pytest.raises(ktiree.CheckpointError, match=rf"config\.json: .*{re.escape(key)}"):
        described(tmp_path, config_of(family) | changes)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "add_bos_token", "true"),
        ("tokenizer_config.json", "eos_token", 257),
        ("tokenizer_config.json", "bos_token", {"text": "<s>"}),
        ("tokenizer_config.json", "chat_template", {"default": "Hi"}),
        ("tokenizer_config.json", "chat_template", ["Hi"]),
        ("generation_config.json", "eos_token_id", "257"),
    ],
)
def test_an_unreadable_tokenizer_setting_is_refused_by_name(folder, file, key, value):
    tiny_models.edit_json(folder / file, **{key: value})
    with pytest.raises(ktiree.CheckpointError, match=key):
        read_vocabulary(folder)


def test_a_multimodal_models_end_token_is_that_of_its_text_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": None, "text_config": {"eos_token_id": 7}}))
    assert read_vocabulary(tmp_path).end_tokens == [7]
