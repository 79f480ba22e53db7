"""Writes a slice as a GGUF file: a few layers of a large model at their real widths, with random weights.

The embedding dominates the residual, so routing is uniform. The vocabulary is cut to keep the LM head's share of time.
"""

import functools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ktiree.weights.gguf_types import known_types, type_named

# Where a block has its f16 scales, and their relative sizes. The minima centre the weights on zero: any bias that all
# weights share would grow from layer to layer, until every token chose the same few experts.
_SCALES: dict[str, dict[int, float]] = {"Q4_K": {0: 1, 2: 7.5}, "Q6_K": {208: 1}, "Q2_K": {80: 1, 82: 1.5}}

Tensors = dict[str, tuple[tuple[int, ...], str]]  # Shapes and types, by name.


class Slice(NamedTuple):
    architecture: str
    layers: int
    hidden: int
    vocabulary: int
    experts: int
    intermediate: int
    settings: dict[str, object]  # By the names of GGUFWriter's methods.
    own_tensors: Tensors  # Each layer's tensors, besides its first norm, its router and its routed experts.
    mixers: tuple[Tensors, ...] = ({},)  # The tensors of each kind of mixer. The layers cycle through them.
    expert_type: str = "Q4_K"
    head_type: str = "Q6_K"
    has_single_blocks: bool = False  # A layer has its mixer or, if that is empty, experts without a gate.
    has_draft_head: bool = False  # One more layer like the last, for multi-token prediction.


def _in(matrix_type: str, suffix: str = ".weight", /, **shapes: tuple[int, ...]) -> Tensors:
    return {name + suffix: (shape, matrix_type if len(shape) > 1 else "F32") for name, shape in shapes.items()}


_in_q4_k = functools.partial(_in, "Q4_K")

