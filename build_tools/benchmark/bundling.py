"""Measures the peak memory of `ktiree bundle` on checkpoints with Kimi-K2's dimensions and file format."""

import json
import math
import tempfile
from pathlib import Path

from build_tools.benchmark.commands import command_costs
from build_tools.benchmark.interleaving import Results

_HIDDEN, _HEADS, _INTERMEDIATE = 7168, 64, 2048
_CONFIG = {
    "model_type": "kimi_k2",
    "hidden_size": _HIDDEN,
    "intermediate_size": 18432,
    "moe_intermediate_size": _INTERMEDIATE,
    "num_attention_heads": _HEADS,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
}
_LAYER = {
    "input_layernorm.weight": [_HIDDEN],
    "post_attention_layernorm.weight": [_HIDDEN],
    "self_attn.q_a_proj.weight": [1536, _HIDDEN],
    "self_attn.q_a_layernorm.weight": [1536],
    "self_attn.q_b_proj.weight": [_HEADS * 192, 1536],
    "self_attn.kv_a_proj_with_mqa.weight": [576, _HIDDEN],
    "self_attn.kv_a_layernorm.weight": [512],
    "self_attn.kv_b_proj.weight": [_HEADS * 256, 512],
    "self_attn.o_proj.weight": [_HIDDEN, _HEADS * 128],
}
_GATED = {"gate": [_INTERMEDIATE, _HIDDEN], "up": [_INTERMEDIATE, _HIDDEN], "down": [_HIDDEN, _INTERMEDIATE]}


def write_blank_kimi(folder: Path, layers: int, experts: int, vocabulary: int) -> None:
    """Writes a checkpoint of zeros as a sparse file."""
    shapes = {f"{name}.weight": [vocabulary, _HIDDEN] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = [_HIDDEN]
    layer = _LAYER | {"mlp.gate.weight": [experts, _HIDDEN], "mlp.gate.e_score_correction_bias": [experts]}
    for name, (outputs, inputs) in _GATED.items():
        layer[f"mlp.shared_experts.{name}_proj.weight"] = [outputs, inputs]
        for stem in (f"mlp.experts.{expert}.{name}_proj" for expert in range(experts)):
            layer |= {f"{stem}.weight_packed": [outputs, inputs // 8], f"{stem}.weight_scale": [outputs, inputs // 32]}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, width = ("I32", 4) if name.endswith("packed") else ("BF16", 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + width * math.prod(shape)]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    sizes = {"num_hidden_layers": layers, "n_routed_experts": experts, "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(_CONFIG | sizes))


def _figures(layers: int, experts: int, vocabulary: int) -> dict[str, float]:
    """Bundles twice: the first run also compiles, in a child process, and the second finds its module cached."""
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        write_blank_kimi(folder := Path(name), layers, experts, vocabulary)
        for run in ("compiling and packing", "packing"):
            with tempfile.TemporaryDirectory() as output:
                costs = command_costs(folder / "cache", "bundle", folder, "-o", output)
                figures |= {f"{run}, {unit}": cost for unit, cost in costs.items()}
                figures["weights GB"] = Path(output, "weights.irpa").stat().st_size / 1e9
    return figures


def bundling() -> Results:
    sizes = [(2, 8, 4096), (16, 8, 4096), (1, 64, 163840)]
    return {"bundling {} layers, {} experts, {} tokens".format(*each): _figures(*each) for each in sizes}
