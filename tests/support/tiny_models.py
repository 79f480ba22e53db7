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
IN_GGUF = [family for family in CONFIGS if family != "arcee"]
# Sizes at which DeepSeek's fused kernels apply, and its cache can be quantized.
WHOLE_GROUP_LATENTS = {"kv_lora_rank": 160, "qk_head_dim": 64} | dict.fromkeys(
    ("v_head_dim", "qk_rope_head_dim", "head_dim"), 32
)


def save(family, folder, *, seed=0, dtype=torch.float32, changes=None, **options):
    """Every parameter is random, norms too, so that leaving any one out changes the logits."""
    torch.manual_seed(seed)
    config = CONFIGS[family].from_dict(CONFIGS[family].to_dict() | (changes or {}))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder, **options)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().numpy()


def assert_matches_transformers(model, original):
    """By prefill, across a chunk's end too, and with the same bits by decode."""
    logits = model.logits(TOKENS)
    assert logits.dtype == np.float32
    assert_rows_close(logits[:100], reference_logits(original, TOKENS[:100]), 3e-3)  # The cache is f16.
    for start in (0, 60, 520):
        assert_same_bits(np.stack(decoded_logits(model, TOKENS[: start + 10], start)), logits[start : start + 10])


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
