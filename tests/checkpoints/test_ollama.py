"""Ollama's dialect of GGUF, made from llama.cpp's files by undoing what Ollama's compatibility layer does to them."""

import re

import draft_heads
import gguf
import gguf_models
import llama_cpp_source
import numpy as np
import pytest
import tiny_models

from ktiree.bundles.origins import find_source
from ktiree.checkpoints.families import from_ollama
from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary
from ktiree.runtime.runtime import execution_of

TOWERS = dict.fromkeys(["v.blk.0.norm1.weight", "v.pos_embed.weight", "mm.0.weight", "a.norm.weight"], np.ones(32))
MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


def qwen(keys, tensors):
    keys["block_count"] -= keys.pop("nextn_predict_layers", 0)
    layers = range(keys["block_count"])
    heads = [keys["attention.head_count_kv"] * (f"blk.{layer}.attn_q.weight" in tensors) for layer in layers]
    keys |= {"attention.head_count_kv": heads, "ssm.v_head_reordered": True, "vision.block_count": 1}
    keys |= (
        {"rope.dimension_sections": keys["rope.dimension_sections"][:3]} if "rope.dimension_sections" in keys else {}
    )
    keys |= {"feed_forward_length": 0} if "expert_count" in keys else {}
    for name in list(tensors):
        values = tensors.pop(name)
        if not name.startswith(head := f"blk.{len(layers)}."):
            tensors[name.replace("ssm_dt.bias", "ssm_dt")] = values
        elif found := re.search(r"ffn_(\w+)_exps", name):
            tensors |= {f"mtp.layers.0.mlp.experts.{e}.{found[1]}_proj.weight": each for e, each in enumerate(values)}
        else:
            name = re.sub(r".*nextn\.(\w+)", lambda own: f"mtp.{MTP_NAMES[own[1]]}", name).replace(
                head, "mtp.layers.0."
            )
            tensors[name] = values - ("norm" in name)
    tensors |= TOWERS


def gemma(keys, tensors):
    for name in list(tensors):
        tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
    tensors |= TOWERS | {"model.vision_tower.std_bias": np.ones(32)}


def gpt_oss(keys, tensors):
    del keys["rope.scaling.type"], keys["expert_feed_forward_length"]
    for name in list(tensors):
        own = name.replace("attn_output", "attn_out").replace("sinks.weight", "sinks")
        tensors[own.replace("post_attention_norm", "ffn_norm")] = tensors.pop(name)


def glm(keys, tensors):
    for key in ("attention.key_length", "attention.value_length"):
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    keys["attention.head_count_kv"] = keys["attention.head_count"]
    del keys["expert_group_count"], keys["expert_group_used_count"]


DIALECTS = {
    "qwen3_5": ("qwen35", qwen),
    "qwen3_5_moe": ("qwen35moe", qwen),
    "qwen3_next": ("qwen3next", qwen),
    "gemma4": ("gemma4", gemma),
    "gpt_oss": ("gptoss", gpt_oss),
    "glm4_moe_lite": ("glm4moelite", glm),
}
CHANGES = {"gpt_oss": {"swiglu_limit": 7.0}}
CHANGES["glm4_moe_lite"] = {
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_group": 1,
    "topk_group": 1,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("ollama")
    for family in DIALECTS:
        if family.startswith("qwen3_5"):
            draft_heads.save(family, root / family, None)
        else:
            tiny_models.save(family, root / family, changes=CHANGES.get(family))
    tiny_models.add_padding_token(root / "gemma4")
    llama_cpp_source.convert([root / family for family in DIALECTS if family.startswith("qwen3_5")], "with")
    llama_cpp_source.convert([root / family for family in DIALECTS if not family.startswith("qwen3_5")])
    return root


def as_ollama_writes(path, architecture, change, blob):
    reader = gguf.GGUFReader(path)
    prefix = f"{reader.fields['general.architecture'].contents()}."
    keys = {
        key.removeprefix(prefix): field.contents() for key, field in reader.fields.items() if key.startswith(prefix)
    }
    change(
        keys, tensors := {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    )
    writer = gguf.GGUFWriter(blob, architecture)
    for key, value in keys.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    gguf_models.finish(writer)
    return blob


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", DIALECTS)
def test_a_blob_packs_as_llama_cpps_file_does(converted, family, tmp_path):
    path = converted / f"{family}.gguf"
    blob = as_ollama_writes(path, *DIALECTS[family], tmp_path / "sha256-0123")
    theirs, ours = (find_source(each, "f32", execution_of(None)) for each in (path, blob))
    assert ours.contents == theirs.contents
    assert bool(ours.contents.model.draft_head) == family.startswith("qwen3_5")
    for part, read in theirs.parts.items():
        for (name, expected), (_, found) in zip(read(), ours.parts[part](), strict=True):
            if part == "vectors":
                np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=name)
            else:
                np.testing.assert_array_equal(found, expected, err_msg=name)


@pytest.mark.parametrize(
    ("architecture", "keys", "key", "value"),
    [
        ("gptoss", {"pre": "default"}, "pre", "gpt-4o"),
        ("glm4moelite", {}, "pre", "glm4"),
        ("gemma4", {"model": "llama", "merges": []}, "model", "gemma4"),
        ("llama", {"tokens": ["a"] * 128009 + ["<|eot_id|>"]}, "pre", "llama-bpe"),
        ("llama", {"tokens": ["a"], "pre": "default"}, "pre", "default"),
    ],
)
def test_tokenizers_are_named_rightly(architecture, keys, key, value):
    given = {f"tokenizer.ggml.{name}": each for name, each in keys.items()} | {"general.architecture": architecture}
    assert from_ollama(given)[f"tokenizer.ggml.{key}"] == value


def test_a_list_of_end_tokens():
    keys = {"tokenizer.ggml.tokens": list("abcd"), "tokenizer.ggml.eos_token_ids": [1, 3]}
    assert set(gguf_vocabulary(keys).end_tokens) == {None, 1, 3}
