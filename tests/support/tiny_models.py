"""Small random models, saved by transformers, with a byte-level tokenizer."""

import json

import numpy as np
import torch
import transformers
from reference import assert_rows_close, assert_same_bits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ktiree.engine.generation import Generation

TOKENS = np.random.default_rng(0).integers(0, 259, 530).tolist()
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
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
DENSE = ("llama", "arcee", "qwen2", "qwen3", "mistral", "granite", "qwen3_5")
# Sizes at which DeepSeek's fused kernels apply, and its cache can be quantized.
WHOLE_GROUP_LATENTS = {"kv_lora_rank": 160, "qk_head_dim": 64} | dict.fromkeys(
    ("v_head_dim", "qk_rope_head_dim", "head_dim"), 32
)


def model_class(config):
    if "text_config" in config.sub_configs:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if config.model_type == "mistral4":  # transformers lists it only inside its multimodal wrapper.
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def random_model(config, seed=0):
    """Every parameter is random, norms too, so that leaving any one out changes the logits."""
    torch.manual_seed(seed)
    model = model_class(config)._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # Some heads then remember for long.
                parameter.uniform_(-5, 0)
            elif name.endswith("sinks"):
                parameter.uniform_(3, 5)
            elif name.endswith("q_norm.weight") and "gemma4" in config.model_type:  # Its scores have no other scale.
                parameter.uniform_(0.1, 0.3)
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.normal_(std=0.2)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model


def changed_config(family, changes):
    return CONFIGS[family].from_dict(CONFIGS[family].to_dict() | (changes or {}))


def save(family, folder, *, seed=0, dtype=torch.float32, changes=None, **options):
    random_model(changed_config(family, changes), seed).to(dtype).save_pretrained(folder, **options)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_logits(source, tokens):
    model = model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().numpy()


def assert_matches_transformers(model, original):
    """By prefill, across a chunk's end too, and with the same bits by decode."""
    logits = model.logits(TOKENS)
    assert logits.dtype == np.float32
    assert_close_to_reference(logits, original)
    for start in (0, 60, 520):
        assert_same_bits(np.stack(decoded_logits(model, TOKENS[: start + 10], start)), logits[start : start + 10])


def assert_close_to_reference(logits, original):
    config = transformers.AutoConfig.from_pretrained(original).get_text_config()
    bound, exact = 3e-3, getattr(config, "index_topk", 100)  # The cache is f16.
    expected = reference_logits(original, TOKENS[:130])
    assert_rows_close(logits[:exact], expected[:exact], bound)
    # Rounding changes an indexer's last choice for about one token in ten.
    assert np.median(row_errors(logits[exact:130], expected[exact:])) < bound


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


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
