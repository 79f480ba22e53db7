"""Each family reads its config in all the ways that people save it, and refuses what it cannot do."""

import json

import pytest
import tiny_configs
import tiny_models
import transformers
from published_configs import OTHER_WORDS, copy_as_published
from reference import assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.families import by_model_type, read_config
from ktiree.modeling.layers import Mixer
from ktiree.runtime.runtime import execution_of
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


def test_a_multimodal_gemma_3_config_that_leaves_out_the_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    found = read_config(tmp_path).model
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "whole")
    assert found == read_config(tmp_path / "whole").model
