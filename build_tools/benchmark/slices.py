"""A few layers of a large model, at their real widths and with random weights, as a GGUF file for timing.

The embedding dominates the residual stream, so routes are uniform. The vocabulary is cut to keep the head's share.
"""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

_SCALE_OFFSETS = {
    "Q4_K": [0, 2],
    "Q6_K": [208],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "IQ2_XS": [0],
    "IQ3_XXS": [0],
}  # Where a block keeps its f16 scales.

Tensors = dict[str, tuple[tuple[int, ...], str]]  # Shapes and types, by name.


class Slice(NamedTuple):
    architecture: str
    layers: int
    hidden: int
    vocabulary: int
    experts: int
    intermediate: int
    settings: dict[str, object]  # By the names of GGUFWriter's methods.
    own_tensors: Tensors  # A layer's, besides its norms, router and routed experts.


def _in_q4_k(**shapes: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": (shape, "Q4_K" if len(shape) > 1 else "F32") for name, shape in shapes.items()}


SLICES = {
    "qwen3-30b": Slice(  # Six of its 48 layers.
        "qwen3moe",
        layers=6,
        hidden=2048,
        vocabulary=18944,
        experts=128,
        intermediate=768,
        settings={"head_count": 32, "head_count_kv": 4, "key_length": 128, "value_length": 128},
        own_tensors=_in_q4_k(attn_q=(4096, 2048), attn_k=(512, 2048), attn_v=(512, 2048), attn_output=(2048, 4096))
        | _in_q4_k(attn_q_norm=(128,), attn_k_norm=(128,)),
    ),
    "deepseek-v3": Slice(  # Three of its 61 layers, with 32 of their 256 experts.
        "deepseek2",
        layers=3,
        hidden=7168,
        vocabulary=6144,
        experts=32,
        intermediate=2048,
        settings={"head_count": 128, "head_count_kv": 1, "key_length": 576, "value_length": 512}
        | {"key_length_mla": 192, "value_length_mla": 128, "rope_dimension_count": 64}
        | {"q_lora_rank": 1536, "kv_lora_rank": 512, "leading_dense_block_count": 0}
        | {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"expert_group_count": 8, "expert_group_used_count": 4}
        | {"expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID},
        own_tensors=_in_q4_k(attn_q_a=(1536, 7168), attn_q_a_norm=(1536,), attn_q_b=(24576, 1536))
        | _in_q4_k(attn_kv_a_mqa=(576, 7168), attn_kv_a_norm=(512,), attn_output=(7168, 16384))
        | _in_q4_k(ffn_gate_shexp=(2048, 7168), ffn_up_shexp=(2048, 7168), ffn_down_shexp=(7168, 2048))
        | {"attn_k_b.weight": ((128, 512, 128), "Q8_0"), "attn_v_b.weight": ((128, 128, 512), "Q8_0")}
        | {"exp_probs_b.bias": ((32,), "F32")},
    ),
}


def slice_file(name: str, folder: Path, experts: str = "Q4_K") -> Path:
    """Writes it in Q4_K but for the routed `experts`, unless `folder` has it."""
    suffix = "" if experts == "Q4_K" else f"-{experts}"
    file, partial, model = folder / f"{name}{suffix}.gguf", folder / "partial.gguf", SLICES[name]
    if file.exists():
        return file
    writer, random = gguf.GGUFWriter(partial, model.architecture), np.random.default_rng(0)
    settings = model.settings | {
        "block_count": model.layers,
        "embedding_length": model.hidden,
        "context_length": 32768,
        "vocab_size": model.vocabulary,
        "tokenizer_model": "no_vocab",
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e6,
        "expert_count": model.experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": model.intermediate,
        "feed_forward_length": model.intermediate,
    }
    for setting, value in settings.items():
        getattr(writer, f"add_{setting}")(value)
    for tensor, (shape, usual_kind) in _tensors(model).items():
        kind = experts if "_exps." in tensor else usual_kind
        if kind == "F32":
            values = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)
            writer.add_tensor(tensor, values.astype(np.float32))
            continue
        ggml_type = gguf.GGMLQuantizationType[kind]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        blocks = random.integers(256, size=(math.prod(shape) // block_values, block_bytes), dtype=np.uint8)
        scale = np.array([1e-2 if tensor == "token_embd.weight" else 1e-5], np.float16)
        for offset in _SCALE_OFFSETS[kind]:
            blocks[:, offset : offset + 2] = scale.view(np.uint8)
        writer.add_tensor(tensor, blocks.reshape(*shape[:-1], -1), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(file)


def _tensors(model: Slice) -> Tensors:
    hidden, widening = model.hidden, (model.experts, model.intermediate, model.hidden)
    layer = model.own_tensors | _in_q4_k(attn_norm=(hidden,), ffn_norm=(hidden,))
    layer |= _in_q4_k(ffn_gate_exps=widening, ffn_up_exps=widening)
    layer |= _in_q4_k(ffn_down_exps=(model.experts, hidden, model.intermediate))
    layer["ffn_gate_inp.weight"] = (model.experts, hidden), "F32"
    return {
        "token_embd.weight": ((model.vocabulary, hidden), "Q8_0"),
        "output.weight": ((model.vocabulary, hidden), "Q6_K"),
        **_in_q4_k(output_norm=(hidden,)),
        **{f"blk.{index}.{name}": tensor for index in range(model.layers) for name, tensor in layer.items()},
    }
