"""A small config of transformers for each family, in which every setting matters."""

import copy

import transformers

ENDS_NGRAMS = 71  # It occurs in the tests' tokens.
SIZES = {
    "vocab_size": 259,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "rms_norm_eps": 0.01,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 11.0, "original_max_position_embeddings": 64}
ROUTES = {"num_experts": 6, "num_experts_per_tok": 2}
GROUPED_ROUTES = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.2,
    "first_k_dense_replace": 1,
}
CONFIGS = {
    "granitemoe": transformers.GraniteMoeConfig(
        **SIZES,
        num_local_experts=5,
        num_experts_per_tok=2,
        attention_multiplier=0.3,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        logits_scaling=2.0,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    ),
    "arcee": transformers.ArceeConfig(**SIZES, mlp_bias=True),
    "llama": transformers.LlamaConfig(
        **SIZES,
        head_dim=40,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 1000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ),
    "mixtral": transformers.MixtralConfig(**SIZES, num_local_experts=4, num_experts_per_tok=2),
    "qwen2_moe": transformers.Qwen2MoeConfig(
        **SIZES, **ROUTES, moe_intermediate_size=32, shared_expert_intermediate_size=128, decoder_sparse_step=2
    ),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **SIZES,
        **ROUTES,
        moe_intermediate_size=32,
        head_dim=32,
        norm_topk_prob=True,
        mlp_only_layers=[1],
        rope_parameters=dict(YARN),
    ),
    "olmoe": transformers.OlmoeConfig(**SIZES, **ROUTES, attention_bias=True),
    "glm4_moe": transformers.Glm4MoeConfig(
        **SIZES,
        **GROUPED_ROUTES,
        head_dim=32,
        attention_bias=True,
        use_qk_norm=True,
        rope_parameters=YARN | {"beta_fast": 4.0},
    ),
    "deepseek_v3": transformers.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4},
        **GROUPED_ROUTES,
        q_lora_rank=64,
        kv_lora_rank=96,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=24,
        rope_parameters=YARN | {"mscale": 1.3, "mscale_all_dim": 0.7},
    ),
}
FIRST_FAMILIES = list(CONFIGS)  # transformers 4 had these too.
IN_GGUF = [family for family in CONFIGS if family != "arcee"]  # Those that `gguf_models` can write.
LATENTS = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 96, "v_head_dim": 24}
LATENTS |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
ONE_GROUP = GROUPED_ROUTES | {"n_group": 1, "topk_group": 1}
LATER_WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
DELTA_NET = {"num_hidden_layers": 3, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 64}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
SHARED_EXPERT = ROUTES | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
INDEXER = {"index_topk": 70, "index_n_heads": 8, "index_head_dim": 32}
CONFIGS |= {
    "qwen2": transformers.Qwen2Config(**SIZES, **LATER_WINDOWS),
    "qwen3": transformers.Qwen3Config(**SIZES, head_dim=32, tie_word_embeddings=True),
    "mistral": transformers.MistralConfig(**SIZES, sliding_window=70),
    "granite": transformers.GraniteConfig(
        **SIZES, attention_multiplier=0.3, embedding_multiplier=3.0, residual_multiplier=0.7, logits_scaling=2.0
    ),
    "minimax_m2": transformers.MiniMaxM2Config(
        **SIZES, num_local_experts=6, num_experts_per_tok=2, head_dim=32, rotary_dim=16
    ),
    "glm4_moe_lite": transformers.Glm4MoeLiteConfig(**SIZES | LATENTS, **ONE_GROUP),
    "mistral4": transformers.Mistral4Config(
        **SIZES | LATENTS,
        **ONE_GROUP,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    ),
    "gpt_oss": transformers.GptOssConfig(
        **SIZES | {"num_key_value_heads": 1},
        num_local_experts=6,
        num_experts_per_tok=2,
        head_dim=32,
        sliding_window=40,
        swiglu_limit=1.5,
        rope_parameters=YARN | {"truncate": False},
    ),
    "gemma4": transformers.Gemma4TextConfig(
        **SIZES | {"num_hidden_layers": 3},
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=70,
        head_dim=16,
        global_head_dim=32,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=32,
        final_logit_softcapping=3.0,
    ),
    "qwen3_5": transformers.Qwen3_5TextConfig(**SIZES | DELTA_NET),
    "qwen3_5_moe": transformers.Qwen3_5MoeTextConfig(**SIZES | DELTA_NET, **SHARED_EXPERT),
    "qwen3_next": transformers.Qwen3NextConfig(**SIZES | DELTA_NET, **SHARED_EXPERT),
    "deepseek_v32": transformers.DeepseekV32Config(
        **SIZES | LATENTS, **GROUPED_ROUTES, **INDEXER, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "glm_moe_dsa": transformers.GlmMoeDsaConfig(
        **SIZES | LATENTS | {"num_hidden_layers": 3}, **ONE_GROUP, **INDEXER, indexer_types=["full", "full", "shared"]
    ),
}
STREAMS = {"num_hidden_layers": 3, "hc_sinkhorn_iters": 3, "hc_eps": 0.05, "swiglu_limit": 1.5}
KDA = {"linear_num_heads": 4, "linear_head_dim": 32, "linear_lower_bound": -0.5}
CONFIGS |= {
    "deepseek_v4": transformers.DeepseekV4Config(
        **{key: size for key, size in SIZES.items() if key != "intermediate_size"}
        | STREAMS
        | {"num_key_value_heads": 1},
        **INDEXER | {"index_topk": 17},
        moe_intermediate_size=32,
        n_routed_experts=6,
        num_experts_per_tok=2,
        num_hash_layers=1,
        head_dim=64,
        qk_rope_head_dim=16,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=40,
        compress_ratios=[0, 4, 128],
        compress_rope_theta=3000.0,
        rope_parameters=dict(YARN),
    ),
    "glm5_next": transformers.Glm5NextConfig(
        text_config=SIZES
        | LATENTS
        | ONE_GROUP
        | INDEXER
        | STREAMS
        | KDA
        | {"qk_rope_head_dim": 0, "index_topk": 72, "index_kpool": 8, "pad_token_id": None}
        | {"layer_types": DELTA_NET["layer_types"], "mlp_layer_types": ["dense", "sparse", "sparse"]},
        vision_config={"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 96}
        | {"projection_intermediate_size": 32},
    ),
    "qwen4_exp": transformers.Qwen4ExpTextConfig(
        **SIZES | DELTA_NET | {"eos_token_id": ENDS_NGRAMS},
        **SHARED_EXPERT,
        hc_lowrank=32,
        ple_layer_ids=[3],
        ple_embed_dim=128,
        heads_per_ngram=2,
        ngram_vocab_size_base=100,
        split_ngram_parts=4,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=32,
        indexer_budget=72,
        indexer_compress_ratio=4,
        output_gate_type="sigmoid",
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
    ),
}
BY_LAYER_TYPE = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
CONFIGS["olmo3"] = transformers.Olmo3Config(
    **SIZES | BY_LAYER_TYPE,
    sliding_window=40,
    rope_parameters={"full_attention": dict(YARN), "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0}},
)
CONFIGS["gemma3_text"] = transformers.Gemma3TextConfig(
    **SIZES | BY_LAYER_TYPE,
    head_dim=32,
    query_pre_attn_scalar=80,
    sliding_window=40,
    final_logit_softcapping=3.0,
    rope_parameters={
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    },
)
QWEN4 = {key: getattr(CONFIGS["qwen4_exp"], key) for key in ("hc_lowrank", "output_gate_type", "rope_parameters")}
QWEN4 |= {key: value for key, value in CONFIGS["qwen4_exp"].to_dict().items() if key.startswith("indexer_")}
SMALL_TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "num_heads": 2, "num_attention_heads": 2}
SMALL_TOWER |= {"intermediate_size": 32, "out_hidden_size": 96, "deepstack_visual_indexes": []}
MAMBA = {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_chunk_size": 32}
CONFIGS |= {
    "qwen4": transformers.Qwen4TextConfig(**SIZES | DELTA_NET, **copy.deepcopy(QWEN4)),
    "qwen3_vl_moe": transformers.Qwen3VLMoeConfig(
        text_config=SIZES
        | ROUTES
        | {"moe_intermediate_size": 32, "head_dim": 32, "num_hidden_layers": 3, "pad_token_id": None}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [6, 5, 5]}},
        vision_config=SMALL_TOWER,
    ),
    "hy_v3": transformers.HYV3Config(**SIZES, **ROUTES, moe_intermediate_size=32, head_dim=32, num_shared_experts=2),
    "kimi_linear": transformers.KimiLinearConfig(
        **SIZES | LATENTS | {"num_hidden_layers": 3, "q_lora_rank": None, "pad_token_id": None},
        num_local_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        layer_types=DELTA_NET["layer_types"],
        linear_num_heads=4,
        linear_head_dim=32,
    ),
    "step3p5": transformers.Step3p7Config(
        text_config=SIZES
        | {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
        | {"head_dim": 32, "sliding_window": 40, "num_sliding_attention_heads": 6, "moe_layers_enum": "1,2"}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "share_expert_dim": 64}
        | {"moe_router_scaling_factor": 3.0, "swiglu_limits": [0, 0, 1.0], "swiglu_limits_shared": [2.0, 1.5, 0]}
        | {"rope_theta": [1000.0, 200.0, 200.0], "partial_rotary_factors": [0.5, 1.0, 1.0]}
        | {
            "rope_scaling": {
                key: value for key, value in CONFIGS["llama"].rope_parameters.items() if "theta" not in key
            }
        },
        vision_config=SMALL_TOWER | {"image_size": 56},
    ),
    "mimo_v2_flash": transformers.MiMoV2FlashConfig(
        **SIZES | BY_LAYER_TYPE | {"num_key_value_heads": 1},
        head_dim=96,
        v_head_dim=32,
        sliding_window=41,
        n_routed_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
    ),
    "nemotron_h": transformers.NemotronHConfig(
        **{key: size for key, size in SIZES.items() if key not in ("num_hidden_layers", "rms_norm_eps")},
        **MAMBA,
        hybrid_override_pattern="ME*-ME",
        layer_norm_epsilon=0.01,
        head_dim=32,
        mamba_num_heads=4,
        mamba_head_dim=64,
        ssm_state_size=16,
        n_routed_experts=6,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=64,
        routed_scaling_factor=2.5,
    ),
    "granitemoehybrid": transformers.GraniteMoeHybridConfig(
        **SIZES | {"num_hidden_layers": 3},
        **MAMBA,
        layer_types=DELTA_NET["layer_types"],
        mamba_n_heads=6,
        mamba_d_state=16,
        num_local_experts=5,
        shared_intermediate_size=32,
        attention_multiplier=0.3,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        logits_scaling=2.0,
    ),
    "lfm2_moe": transformers.Lfm2MoeConfig(
        **{key: size for key, size in SIZES.items() if key != "rms_norm_eps"} | {"num_hidden_layers": 3},
        **ROUTES,
        layer_types=["conv", "full_attention", "conv"],
        norm_eps=0.01,
        moe_intermediate_size=32,
        num_dense_layers=1,
    ),
    "minimax_m3_vl": transformers.MiniMaxM3VLConfig(
        text_config=SIZES
        | {"num_hidden_layers": 3, "head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}}
        | {
            "dense_intermediate_size": 96,
            "shared_intermediate_size": 32,
            "mlp_layer_types": ["dense", "sparse", "sparse"],
        }
        | {"layer_types": ["full_attention", "indexed_attention", "indexed_attention"]}
        | {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 64, "index_topk_blocks": 3},
        vision_config=SMALL_TOWER,
        projector_hidden_size=32,
    ),
}
DENSE = ("qwen4", "olmo3", "gemma3_text", "llama", "arcee", "qwen2", "qwen3", "mistral", "granite", "qwen3_5")
# Sizes at which DeepSeek's fused kernels apply, and its cache can be quantized.
WHOLE_GROUP_LATENTS = {"kv_lora_rank": 160, "qk_head_dim": 64} | dict.fromkeys(
    ("v_head_dim", "qk_rope_head_dim", "head_dim"), 32
)
