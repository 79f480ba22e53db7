"""Small random models, saved by transformers, with a byte-level tokenizer."""

import copy
import json
import shutil

import numpy as np
import published
import safetensors.torch
import torch
import transformers
from near_ties import closest_reference
from reference import assert_rows_close, assert_same_bits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ktiree.engine.generation import Generation

TOKENS = np.random.default_rng(0).integers(0, 259, 530).tolist()
BOUND = 3e-3  # For a row of logits, relative to its length. The cache is f16.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'ghost' %}{{ raise_exception('no ghosts') }}{% endif %}"
    "[{{ message.role }}]{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}[assistant]"
)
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
        **SIZES | DELTA_NET | {"eos_token_id": TOKENS[20]},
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


def as_deepseek_publishes_v4(folder, into):
    """With its own names and keys, and experts in MXFP4. Those of the model in `folder` get the same values."""
    floats, tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes()), {}
    names = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    for name, tensor in sorted(floats.items()):
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        if ".experts." in name:
            parts, tensor[...] = published.mxfp4(*tensor.shape, len(tensors))
            tensors |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
        else:
            tensors[name] = tensor
    published.save(floats, folder / "model.safetensors")
    published.save(tensors, shutil.copytree(folder, into) / "model.safetensors")
    config = json.loads((into / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"):
        del config[key]
    scaling = {"type": "yarn", "factor": 11.0, "original_max_position_embeddings": 64}
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": scaling}
    (into / "config.json").write_text(json.dumps(config))
    return into


def model_class(config):
    if "vision_config" in config.sub_configs:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if config.model_type == "mistral4":  # transformers lists it only inside its multimodal wrapper.
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def with_makers_scale(model):
    """Mistral's own format leaves YaRN's factor out of Mistral Small 4's attention scale, and transformers does not."""
    for module in model.modules():
        if type(module).__name__ == "Mistral4Attention":
            module.scaling = module.qk_head_dim**-0.5
    return model


def random_model(config, seed=0):
    """Every parameter is random, norms too, so that leaving any one out changes the logits."""
    torch.manual_seed(seed)
    model = with_makers_scale(model_class(config)._from_config(config, dtype=torch.float32))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # Some heads then remember for long.
                parameter.uniform_(-5, 0)
            elif name.endswith(("mixer.dt_bias", "mamba.dt_bias")):
                parameter.uniform_(-3, 0)
            elif name.endswith(("position_bias", "compress_ape")):
                parameter.normal_()
            elif name.endswith("sinks"):  # gpt-oss's biases raise all of its scores.
                parameter.uniform_(3, 5).add_(6 * (config.model_type == "gpt_oss"))
            elif name.endswith("q_norm.weight") and "gemma4" in config.model_type:  # Its scores have no other scale.
                parameter.uniform_(0.1, 0.3)
            elif name.endswith("norm.weight") and config.model_type in ("step3p7", "minimax_m3_vl"):
                parameter.uniform_(-0.5, 0.5)  # One is added, and larger scores would magnify the cache's rounding.
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                buffer.normal_(std=0.2)
            elif name.endswith("tid2eid"):
                buffer.copy_(
                    (torch.arange(len(buffer))[:, None] * 5 + torch.arange(buffer.shape[1])) % config.n_routed_experts
                )
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model


def changed_config(family, changes):
    return CONFIGS[family].from_dict(CONFIGS[family].to_dict() | (changes or {}))


def save(family, folder, *, seed=0, dtype=torch.float32, changes=None, **options):
    random_model(changed_config(family, changes), seed).to(dtype).save_pretrained(folder, **options)
    return save_tokenizer(folder)


def save_tokenizer(folder, markers=(), template=CHAT_TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def add_padding_token(folder):
    """llama.cpp's converter cuts Gemma's embedding to the tokenizer's size."""
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(path)


def reference_model(source):
    model = model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype=torch.float32)
    return with_makers_scale(model)


def reference_logits(source, tokens):
    with torch.no_grad():
        return reference_model(source)(torch.tensor([tokens])).logits[0].double().numpy()


def assert_matches_transformers(model, original):
    """By prefill, across a chunk's end too, and with the same bits by decode."""
    logits = model.logits(TOKENS)
    assert logits.dtype == np.float32
    assert_close_to_reference(logits, original)
    if model._parts.runner.latent_forms.fewest_tokens:
        never_expand(model)
        assert_close_to_reference(logits := model.logits(TOKENS), original)
    for start in (0, 60, 520):
        assert_same_bits(np.stack(decoded_logits(model, TOKENS[: start + 10], start)), logits[start : start + 10])


def never_expand(model):
    """Only latent attention's absorbed form has the bits of decoding."""
    model._parts.runner.latent_forms.fewest_tokens = 10**9


def assert_close_to_reference(logits, original):
    """Bounds the error of every row."""
    model = reference_model(original)
    logits = logits[: compared_tokens(model.config.get_text_config())]
    assert_rows_close(logits, closest_reference(model, TOKENS[: len(logits)], logits, BOUND), BOUND)


def compared_tokens(config):
    """V4's largest entries take 128 tokens each, and M3 chooses among blocks of 64."""
    return 400 if config.get_text_config().model_type in ("deepseek_v4", "minimax_m3_vl_text") else 130


def decoded_logits(model, tokens, prefilled):
    """ktiree's logits from position `prefilled` on, one token at a time."""
    prompt, rows = tokens[: max(prefilled, 1)], []

    def next_token(logits):
        rows.append(logits.array[0].copy())
        return [*tokens, 0][len(prompt) + len(rows) - 1]

    model._parts.engine.run(Generation(prompt, next_token, len(tokens) - len(prompt) + 1))
    return rows[bool(prefilled) :]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
