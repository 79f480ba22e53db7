"""The tiny models with the keys and the tensors of the published ones, where transformers writes others."""

import json
import shutil

import published
import tiny_configs
import tiny_models

_KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
_STEP_SCALING = {key: each for key, each in tiny_configs.CONFIGS["llama"].rope_parameters.items() if "theta" not in key}
# For each family, the beginnings of the keys that the published config lacks, and what it has instead.
OTHER_WORDS = {
    "glm5_next": ((), {"linear_attn_config": _KDA | {"gate_lower_bound": -0.5}, "mla_use_nope": True}),
    "qwen3_vl_moe": (("num_local_experts",), {"num_experts": 6}),
    "hy_v3": (("mlp_layer_types",), {"first_k_dense_replace": 1}),
    "kimi_linear": (
        ("layer_types", "mlp_layer_types", "linear_", "num_local_experts", "num_experts_per_tok", "n_shared_experts"),
        {"linear_attn_config": _KDA | {"full_attn_layers": [2], "kda_layers": [1, 3]}, "first_k_dense_replace": 1}
        | {"num_experts": 6, "num_experts_per_token": 2, "num_shared_experts": 1, "mla_use_nope": True}
        | {"moe_router_activation_func": "sigmoid"},
    ),
    "step3p5": (
        ("num_key_value_heads", "num_sliding", "per_layer_config", "rope_", "n_routed", "num_experts", "mlp_layer"),
        {"num_attention_groups": 2, "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2}}
        | {
            "rope_theta": [1000.0, 200.0, 200.0],
            "partial_rotary_factors": [0.5, 1.0, 1.0, 1.0],
            "rope_scaling": _STEP_SCALING,
        }
        | {"layer_types": ["full_attention", *["sliding_attention"] * 3]}  # The last is the draft head's.
        | {"moe_num_experts": 6, "moe_top_k": 2, "moe_layers_enum": "1,2", "norm_expert_weight": True}
        | {"moe_router_activation": "sigmoid", "yarn_only_types": ["full_attention"]},
    ),
    "mimo_v2_flash": (
        ("layer_types", "mlp_layer_types", "rope_", "rms_norm_eps"),
        {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 0.01}
        | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 96, "swa_v_head_dim": 32}
        | {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "nemotron_h": (("layers_block_type",), {"hybrid_override_pattern": "ME*-ME", "num_hidden_layers": 6}),
    "granitemoehybrid": ((), {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}),
    "minimax_m3_vl": (
        ("layer_types", "mlp_layer_types", "index_", "rope_"),
        {"moe_layer_freq": [0, 1, 1], "n_shared_experts": 1, "hidden_act": "swigluoai", "scoring_func": "sigmoid"}
        | {"rope_theta": 1000.0, "partial_rotary_factor": 0.5}
        | {
            "sparse_attention_config": {"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_block_size": 64}
            | {"sparse_topk_blocks": 3, "sparse_local_block": 1, "sparse_attention_freq": [0, 1, 1]}
        },
    ),
}


def _as_published(family, tensors):
    for name in list(tensors):
        if family == "qwen3_vl_moe" and ".experts." in name:
            tensors[name] = tensors[name].mT.contiguous()
        elif family == "kimi_linear":
            tensors[name.replace("layers.0.block_sparse_moe", "layers.0.mlp")] = tensors.pop(name)


def copy_as_published(family, folder):
    """Returns a copy of a checkpoint, beside it, as its makers would publish it."""
    if family == "deepseek_v4":
        return tiny_models.as_deepseek_publishes_v4(folder, folder.with_name(f"{folder.name}-published"))
    folder = shutil.copytree(folder, folder.with_name(f"{folder.name}-published"))
    config, (lacking, added) = json.loads((folder / "config.json").read_text()), OTHER_WORDS.get(family, ((), {}))
    text = config.get("text_config", config)
    for key in [key for key in text if key.startswith(lacking)]:
        del text[key]
    text.update(added)
    config |= {"auto_map": {}} if family in ("step3p5", "mimo_v2_flash") else {}  # They came with code of their own.
    published.edit_tensors(folder / "model.safetensors", lambda tensors: _as_published(family, tensors))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
