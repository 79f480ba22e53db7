"""The names of a GGUF file's tensors, by their roles."""

from typing import Any

from ktiree.modeling.families import listed
from ktiree.weights.gguf_types import SCALED_TYPES
from ktiree.weights.stored_tensor import StoredTensor

_TENSORS: dict[str, str | list[str]] = {
    "attention_norm": "attn_norm",
    "query": ["attn_q", "attn_q_b"],
    "key": ["attn_k", "attn_k_b"],
    "value": ["attn_v", "attn_v_b"],
    "query_key_value": "attn_qkv",
    "output": ["attn_output", "ssm_out"],
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "query_latent": "attn_q_a",
    "query_latent_norm": "attn_q_a_norm",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "key_value": "attn_kv_b",
    "sinks": "attn_sinks",
    "index_query": "indexer.attn_q_b",
    "index_key": "indexer.attn_k",
    "index_key_norm": "indexer.k_norm",
    "index_weights": "indexer.proj",
    "mixed": "attn_qkv",
    "output_gate": "attn_gate",
    "mixed_and_output_gate": "attn_qkv_gate",
    "mixed_and_output_gate_by_head": "ssm_in",
    "beta": "ssm_beta",
    "step": "ssm_alpha",
    "beta_and_step": "ssm_beta_alpha",
    "beta_and_step_by_head": "ssm_ba",
    "convolution": "ssm_conv1d",
    "decay_rate": "ssm_a",
    "step_offset": "ssm_dt",
    "output_norm": "ssm_norm",
    "ffn_norm": ["ffn_norm", "post_attention_norm"],
    "router": "ffn_gate_inp",
    "route_bias": "exp_probs_b",
    "shared_router": "ffn_gate_inp_shexp",
    **{role: f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    "index_gate": "indexer_compressor_gate",
    "index_pool_biases": "indexer_compressor_ape",
    "attention_streams": "hc_attn_fn",
    "attention_stream_bases": "hc_attn_base",
    "attention_stream_scales": "hc_attn_scale",
    "ffn_streams": "hc_ffn_fn",
    "ffn_stream_bases": "hc_ffn_base",
    "ffn_stream_scales": "hc_ffn_scale",
}
_OUTSIDE_LAYERS: dict[str, str | list[str]] = {
    "embedding": "token_embd",
    "final_norm": ["output_norm", "output_hc_norm"],
    "head": "output",
    "final_streams": "output_hc_fn",
    "final_stream_bases": "output_hc_base",
    "final_stream_scales": "output_hc_scale",
    "final_stream_down": "output_hc_down",
    "final_stream_up": "output_hc_up",
    "ngram_table": "per_layer_token_embd",
    # These three are keys of the metadata.
    "ngram_multipliers": "ple.layer_multipliers",
    "ngram_head_sizes": "ple.head_vocab_sizes",
    "ngram_head_starts": "ple.head_offsets",
}


def stems_by_role(own: dict[str, str | list[str]]) -> dict[str, list[str]]:
    """`own` are a family's names for the tensors of a layer, where they differ."""
    names = {role: [f"blk.{{layer}}.{stem}" for stem in listed(stems)] for role, stems in (_TENSORS | own).items()}
    return names | {role: listed(stems) for role, stems in _OUTSIDE_LAYERS.items()}


def with_plain_names(metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Gemma 4's files name two of the router's vectors as if they were the scales of quantized matrices."""
    if metadata.get("general.architecture") != "gemma4":
        return stored

    def plain(name: str) -> str:
        matrix = stored.get(name.removesuffix("scale") + "weight")
        if matrix and matrix.gguf_type in SCALED_TYPES:  # Then it is that too: the two have been multiplied.
            return name
        return name.replace("ffn_gate_inp.scale", "router_norm").replace("ffn_down_exps.scale", "expert_scales")

    return {plain(name): tensor for name, tensor in stored.items()}
