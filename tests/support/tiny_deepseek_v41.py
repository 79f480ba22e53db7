"""A small random DeepSeek-V4.1, which transformers lacks, with the names and the formats of the published one.

`data/deepseek_v41_logits.npy` has the logits of `TOKENS` by the llama.cpp of llama-cpp-python 0.3.38, with an f32
cache and no flash attention, from its converter's file with the experts decoded to f32. Any change here voids them.
"""

import json

import numpy as np
import published
import tiny_configs
import tiny_models
import torch

TOKENS = tiny_models.TOKENS[:48]
CONFIG = {key: size for key, size in tiny_configs.SIZES.items() if key != "intermediate_size"}
CONFIG |= {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "num_hidden_layers": 6}
CONFIG |= {"hc_mult": 4, "hc_sinkhorn_iters": 3, "hc_eps": 0.05, "swiglu_limit": 1.5}
CONFIG |= {"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 64, "sliding_window": 20}
CONFIG |= {"o_groups": 2, "o_lora_rank": 32, "rope_theta": 1000.0, "compress_rope_theta": 3000.0}
CONFIG |= {"rope_parameters": tiny_configs.YARN}
CONFIG |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
CONFIG |= {"norm_topk_prob": True, "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus"}
CONFIG |= {"compress_ratios": [0, 2, 2, 1, 1, 1], "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]}
CONFIG |= {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 14}
CONFIG |= {"candidate_source_layer_id": 3, "candidate_topk_blocks": 3, "candidate_block_size": 8}
CONFIG |= {"engram_layer_ids": [1, 3], "engram_max_ngram_size": 3, "engram_n_heads": 2, "engram_head_dim": 32}
CONFIG |= {"engram_vocab_size": 100, "engram_num_embeddings": [420, 508], "engram_pad_token_id": 2}
CONFIG |= {"engram_compressed_vocab_size": 230}
_EXPERT = {"w1": (32, 96), "w2": (96, 32), "w3": (32, 96)}


def _shapes(layer):
    """Returns the shapes of a layer's tensors, but for the experts and Engram's table."""
    attention = {"wq_a.weight": (64, 96), "q_norm.weight": (64,), "wq_b.weight": (256, 64), "wkv.weight": (64, 96)}
    attention |= {"kv_norm.weight": (64,), "attn_sink": (4,), "wo_a.weight": (64, 128), "wo_b.weight": (96, 64)}
    if layer in CONFIG["kv_source_layer_ids"]:
        attention |= {"compressor.wkv.weight": (64, 96), "compressor.norm.weight": (64,)}
        attention |= {"compressor.wgate.weight": (64, 96)} if CONFIG["compress_ratios"][layer] > 1 else {}
        attention |= {"indexer.wk.weight": (32, 64), "indexer.k_norm.weight": (32,)}
    if layer in CONFIG["index_source_layer_ids"]:
        attention |= {"indexer.wq_b.weight": (512, 64), "indexer.weights_proj.weight": (16, 96)}
    shapes = {f"attn.{name}": shape for name, shape in attention.items()}
    for block in ("attn", "ffn"):
        shapes |= {f"{block}_norm.weight": (96,), f"hc_{block}_fn": (24, 384)}
        shapes |= {f"hc_{block}_base": (24,), f"hc_{block}_scale": (3,)}
    shapes |= {"ffn.gate.weight": (4, 96), "ffn.gate.bias": (4,), "ffn.gate.bias_vl": (4,)}
    shapes |= {f"ffn.shared_experts.{name}.weight": shape for name, shape in _EXPERT.items()}
    if layer in CONFIG["engram_layer_ids"]:
        shapes |= {"engram.wkv.weight": (480, 128), "engram.q_weight": (4, 96), "engram.k_weight": (4, 96)}
    return {f"layers.{layer}.{name}": shape for name, shape in shapes.items()}


def save(folder):
    # NumPy promises that these numbers never change. With this seed, no choice of keys or experts is a near tie.
    rng = np.random.RandomState(1)

    def scales(rows, columns, lowest):
        return torch.tensor(rng.randint(lowest, lowest + 3, (rows, columns // 32), np.uint8)).view(torch.float8_e8m0fnu)

    shapes = {"embed.weight": (259, 96), "head.weight": (259, 96), "norm.weight": (96,)}
    tensors = {}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= _shapes(layer)
        for expert, (name, (rows, columns)) in ((each, part) for each in range(4) for part in _EXPERT.items()):
            stem = f"layers.{layer}.ffn.experts.{expert}.{name}"
            tensors[f"{stem}.weight"] = torch.tensor(rng.randint(-128, 128, (rows, columns // 2), np.int8))
            tensors[f"{stem}.scale"] = scales(rows, columns, 121)
    for layer, rows in zip(CONFIG["engram_layer_ids"], CONFIG["engram_num_embeddings"], strict=True):
        tensors[f"layers.{layer}.engram.embed.weight"] = torch.tensor(rng.randn(rows, 32)).to(torch.float8_e4m3fn)
        tensors[f"layers.{layer}.engram.embed.scale"] = scales(rows, 32, 126)
    for name, shape in shapes.items():
        is_factor = len(shape) == 1 or name.endswith("_weight")
        values = rng.uniform(0.5, 1.5, shape) if is_factor else rng.randn(*shape) * shape[1] ** -0.5
        values /= 3 if name.endswith("attn.wq_b.weight") else 1  # Larger scores would magnify the cache's rounding.
        tensors[name] = torch.tensor(values, dtype=torch.float32)
    folder.mkdir(exist_ok=True)
    published.save(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tiny_models.save_tokenizer(folder)
    tiny_models.add_padding_token(folder)
    tiny_models.edit_json(folder / "tokenizer_config.json", bos_token="<s>")  # The converter's reader needs it so.
    return folder
