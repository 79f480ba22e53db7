"""Every family against transformers, on small random models."""

import json
import shutil
from pathlib import Path

import numpy as np
import published
import pytest
import tiny_configs
import tiny_models
import torch
from commands import run
from near_ties import closest_reference, row_errors
from reference import assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.checkpoints.families import by_model_type, read_config
from ktiree.engine.cache_options import CacheOptions
from ktiree.tables.targets import runnable_targets


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in tiny_configs.CONFIGS),
        ("deepseek_v3", tiny_configs.WHOLE_GROUP_LATENTS),
        ("deepseek_v32", tiny_configs.WHOLE_GROUP_LATENTS),
        ("deepseek_v32", {"index_topk": 100, "index_n_heads": 7}),  # Some keys are kept by their estimates alone.
        ("deepseek_v4", {"compress_rates": {"compressed_sparse_attention": 5, "heavily_compressed_attention": 24}}),
        ("qwen4_exp", {"output_gate_type": None, "ple_layer_ids": [1], "ngram_size": 2, "hc_count": 3}),
        ("nemotron_h", {"moe_latent_size": 64, "time_step_limit": [0.1, 0.5], "use_conv_bias": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 1}),
        ("mixtral", {"sliding_window": 1}),
        ("qwen2_moe", tiny_configs.LATER_WINDOWS | {"layer_types": None}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 65}),
        ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False}),
        ("qwen3_moe", {"num_key_value_heads": 1}),  # Enough heads share it for products in 16 bits.
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "qk_nope_head_dim": 20},
        ),
    ],
)
@pytest.mark.exhaustive(when=lambda family, changes: changes)
def test_logits_by_prefill_and_decode(family, changes, tmp_path):
    tiny_models.save(family, tmp_path, changes=changes)
    tiny_models.assert_matches_transformers(ktiree.load(tmp_path), tmp_path)


def test_every_family_has_a_tiny_model():
    tested = [by_model_type()[config.model_type] for config in tiny_configs.CONFIGS.values()]
    assert [name for name, family in by_model_type().items() if family not in tested] == [
        "deepseek_v41",
        "deepseek_v41_text",
    ]  # See its own tests.


def test_only_a_near_tie_excuses_a_row(tmp_path):
    model, tokens = tiny_models.reference_model(tiny_models.save("deepseek_v32", tmp_path)), TOKENS[:130]
    logits = tiny_models.reference_logits(tmp_path, tokens)
    for row in (0, 101, 129):
        wrong = logits.copy()
        wrong[row] += 0.005 * np.roll(logits[row], 1)
        assert row_errors(wrong, closest_reference(model, tokens, wrong, tiny_models.BOUND))[row] > tiny_models.BOUND


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in tiny_configs.CONFIGS if family not in tiny_configs.FIRST_FAMILIES),
        *((family, {"sliding_window": size}) for family, size in [("qwen2", 41), ("gpt_oss", 39), ("gemma4", 71)]),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"swiglu_limit": 70.0}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("mistral4", {"routed_scaling_factor": 1.0}),
        (
            "mistral4",
            {"rope_parameters": tiny_configs.CONFIGS["mistral4"].rope_parameters | {"llama_4_scaling_beta": 0}},
        ),
        *((family, {"index_topk": 700}) for family in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")),
        *(("deepseek_v4", change) for change in ({"hc_sinkhorn_iters": 1}, {"hc_eps": 1e-6}, {"swiglu_limit": 70.0})),
        *(("qwen4_exp", change) for change in ({"indexer_budget": 700}, {"eos_token_id": 257})),
        ("qwen4_exp", {"output_gate_type": "silu"}),
        *(
            ("glm5_next", {"text_config": tiny_configs.CONFIGS["glm5_next"].text_config.to_dict() | change})
            for change in ({"index_topk": 704}, {"linear_lower_bound": None})
        ),
    ],
)
def test_no_feature_could_be_left_out_unnoticed(family, changes):
    """By transformers alone: each setting, and each parameter, moves the logits beyond what the tests allow."""

    @torch.no_grad()
    def logits(model):
        return model.eval()(torch.tensor([TOKENS[: tiny_models.compared_tokens(model.config)]])).logits[0].numpy()

    def is_noticed(other):
        return row_errors(logits(other), expected).max() > 4e-3

    expected = logits(model := tiny_models.random_model(tiny_configs.CONFIGS[family]))
    if changes:
        assert is_noticed(tiny_models.random_model(tiny_models.changed_config(family, changes)))
        return
    for name, tensor in model.state_dict().items():
        if any(part in name for part in (".visual.", ".vision_", ".multi_modal_projector.")):
            continue
        original = tensor.clone()
        tensor.fill_(name.endswith("vocab_sizes"))
        assert is_noticed(model), name
        tensor.copy_(original)