_MAMBA = _in("Q4_0", ssm_in=(10304, 2688), ssm_out=(2688, 4096)) | _in("F32", ssm_conv1d=(6144, 4), ssm_norm=(8, 512))
_MAMBA |= _in("F32", "", ssm_a=(64, 1), ssm_d=(64, 1)) | _in("F32", ".bias", ssm_conv1d=(6144,), ssm_dt=(64,))
_NEMOTRON_ATTENTION = _in("Q4_0", attn_q=(4096, 2688), attn_k=(256, 2688), attn_v=(256, 2688), attn_output=(2688, 4096))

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
        | _in_q4_k(attn_q_norm=(128,), attn_k_norm=(128,), ffn_norm=(2048,)),
    ),
    "deepseek-v3": Slice(  # Two of its 61 layers.
        "deepseek2",
        layers=2,
        hidden=7168,
        vocabulary=4224,
        experts=256,
        intermediate=2048,
        settings={"head_count": 128, "head_count_kv": 1, "key_length": 576, "value_length": 512}
        | {"key_length_mla": 192, "value_length_mla": 128, "rope_dimension_count": 64}
        | {"q_lora_rank": 1536, "kv_lora_rank": 512, "leading_dense_block_count": 0}
        | {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"expert_group_count": 8, "expert_group_used_count": 4}
        | {"expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID},
        own_tensors=_in_q4_k(attn_q_a=(1536, 7168), attn_q_a_norm=(1536,), attn_q_b=(24576, 1536))
        | _in_q4_k(attn_kv_a_mqa=(576, 7168), attn_kv_a_norm=(512,), attn_output=(7168, 16384), ffn_norm=(7168,))
        | _in_q4_k(ffn_gate_shexp=(2048, 7168), ffn_up_shexp=(2048, 7168), ffn_down_shexp=(7168, 2048))
        | {"attn_k_b.weight": ((128, 512, 128), "Q8_0"), "attn_v_b.weight": ((128, 128, 512), "Q8_0")}
        | {"exp_probs_b.bias": ((256,), "F32")},
    ),
    "qwen3.6-35b": Slice(  # Four of its 40 layers.
        "qwen35moe",
        layers=4,
        hidden=2048,
        vocabulary=24832,
        experts=256,
        intermediate=512,
        settings={"head_count": 16, "head_count_kv": 2, "key_length": 256, "value_length": 256}
        | {"rope_dimension_count": 64, "rope_dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4}
        | {"ssm_conv_kernel": 4, "ssm_state_size": 128, "ssm_group_count": 16, "ssm_time_step_rank": 32}
        | {"ssm_inner_size": 4096, "expert_shared_feed_forward_length": 512},
        own_tensors=_in_q4_k(post_attention_norm=(2048,), ffn_gate_inp_shexp=(2048,))
        | _in_q4_k(ffn_gate_shexp=(512, 2048), ffn_up_shexp=(512, 2048), ffn_down_shexp=(2048, 512)),
        mixers=3
        * (
            _in_q4_k(attn_qkv=(8192, 2048), attn_gate=(4096, 2048), ssm_out=(2048, 4096), ssm_norm=(128,))
            | _in_q4_k(ssm_alpha=(32, 2048), ssm_beta=(32, 2048))
            | {"ssm_conv1d.weight": ((8192, 4), "F32"), "ssm_a": ((32,), "F32"), "ssm_dt.bias": ((32,), "F32")},
        )
        + (
            _in_q4_k(attn_q=(8192, 2048), attn_k=(512, 2048), attn_v=(512, 2048), attn_output=(2048, 4096))
            | _in_q4_k(attn_q_norm=(256,), attn_k_norm=(256,)),
        ),
    ),
    "nemotron-3-30b": Slice(  # Seven of its 52 layers. Its widths do not fit K-quants.
        "nemotron_h_moe",
        layers=7,
        hidden=2688,
        vocabulary=17664,
        experts=128,
        intermediate=1856,
        settings={"head_count": 32, "head_count_kv": [0, 0, 0, 2, 0, 0, 0], "key_length": 128, "value_length": 128}
        | {"feed_forward_length": [0, 1856, 0, 0, 1856, 1856, 0], "expert_shared_feed_forward_length": 3712}
        | {"expert_used_count": 6, "expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"ssm_conv_kernel": 4, "ssm_state_size": 128, "ssm_group_count": 8, "ssm_time_step_rank": 64}
        | {"ssm_inner_size": 4096, "layer_norm_eps": 1e-6},
        own_tensors=_in("Q4_0", ffn_up_shexp=(3712, 2688), ffn_down_shexp=(2688, 3712))
        | {"exp_probs_b.bias": ((128,), "F32")},
        mixers=(_MAMBA, {}, _MAMBA, _NEMOTRON_ATTENTION, {}, {}, _MAMBA),
        expert_type="Q4_0",
        head_type="Q8_0",
        has_single_blocks=True,
    ),
}


def last_layers(model: Slice, count: int) -> Slice:
    """Returns a slice of `count` layers, and an LM head of the same share.

    ik_llama.cpp needs both kinds of layer in a hybrid, so there `count` is of pairs, which end with attention.
    """
    mixers = model.mixers[-2:]
    interval: dict[str, object] = {"full_attention_interval": 2} if len(mixers) > 1 else {}
    layers = count * len(mixers)
    vocabulary = model.vocabulary * layers // model.layers // 32 * 32
    return model._replace(layers=layers, vocabulary=vocabulary, mixers=mixers, settings=model.settings | interval)


def slice_file(name: str, folder: Path, experts: str | None = None, layers: int | None = None) -> Path:
    """Returns a slice's file, after writing it if `folder` lacks it.

    `experts` overrides the routed experts' type. `layers` is the `count` of `last_layers`.
    """
    model = last_layers(SLICES[name], layers) if layers else SLICES[name]
    suffix = (f"-{experts}" if experts else "") + (f"-{layers}-layers" if model != SLICES[name] else "")
    file, partial = folder / f"{name}{suffix}.gguf", folder / "partial.gguf"
    if not file.exists():
        write_slice(model, partial, experts)
        partial.replace(file)
    return file


def write_slice(model: Slice, file: Path, experts: str | None = None) -> None:
    writer, random = gguf.GGUFWriter(file, model.architecture), np.random.default_rng(0)
    settings = {
        "block_count": model.layers + model.has_draft_head,
        "embedding_length": model.hidden,
        "context_length": 163840,
        "vocab_size": model.vocabulary,
        "tokenizer_model": "no_vocab",
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e6,
        "expert_count": model.experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": model.intermediate,
        "feed_forward_length": model.intermediate,
    }
    if model.has_draft_head:
        settings["nextn_predict_layers"] = 1
    for setting, value in (settings | model.settings).items():
        getattr(writer, f"add_{setting}")(value)
    written: dict[str, np.ndarray] = {}  # Layers repeat their quantized tensors, which would not all fit in memory.
    for tensor, (shape, kind) in _tensors(model, experts or model.expert_type).items():
        if kind == "F32":
            is_norm = tensor.endswith("norm.weight")
            values = np.ones(shape) if is_norm else random.normal(0, 0.02, shape)
            writer.add_tensor(tensor, (-np.abs(values) if tensor.endswith("ssm_a") else values).astype(np.float32))
            continue
        if (role := re.sub(r"^blk\.\d+", "", tensor)) not in written:
            written[role] = _random_blocks(random, shape, kind, 1e-2 if tensor == "token_embd.weight" else 1e-5)
        # Given signed bytes, the writer takes the shape and the id as they are, and so needs to know no type.
        type_id: Any = next(id for id, type in known_types().items() if type.name == kind)
        writer.add_tensor(tensor, written[role].view(np.int8), shape, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_blocks(random: np.random.Generator, shape: tuple[int, ...], kind: str, scale: float) -> np.ndarray:
    type = type_named(kind)
    rows = random.integers(256, size=(math.prod(shape[:-1]), type.row_bytes(shape[-1])), dtype=np.uint8)
    if type.header_bytes:
        rows[:, : type.header_bytes] = np.array([scale / 8], f"f{type.header_bytes}").view(np.uint8)
    else:
        for offset, factor in _SCALES.get(kind, {0: 1.0}).items():
            rows.reshape(-1, type.block_bytes)[:, offset : offset + 2] = np.array([scale * factor], np.float16).view(
                np.uint8
            )
    return rows.reshape(*shape[:-1], -1)


def _tensors(model: Slice, experts: str) -> Tensors:
    hidden, widening = model.hidden, (model.experts, model.intermediate, model.hidden)
    layer = model.own_tensors | _in("F32", attn_norm=(hidden,), ffn_gate_inp=(model.experts, hidden))
    layer |= {} if model.has_single_blocks else _in(experts, ffn_gate_exps=widening)
    layer |= _in(experts, ffn_up_exps=widening)
    layer |= _in(experts, ffn_down_exps=(model.experts, hidden, model.intermediate))
    tensors = _in("Q8_0", token_embd=(model.vocabulary, hidden))
    tensors |= _in(model.head_type, output=(model.vocabulary, hidden), output_norm=(hidden,))
    for index in range(model.layers):
        mixer = model.mixers[index % len(model.mixers)]
        own = (_in("F32", attn_norm=(hidden,)) if mixer and model.has_single_blocks else layer) | mixer
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in own.items()}
    if model.has_draft_head:
        norms = {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
        own |= _in("Q8_0", **norms, **{"nextn.eh_proj": (hidden, 2 * hidden)})
        tensors |= {f"blk.{model.layers}.{name}": tensor for name, tensor in own.items()}
    return tensors
