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
}


def convert(folder, path, *, encode=None, edit=None, **options):
    """Converts a checkpoint of f32 safetensors, and returns its tensors as the new file has them.

    `encode(name, values)` may return the bytes, type and values of a matrix. `edit(writer)` comes last.
    """
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, config["model_type"], **options)
    for name, key in SETTINGS.items():
        if key in config:
            getattr(writer, f"add_{name}")(config[key])
    _add_rope(writer, config)
    add_vocabulary(writer, folder, "gpt-2")

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config["model_type"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for source, tensor in tensors.items():
        if "input_linear" in source:
            stems = [f"blk.{source.split('.')[2]}.ffn_{part}_exps.weight" for part in ("gate", "up")]
            parts = dict(zip(stems, np.split(tensor, 2, axis=1), strict=True))
        else:
            parts = {names.get_name(source, try_suffixes=[".weight"]): tensor}
        for name, values in parts.items():
            data, type = values, None
            if encode and values.ndim > 1 and (encoded := encode(name, values)):
                data, type, values[...] = encoded
            if heads := {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.split(".")[-2]):
                data = data.reshape(config[heads], 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=type and gguf.GGMLQuantizationType[type])
    if edit:
        edit(writer)
    finish(writer)
    return tensors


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


def _add_rope(writer, config):
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        import transformers

        scaled = transformers.ROPE_INIT_FUNCTIONS["llama3"](transformers.LlamaConfig(**config))[0].numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