def test_deepseek_v4_as_it_is_published(tmp_path):
    original = tiny_models.save("deepseek_v4", tmp_path / "floats")
    folder = tiny_models.as_deepseek_publishes_v4(original, tmp_path / "published")
    assert "mxfp4" in json.loads(run("info", folder, "--json")[1])["formats"]
    tiny_models.assert_close_to_reference(ktiree.load(folder, weights="f32").logits(TOKENS[:400]), original)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "qwen4_exp"])
def test_streams_under_the_names_that_transformers_holds(family, tmp_path):
    saved, held = (tiny_models.save(family, tmp_path / str(kept), save_original_format=kept) for kept in (True, False))
    assert_same_bits(ktiree.load(held).logits(TOKENS[:140]), ktiree.load(saved).logits(TOKENS[:140]))


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("deepseek_v4", "0.ffn.gate.tid2eid", lambda t: t + 1, "tid2eid must hold numbers from 0 to 5"),
        ("deepseek_v4", "0.ffn.gate.tid2eid", lambda t: t.float(), "tid2eid must hold integers"),
        ("qwen4_exp", "2.ple.ple_embedding.ngram_heads_vocab_sizes", lambda t: t * 0, "must hold numbers from 1 to"),
        (
            "qwen4_exp",
            "2.ple.ple_embedding.ngram_embedding.shard_3.weight",
            None,
            "384 rows in all, but its heads need",
        ),
    ],
)
def test_a_bad_table(family, name, change, message, tmp_path):
    def damage(tensors):
        original = tensors.pop(f"model.layers.{name}")
        tensors.update({f"model.layers.{name}": change(original)} if change else {})

    published.edit_tensors(tiny_models.save(family, tmp_path) / "model.safetensors", damage)
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(tmp_path)


def test_an_ngram_table_in_fp8_stays_on_disk(tmp_path):
    original = tiny_models.save("qwen4_exp", tmp_path / "floats", changes={"ngram_vocab_size_base": 500_000})
    floats = published.load(original / "model.safetensors")
    shards = {name: (tensor * 8).to(torch.float8_e4m3fn) for name, tensor in floats.items() if ".shard_" in name}
    published.save(floats | {name: each.float() / 8 for name, each in shards.items()}, original / "model.safetensors")
    scale = {"model.layers.2.ple.ple_embedding.ngram_embedding.weight_scale": torch.tensor([1 / 8])}
    published.save(floats | shards | scale, shutil.copytree(original, tmp_path / "fp8") / "model.safetensors")

    model = ktiree.load(tmp_path / "fp8", runtime=ktiree.Runtime(shards=2))  # Shards copy all other weights.
    tiny_models.assert_close_to_reference(model.logits(TOKENS[:130]), original)
    table = model._parts.runner.compiled.on_disk["ngram_codes"].array
    mappings = Path("/proc/self/maps").read_text().splitlines()
    (home,) = (
        each for each in mappings if table.ctypes.data in range(*(int(at, 16) for at in each.split()[0].split("-")))
    )
    assert home.endswith(model._parts.weights_file.name)
    facts = json.loads(run("info", tmp_path / "fp8", "--json")[1])
    assert facts["ngram_table_bytes"] > 64e6 > 10 * facts["weights_bytes"]


def test_layers_for_speculation_are_left_alone(tmp_path):
    tiny_models.save("mixtral", tmp_path)
    expected = ktiree.load(tmp_path).logits([1])
    extra = {"model.layers.2.enorm.weight": torch.ones(96), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    published.edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(extra))
    assert_same_bits(ktiree.load(tmp_path).logits([1]), expected)


def test_the_latent_cache_is_compressed(tmp_path):
    sizes = {"num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    tiny_configs.CONFIGS["deepseek_v3"].save_pretrained(tmp_path)
    tiny_models.edit_json(tmp_path / "config.json", **sizes)
    model = read_config(tmp_path).model
    assert model.cache_groups == {(64, 1, 576, 512, True, 0, 0): [0, 1]}
    assert (
        CacheOptions(context=None, tokens=None, dtype="f16", target=runnable_targets()[0]).bytes_per_token(model)
        == 2 * 2 * 576
    )
