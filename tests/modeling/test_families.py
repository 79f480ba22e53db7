"""Every family against transformers, on small random models."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import published
import pytest
import tiktoken
import tiny_configs
import tiny_models
import torch
import transformers
from commands import run
from near_ties import closest_reference, row_errors
from paths import DATA
from published_configs import OTHER_WORDS, copy_as_published
from reference import assert_rows_close, assert_same_bits
from tiktoken._educational import bpe_train
from tiny_models import TOKENS

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.families import by_model_type, read_config
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.engine.cache_options import CacheOptions
from ktiree.modeling.layers import Mixer
from ktiree.runtime.runtime import execution_of
from ktiree.tables.targets import runnable_targets
from ktiree.text.codec import TextCodec
from ktiree.utils.files import MODEL_FAMILIES

# Keys that transformers' config classes do not write.
OTHER_KEYS = {
    # Published configs, or those of transformers 4, have these.
    *("scoring_func", "topk_method", "moe_layer_freq", "first_k_dense_replace", "rope_interleave", "rotary_dim"),
    *("qk_norm_type", "shared_intermediate_size", "use_qk_norm", "use_routing_bias", "sliding_window", "layer_types"),
    *("global_head_dim", "num_global_key_value_heads", "expert_intermediate_size", "num_experts", "attn_output_gate"),
    *("full_attention_interval", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset", "mhc"),
    *("indexer_rope_interleave", "linear_attn_config", "compress_ratios", "compress_rate_csa", "compress_rate_hca"),
    *("num_hash_layers", "rope_local_base_freq", "sliding_window_pattern", "use_sliding_window"),
    *("qk_norm", "moe_router_use_sigmoid", "mla_use_nope", "moe_router_activation_func", "use_head_wise_attn_gate"),
    *("attention_other_setting", "rope_thetas", "partial_rotary_factors", "moe_router_activation", "moe_layers_enum"),
    *("norm_expert_weight", "sliding_window_size", "hybrid_layer_pattern", "swa_num_key_value_heads", "swa_rope_theta"),
    *("add_swa_attention_sink_bias", "add_full_attention_sink_bias", "sparse_attention_config"),
    # Only GGUF files give these.
    *("attention_out_bias", "tiled_value_heads", "per_expert_scale"),
    # Some families inherit these from a relative.
    *("mlp_bias", "mlp_layer_types", "mlp_only_layers", "decoder_sparse_step", "norm_topk_prob", "max_window_layers"),
    *("shared_expert_intermediate_size", "n_group", "topk_group", "n_shared_experts"),
}
# A missing context is short, and the tensors show whether the other two are right.
OTHER_DEFAULTS = {"max_position_embeddings", "shared_expert_intermediate_size", "hidden_size_per_layer_input"}
OTHER_DEFAULTS |= {"mamba_d_head", "tie_word_embeddings"}  # transformers works them out, or reads them elsewhere.
# As moonshotai/Kimi-K2-Instruct's tokenization_kimi.py gives it.
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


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


@pytest.mark.parametrize("family", tiny_configs.FIRST_FAMILIES)
def test_as_transformers_4_wrote_it_and_5_holds_it(family, tmp_path):
    new, other = (tiny_models.save(family, tmp_path / str(kept), save_original_format=kept) for kept in (True, False))
    config = json.loads((other / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config["rope_scaling"] = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type")} | rope
    for key in ("layer_types", "qkv_bias", "rope_interleave", *["head_dim"] * (family == "deepseek_v3")):
        config.pop(key, None)
    if family == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    (other / "config.json").write_text(json.dumps(config))
    assert_same_bits(ktiree.load(other).logits(TOKENS[:9]), ktiree.load(new).logits(TOKENS[:9]))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = 'sliding_attention'"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types must have an entry for each of the 2 layers"),
        (
            "gpt_oss",
            {"layer_types": ["full_attention", "linear_attention"]},
            "layer_types = 'linear_attention' is not supported",
        ),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input = 256"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config is supported only"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("mistral4", {"n_group": 4, "topk_group": 2}, "softmax routing cannot choose among n_group"),
        ("qwen3_5", {"linear_key_head_dim": 24}, "linear_key_head_dim is 24; only positive multiples of 16"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "at least one layer must have attention"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, r"conv1d.weight is \[320, 1, 4\]"),
        (
            "glm_moe_dsa",
            {"indexer_types": ["shared", "full", "full"]},
            "the first layer with attention must have an indexer",
        ),
        ("glm_moe_dsa", {"indexer_types": ["full"] * 3}, r"no tensor model.layers.2.self_attn.indexer.wq_b"),
        ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] * 3}, "there is no model.layers.1.ffn.gate.tid2eid"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 8, 4]}, "compress_ratios = 8 is not supported"),
        ("deepseek_v4", {"o_groups": 3}, "num_attention_heads must be a multiple of o_groups"),
        ("deepseek_v4", {"hc_mult": 2}, r"hc_attn_fn is \[24, 384\]"),
        ("qwen4_exp", {"ple_layer_ids": [1, 3]}, "only one layer may have n-grams"),
        ("qwen4_exp", {"ple_layer_ids": [0]}, "ple_layer_ids must be a list of layers, counted from 1"),
        ("qwen4_exp", {"ple_layer_ids": []}, r"ple\.conv1d\.weight belongs to a feature"),
        ("qwen4_exp", {"indexer_budget": 70}, "indexer_budget must be a multiple of indexer_compress_ratio"),
        ("qwen4_exp", {"output_gate_type": "relu"}, "output_gate_type = 'relu' is not supported"),
        ("qwen2_moe", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = 'sliding_attention'"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a valid list"),
        ("qwen3_moe", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "one RoPE's settings"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmoe", {"attention_bias": False}, r"q_proj\.weight has a bias"),
        ("glm4_moe", {"use_qk_norm": False}, r"k_norm\.weight belongs to a feature"),
        ("glm4_moe", {"n_group": 5}, "12 experts cannot form n_group = 5 equal groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group leaves too few"),
        ("deepseek_v3", {"v_head_dim": None}, "v_head_dim is missing"),
        ("deepseek_v3", {"n_shared_experts": 0}, r"shared_experts\.down_proj\.weight belongs to a feature"),
    ],
)
def test_a_feature_that_is_lacking_or_left_out(family, changes, message, tmp_path):
    tiny_models.edit_json(tiny_models.save(family, tmp_path) / "config.json", **changes)
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "left_out", "added"),
    [
        *((family, ["layer_types"], {}) for family in ("qwen2", "gpt_oss")),
        ("gpt_oss", ["swiglu_alpha", "rope_parameters"], {"rope_scaling": tiny_configs.YARN | {"truncate": False}}),
        ("gemma4", ["per_layer_config", "rope_parameters"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("qwen3_next", ["layer_types"], {"full_attention_interval": 2}),
        ("glm4_moe_lite", ["mlp_layer_types", "first_k_dense_replace"], {}),
        ("glm_moe_dsa", ["indexer_types", "layer_types"], {"index_topk_pattern": "FFS"}),
        ("glm_moe_dsa", ["indexer_types", "mlp_layer_types"], {"index_topk_freq": 2}),
        # These two are as transformers 4 wrote them.
        ("olmo3", ["rope_parameters"], {"rope_theta": 1000, "rope_scaling": tiny_configs.YARN}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types", "tie_word_embeddings"],
            {"rope_theta": 3000, "rope_local_base_freq": 200, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 16}),
    ],
)
def test_other_ways_to_say_the_same(family, left_out, added, tmp_path):
    tiny_configs.CONFIGS[family].save_pretrained(tmp_path)
    expected, config = read_config(tmp_path).model, json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - left_out} | added))
    assert read_config(tmp_path).model == expected


@pytest.mark.parametrize("family", OTHER_WORDS)
def test_with_the_keys_and_tensors_of_the_published_model(family, tmp_path):
    saved = tiny_models.save(family, tmp_path / "model")
    found, expected = (
        find_source(each, None, execution_of(None)) for each in (copy_as_published(family, saved), saved)
    )
    assert found.contents.model == expected.contents.model
    for part, read in found.parts.items():
        assert [piece.tobytes() for _, piece in read()] == [piece.tobytes() for _, piece in expected.parts[part]()]


@pytest.mark.parametrize("family", tiny_configs.CONFIGS)
def test_the_default_config_of_transformers(family, tmp_path):
    """Those are the sizes of a published model."""
    needed = {"gemma4": {"hidden_size_per_layer_input": 0}, "glm4_moe": {"head_dim": 128}}
    indexer = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}  # Null by default.
    needed["lfm2_moe"] = {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8}
    needed["granitemoehybrid"] = {"layer_types": ["linear_attention", "full_attention"] * 16}
    needed["qwen4_exp"] = {f"indexer_{key}": value for key, value in indexer.items()}
    (config := type(tiny_configs.CONFIGS[family])(**needed.get(family, {}))).save_pretrained(tmp_path)
    model = read_config(tmp_path).model
    config = config.get_text_config()
    types = getattr(config, "layer_types", None) or []
    assert len(model.layers) == config.num_hidden_layers
    recurrent = [layer for layer, op in model.ops if isinstance(op, Mixer) and not op.caches]
    assert recurrent == [layer for layer, type in enumerate(types) if type in ("linear_attention", "conv")]


def test_every_family_has_a_tiny_model():
    tested = [by_model_type()[config.model_type] for config in tiny_configs.CONFIGS.values()]
    assert [name for name, family in by_model_type().items() if family not in tested] == [
        "deepseek_v41",
        "deepseek_v41_text",
    ]  # See its own tests.


@pytest.mark.parametrize("family", tiny_configs.CONFIGS)
def test_a_config_has_the_keys_and_defaults_of_transformers(family):
    """A misspelt key would otherwise keep its default in silence."""
    usual = type(tiny_configs.CONFIGS[family].get_text_config())().to_dict()
    fields = by_model_type()[tiny_configs.CONFIGS[family].model_type].config.model_fields
    known = {
        name for name, field in fields.items() if usual.keys() & {name, *getattr(field.validation_alias, "choices", ())}
    }
    assert fields.keys() - known - DecoderConfig.model_fields.keys() - OTHER_KEYS == set()
    usual |= usual.get("rope_parameters") or {}
    defaults = {key: field.default for key, field in fields.items() if key in usual and not field.is_required()}
    if usual.get("use_sliding_window") is False:  # transformers then clears the window.
        defaults.pop("sliding_window", None)
    compared = defaults.keys() - OTHER_DEFAULTS
    assert {
        key: usual[key] for key in compared if usual[key] is not None and defaults[key] not in (None, usual[key])
    } == {}


@pytest.mark.parametrize(
    ("spelling", "misspelling", "error", "message"),
    [
        ("full_qk_norm=", "full_kq_norm=", TypeError, "full_kq_norm"),
        ("c.norm_topk_prob", "c.norm_top_k_prob", AttributeError, "norm_top_k_prob"),
        ("gguf=Gguf", "ggfu=Gguf", TypeError, "ggfu"),
    ],
)
def test_a_misspelt_field_is_an_error(spelling, misspelling, error, message):
    source = (MODEL_FAMILIES / "olmoe.py").read_text().replace(spelling, misspelling)
    with pytest.raises(error, match=message):
        exec(source, module := {"__name__": __name__})
        module["FAMILY"].describe(tiny_configs.CONFIGS["olmoe"].to_dict())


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


def test_a_multimodal_gemma_3_config_that_leaves_out_the_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    found = read_config(tmp_path).model
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "whole")
    assert found == read_config(tmp_path / "whole").model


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


def add_tiktoken_file(folder, ranks, specials):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    )
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    added = {str(id): {"content": token, "special": True} for token, id in specials.items()}
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    tiny_models.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, auto_map=auto_map)


def test_a_tiktoken_file_is_read_as_tiktoken_reads_it(folder):
    page = (DATA / "page_of_code.txt").read_text()
    samples = [page, "I'LL don't McDonald's 汉字abc漢 12345.5 naïve 🦙\r\n\n  x<|im_end|></s>" * 3]
    ranks = bpe_train("".join(samples), 600, r"\s?\S+|\s+", visualise=None)  # Some merges cross Kimi's cuts.
    add_tiktoken_file(folder, ranks, specials := {"</s>": 600, "<|im_end|>": 603})
    original = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    text = TextCodec(read_vocabulary(folder))
    for sample in samples:
        assert text.encode_prompt(sample) == original.encode(sample, allowed_special="all")
    assert "".join(map(text.streaming_decoder().read, original.encode(page))) == page

    lines = (folder / "tiktoken.model").read_text().splitlines(keepends=True)
    for damaged in ("".join(lines[:-1]), "".join(lines)[:-6], "".join(lines[1:])):
        (folder / "tiktoken.model").write_text(damaged)
        with pytest.raises(ktiree.CheckpointError, match=r"tiktoken\.model is truncated"):
            read_vocabulary(folder)


def test_a_kimi_k2_with_int4_experts(tmp_path):
    """Its proportions and files: one group of experts, of which only the routed ones are quantized."""
    rope = tiny_configs.YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    shape = {"hidden_size": 224, "moe_intermediate_size": 64, "n_routed_experts": 24, "num_experts_per_tok": 8}
    shape |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "routed_scaling_factor": 2.827}
    original = tiny_models.save("deepseek_v3", tmp_path / "floats", seed=1, changes=shape | {"rope_parameters": rope})
    floats, quantized = published.load(original / "model.safetensors"), {}
    for name, tensor in floats.items():
        if ".experts." in name:
            parts, tensor[...] = published.compressed_tensors(*tensor.shape, len(quantized))
            quantized |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
        else:
            quantized[name] = tensor
    published.save(floats, original / "model.safetensors")
    kimi = shutil.copytree(original, tmp_path / "kimi")
    published.save(quantized, kimi / "model.safetensors")
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}}
    tiny_models.edit_json(
        kimi / "config.json", model_type="kimi_k2", quantization_config=scheme, topk_method="noaux_tc"
    )
    add_tiktoken_file(kimi, {bytes([byte]): byte for byte in range(256)}, {"<s>": 256, "</s>": 257})

    model = ktiree.load(kimi)
    assert model._parts.runner.contents.packings["layers.1.down"].layout.name == "int4"
    logits = model.logits(TOKENS[:40])
    assert_rows_close(logits, tiny_models.reference_logits(original, TOKENS[:40]), 0.03)
    assert_rows_close(np.stack(tiny_models.decoded_logits(model, TOKENS[:40], 37)), logits[37:], 1e-6)
    assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=20)
