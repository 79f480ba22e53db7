"""Writes the small models as GGUF files, by llama.cpp's conventions."""

import json

import gguf
import numpy as np
import safetensors.numpy

SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
}
ARCHITECTURES = {"mixtral": "llama", "deepseek_v3": "deepseek2"}


def convert(folder, path, *, encode=None, edit=None, **options):
    """Converts a checkpoint of f32 safetensors, and returns its tensors as the new file has them.

    `encode(name, values)` may return the bytes, type and values of a matrix. `edit(writer)` comes last.
    """
    config = json.loads((folder / "config.json").read_text())
    config["num_local_experts"] = (
        config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    )
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"].replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, key in SETTINGS.items():
        if config.get(key):
            getattr(writer, f"add_{name}")(config[key])
    if "n_group" in config:
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config["norm_topk_prob"])
    if architecture == "deepseek2":
        writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        writer.add_value_length_mla(config["v_head_dim"])
    _add_rope(writer, config)
    add_vocabulary(writer, folder, "gpt-2")

    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, values in _renamed(tensors, architecture, config):
        data, type = values, None
        if encode and values.ndim > 1 and (encoded := encode(name, values)):
            data, type, values[...] = encoded
        heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.split(".")[-2])
        if heads and architecture in ("llama", "granitemoe"):
            data = data.reshape(config[heads], 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=type and gguf.GGMLQuantizationType[type])
    if edit:
        edit(writer)
    finish(writer)
    return tensors


def ternary(name, values):
    """For `encode`: a type that ktiree has no layout for."""
    if values.shape[-1] % 256 == 0:
        data = gguf.quantize(values, gguf.GGMLQuantizationType.TQ2_0)
        return data, "TQ2_0", gguf.dequantize(data, gguf.GGMLQuantizationType.TQ2_0)
    return None


def add_vocabulary(writer, folder, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_chat_template(settings["chat_template"])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _renamed(tensors, architecture, config):
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for source, tensor in tensors.items():
        block = ".".join(["blk", *source.split(".")[2:3]])
        if "input_linear" in source:
            yield from zip(
                [f"{block}.ffn_{part}_exps.weight" for part in ("gate", "up")], np.split(tensor, 2, axis=1), strict=True
            )
        elif "kv_b_proj" in source:
            keys, values = np.split(
                tensor.reshape(config["num_attention_heads"], -1, tensor.shape[1]), [config["qk_nope_head_dim"]], 1
            )
            yield from [(f"{block}.attn_k_b.weight", keys.swapaxes(1, 2)), (f"{block}.attn_v_b.weight", values)]
        elif "correction_bias" in source:
            yield f"{block}.exp_probs_b.bias", tensor
        elif ".experts.0." in source:
            stack = [tensors[source.replace("experts.0", f"experts.{e}")] for e in range(config["num_local_experts"])]
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(
                part := source.split(".")[-2], part.removesuffix("_proj")
            )
            yield f"{block}.ffn_{part}_exps.weight", np.stack(stack)
        elif source.endswith(("mlp.gate_proj.weight", "mlp.up_proj.weight", "mlp.down_proj.weight")):
            yield f"{block}.ffn_{source.split('.')[-2].removesuffix('_proj')}.weight", tensor
        elif ".experts." not in source:
            yield names.get_name(source, try_suffixes=[".weight", ".bias"]), tensor


def _add_rope(writer, config):
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rotary := config.get("qk_rope_head_dim") or int(
        (config.get("head_dim") or 0) * rope.get("partial_rotary_factor", 0)
    ):
        writer.add_rope_dimension_count(rotary)
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", 32.0))
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope.get("mscale_all_dim", 0))
    elif rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        import transformers

        scaled = transformers.ROPE_INIT_FUNCTIONS["llama3"](transformers.LlamaConfig(**config))[0].numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
