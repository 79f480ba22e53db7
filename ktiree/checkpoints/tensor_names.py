"""The usual names of a model's tensors, by their roles. A name that starts with a dot follows its layer's name."""

from ktiree.modeling.loader import TensorNames
from ktiree.modeling.parameters import MLP_ROLES

SAFETENSORS_NAMES: TensorNames = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": ".input_layernorm",
    "query": ".self_attn.q_proj",
    "key": ".self_attn.k_proj",
    "value": ".self_attn.v_proj",
    "output": ".self_attn.o_proj",
    "query_norm": ".self_attn.q_norm",
    "key_norm": ".self_attn.k_norm",
    "ffn_norm": ".post_attention_layernorm",
    "router": ".mlp.gate",
    "route_bias": ".mlp.gate.e_score_correction_bias",
    **{role: f".mlp.{role}_proj" for role in MLP_ROLES},
    **{f"shared_{role}": f".mlp.shared_experts.{role}_proj" for role in MLP_ROLES},
}
GGUF_NAMES: TensorNames = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": ".attn_norm",
    "query": [".attn_q", ".attn_q_b"],
    "key": [".attn_k", ".attn_k_b"],
    "value": [".attn_v", ".attn_v_b"],
    "query_key_value": ".attn_qkv",
    "output": [".attn_output", ".ssm_out"],
    "query_norm": ".attn_q_norm",
    "key_norm": ".attn_k_norm",
    "sinks": ".attn_sinks",
    "ffn_norm": [".ffn_norm", ".post_attention_norm"],
    "router": ".ffn_gate_inp",
    "route_bias": ".exp_probs_b",
    "shared_router": ".ffn_gate_inp_shexp",
    **{role: f".ffn_{role}" for role in MLP_ROLES},
    **{f"shared_{role}": f".ffn_{role}_shexp" for role in MLP_ROLES},
    # Latent attention
    "query_latent": ".attn_q_a",
    "query_latent_norm": ".attn_q_a_norm",
    "latent": ".attn_kv_a_mqa",
    "latent_norm": ".attn_kv_a_norm",
    "key_value": ".attn_kv_b",
    # The indexer
    "index_query": ".indexer.attn_q_b",
    "index_key": ".indexer.attn_k",
    "index_key_norm": ".indexer.k_norm",
    "index_weights": ".indexer.proj",
    "index_gate": ".indexer_compressor_gate",
    "index_pool_biases": ".indexer_compressor_ape",
    # The delta net
    "mixed": ".attn_qkv",
    "output_gate": ".attn_gate",
    "mixed_and_output_gate": ".attn_qkv_gate",
    "mixed_and_output_gate_by_head": ".ssm_in",
    "beta": ".ssm_beta",
    "step": ".ssm_alpha",
    "beta_and_step": ".ssm_beta_alpha",
    "beta_and_step_by_head": ".ssm_ba",
    "convolution": ".ssm_conv1d",
    "decay_rate": ".ssm_a",
    "step_offset": ".ssm_dt",
    "output_norm": ".ssm_norm",
    # Mamba-2
    "input": ".ssm_in",
    "skip": ".ssm_d",
    # Hyper-connections
    **{
        f"{block}_{role}": f"{prefix}_{part}"
        for block, prefix in [("attention", ".hc_attn"), ("ffn", ".hc_ffn"), ("final", "output_hc")]
        for role, part in [("streams", "fn"), ("stream_bases", "base"), ("stream_scales", "scale")]
    },
}
# What a head for multi-token prediction has besides its layer. Its copies of the model's tensors are not read.
MTP_NAMES: TensorNames = {
    "draft_embedding_norm": ".enorm",
    "draft_hidden_norm": ".hnorm",
    "draft_projection": ".eh_proj",
    "final_norm": ".shared_head.norm",
}
GGUF_MTP_NAMES: TensorNames = {
    "draft_embedding_norm": ".nextn.enorm",
    "draft_hidden_norm": ".nextn.hnorm",
    "draft_projection": ".nextn.eh_proj",
    "final_norm": ".nextn.shared_head_norm",
}
