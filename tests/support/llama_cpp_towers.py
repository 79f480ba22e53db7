"""Small random models with the vision towers that transformers lacks, with the published names.

`data/llama_cpp_towers.npz` has what the llama.cpp of llama-cpp-python 0.3.38 made of its converter's files, without
flash attention. Any change here voids it.

- `mimo_v2_0`, `deepseek_v41_1` and so on: the tower's rows for each of `PICTURES`.
- `deepseek_v41`: the logits of `chat`, with the experts and the cache in f32.
- `deepseek_v41_tokens`: the number of tokens of an image of each of `SIZES`.
"""

import json

import numpy as np
import published
import tiny_deepseek_v41
import tiny_models
import tiny_towers
import torch
from PIL import Image

MARKERS = {
    "mimo_v2": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "deepseek_v41": ["<｜deepseek_image｜>"],  # noqa: RUF001
}
IN_TEMPLATE = {"mimo_v2": "<|vision_start|><|image_pad|><|vision_end|>", "deepseek_v41": MARKERS["deepseek_v41"][0]}
SIZES = [(1, 1), (7, 300), (384, 372), (385, 372), (1920, 1080), (700, 2500), (30, 6000), (6000, 30), (3001, 2999)]
_SEEDS = {"mimo_v2": 0, "deepseek_v41": 19}  # With the latter, no choice of experts is a near tie.


def _noise(width, height):
    return Image.fromarray(np.random.RandomState(width).randint(0, 256, (height, width, 3), np.uint8))


# MiMo's first has several blocks of the cache. Of DeepSeek's, one is padded on two sides, and the other enlarged.
PICTURES = {"mimo_v2": [_noise(72, 40), _noise(16, 24)], "deepseek_v41": [_noise(50, 22), _noise(9, 14)]}


def chat(name):
    return [tiny_towers.asking("A", PICTURES[name][0], "or", PICTURES[name][1], "B?")]


def _random(name, shapes):
    random = np.random.RandomState(_SEEDS[name])  # NumPy promises that these numbers never change.
    tensors = {}
    for key, shape in shapes.items():
        is_factor = "norm" in key or "ln_q" in key
        values = random.uniform(0.5, 1.5, shape) if is_factor else random.randn(*shape) * np.prod(shape[1:]) ** -0.5
        tensors[key] = torch.tensor(values * (0.3 if key.endswith("bias") else 1), dtype=torch.float32)
    return tensors


def _linear(stem, *shape):
    return {f"{stem}.weight": shape, f"{stem}.bias": shape[:1]}


def _save_mimo(folder):
    tiny_models.save("mimo_v2_flash", folder, changes={"vocab_size": tiny_towers.VOCABULARY})
    shapes = {"patch_embed.proj.weight": (48, 3, 2, 4, 4), "merger.ln_q.weight": (48,)}
    shapes |= {"merger.mlp.0.weight": (192, 192), "merger.mlp.2.weight": (96, 192)}
    layer = (
        {"norm1.weight": (48,), "norm2.weight": (48,)} | _linear("attn.qkv", 256, 48) | _linear("attn.proj", 48, 128)
    )
    layer |= _linear("mlp.gate_proj", 64, 48) | _linear("mlp.up_proj", 64, 48) | _linear("mlp.down_proj", 48, 64)
    kinds = [0, 1, 1, -1, 1]
    for index, kind in enumerate(kinds):
        own = layer | ({"attn.sinks": (4,)} if kind >= 0 else {})
        shapes |= {f"blocks.{index}.{key}": shape for key, shape in own.items()}
    tensors = _random("mimo_v2", {f"visual.{key}": shape for key, shape in shapes.items()})
    for key, tensor in tensors.items():
        # llama.cpp's last norm is a LayerNorm, which is the same as an RMSNorm for rows with a mean of zero.
        if any(part in key for part in ("patch_embed", "attn.proj", "down_proj")):
            tensor -= tensor.mean(0)
        elif key.endswith("sinks"):
            tensor += 2
    tower = {"depth": len(kinds), "hidden_size": 48, "intermediate_size": 64, "num_heads": 4, "num_key_value_heads": 2}
    tower |= {"qk_channels": 32, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2, "use_sink": True}
    tower |= {"vit_window_attn_types": kinds, "fullatt_block_indexes": [3], "visual_token_window_size": 9}
    processor = tiny_towers.NORMALIZED | {"min_pixels": 256, "max_pixels": 4096}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return tensors, tower


def _save_deepseek(folder):
    # The indexers choose all keys, since some choice would be a near tie with any seed.
    tiny_models.edit_json(tiny_deepseek_v41.save(folder) / "config.json", index_topk=64, candidate_topk_blocks=10)
    shapes = _linear("vision.patch_embed.proj", 48, 48) | {"vision.norm.weight": (48,)}
    shapes |= _linear("aligner.w1", 96, 9 * 48) | _linear("aligner.w2", 96, 96)
    shapes |= dict.fromkeys(("image_start", "image_newline", "image_end"), (96,))
    layer = {"norm1.weight": (48,), "norm2.weight": (48,), "mlp.w1.weight": (128, 48), "mlp.w2.weight": (48, 64)}
    layer |= _linear("attn.wqkv", 144, 48) | _linear("attn.wo", 48, 48)
    shapes |= {f"vision.blocks.{index}.{key}": shape for index in range(3) for key, shape in layer.items()}
    tower = {"num_hidden_layers": 3, "hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 64}
    tower |= {"patch_size": 4, "downsample_ratio": 3, "min_pixels": 400, "max_image_tokens": 1024, "max_wh_ratio": None}
    return _random("deepseek_v41", shapes), tower


def save(name, folder):
    tensors, tower = {"mimo_v2": _save_mimo, "deepseek_v41": _save_deepseek}[name](folder)
    published.edit_tensors(folder / "model.safetensors", lambda text: text.update(tensors))
    tiny_models.edit_json(folder / "config.json", model_type=name, vision_config=tower)
    tiny_models.save_tokenizer(folder, MARKERS[name], tiny_towers.template_with(IN_TEMPLATE[name]))
    tiny_models.edit_json(folder / "tokenizer_config.json", bos_token="<s>")  # The converter's reader needs it so.
    return folder


def add_audio_encoder(folder):
    """llama.cpp's converter takes MiMo's tower only together with one."""
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "encoder_attention_heads": 1, "n_mels": 8, "encoder_layers": 1}
    (audio := folder / "audio_tokenizer").mkdir()
    (audio / "config.json").write_text(json.dumps(sizes | {"encoder_attn_window_size": [8]}))
    published.save({"encoder.quantizer.vq.layers.0._codebook.embed": torch.ones(8, 8)}, audio / "model.safetensors")
    tiny_models.edit_json(
        folder / "config.json",
        audio_config={"input_local_layers": 1, "group_size": 4},
        architectures=["MiMoV2ForCausalLM"],
    )
