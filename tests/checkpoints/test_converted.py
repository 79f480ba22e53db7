"""Files that llama.cpp's own converter wrote, and its tokenizer vectors."""

import contextlib
import json
import re
import warnings
from pathlib import Path

import draft_heads
import gguf
import llama_cpp_source
import numpy as np
import pytest
import tiny_configs
import tiny_models
from published_configs import copy_as_published
from reference import assert_rows_close
from tiny_models import TOKENS

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.checkpoints.families import by_model_type
from ktiree.checkpoints.model_weights import plan_weights
from ktiree.checkpoints.source import find_checkpoint
from ktiree.runtime.runtime import execution_of
from ktiree.weights.decode import dequantized
from ktiree.weights.pack import packed_arrays

AS_ANOTHER = ("mistral", "glm4_moe_lite")  # Their files have the architecture of another family.
FAMILIES = [family for family in tiny_configs.CONFIGS if family not in tiny_configs.FIRST_FAMILIES]
FAMILIES = [
    name for name in FAMILIES if name in AS_ANOTHER or by_model_type()[tiny_configs.CONFIGS[name].model_type].gguf
]
HEADS = [family for family in draft_heads.FAMILIES if family in FAMILIES]  # The converter drops DeepSeek-V3's.
HEADS.append("glm4_moe")
# The converter drops these families' windows, and gpt-oss's limit.
CHANGES = {"qwen2": {"use_sliding_window": False, "layer_types": None}, "mistral": {"sliding_window": None}}
CHANGES["gpt_oss"] = {"swiglu_limit": 7.0}
# What it leaves out, and the sizes of the published model, which is known to have that value.
LEFT_OUT = {
    "mistral4": {"mistral4.attention.temperature_scale": 0.1},
    "qwen4_exp": {"qwen4exp.attention.compress_ratios": 4},
}
PUBLISHED_SIZES = {
    "mistral4": {"block_count": 36, "embedding_length": 4096, "attention.kv_lora_rank": 256},
    "qwen4_exp": {"embedding_length": 2560, "hyper_connection.low_rank": 320, "attention.indexer.top_k": 2048},
}
PUBLISHED_SIZES["mistral4"]["expert_feed_forward_length"] = 2048
PUBLISHED_SIZES["qwen4_exp"]["expert_feed_forward_length"] = 640
# The keys that llama.cpp's `load_hparams` and its architectures' `load_arch_hparams` read as not required.
OPTIONAL = (
    *("rope.freq_base", "rope.dimension_count", "rope.scaling.", "expert_group_count", "expert_weights_"),
    *("attention.scale", "embedding_scale", "residual_scale", "final_logit_softcapping", "attention.temperature_"),
    *("full_attention_interval", "attention.recurrent_layers", "attention.indexer.types", "kda.gate_lower_bound"),
    *("ple.layers", "swiglu_clamp_", "attention.value_scale"),
)
SEPARATOR = "\n__ggml_vocab_test__\n"

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    folders = {family: tiny_models.save(family, root / family, changes=CHANGES.get(family)) for family in FAMILIES}
    tiny_models.add_padding_token(folders["gemma4"])
    files = llama_cpp_source.convert([copy_as_published(family, folder) for family, folder in folders.items()])
    for file, folder in zip(files, folders.values(), strict=True):
        file.rename(folder.with_suffix(".gguf"))
    return folders


def packed(path, weights):
    """Returns a model's description, with its floats in five digits, and its packed bytes."""
    source = find_source(path, weights, execution_of(None))
    description = json.loads(json.dumps(source.contents.to_json()), parse_float=lambda text: f"{float(text):.5g}")
    return description, {part: [piece.tobytes() for _, piece in read()] for part, read in source.parts.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(folders, family):
    weights = "f32" if family == "deepseek_v4" else None  # Its experts are MXFP4, which would round their inputs.
    path = folders[family].with_suffix(".gguf")
    Path(f"{path}.overrides.json").write_text(json.dumps(LEFT_OUT.get(family, {})))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        converted = packed(path, weights)
    assert not [each for each in caught if "GGUF" in str(each.message)]
    # Other tests compare the safetensors with transformers. Only a model that is packed differently must be run.
    if family in CHANGES or converted != packed(folders[family], weights):
        tiny_models.assert_close_to_reference(ktiree.load(path, weights=weights).logits(TOKENS[:400]), folders[family])


@pytest.fixture(scope="module")
def with_heads(tmp_path_factory):
    """Gives each family's checkpoint, a file with its head, and a file that has its head in another beside it."""
    root, paths = tmp_path_factory.mktemp("heads"), {}
    for family in HEADS:
        draft_heads.save(family, folder := root / family, CHANGES.get(family))
        paths[family] = [copy_as_published(family, folder)]
    for mtp, name in [("with", "whole/model"), ("without", "split/model"), ("only", "split/mtp-model")]:
        for family, file in zip(
            HEADS, llama_cpp_source.convert([each[0] for each in paths.values()], mtp), strict=True
        ):
            (path := root / f"{family}-files/{name}.gguf").parent.mkdir(parents=True, exist_ok=True)
            Path(f"{file.rename(path)}.overrides.json").write_text(json.dumps(LEFT_OUT.get(family, {})))
            paths[family].append(path)
    return paths


@pytest.mark.parametrize("family", HEADS)
def test_draft_heads(with_heads, family):
    def head_of(source):
        contents, found = plan_weights(find_checkpoint(source, progress=False), "f32", execution, None)
        weights = {name: plan for name, plan in found.plans.items() if contents.is_of_draft_head(name)}
        arrays = {name: dequantized(plan.packing, **packed_arrays(plan, execution)) for name, plan in weights.items()}
        layer = f"layers.{len(contents.model.layers)}.draft_"
        if family == "nemotron_h":  # Without RoPE, the order that the converter gives a head's channels has no effect.
            query, key = (arrays.pop(f"layers.6.{role}") for role in ("query", "key"))
            arrays["scores"] = query[:32].T @ key[:32] + query[-32:].T @ key[-32:]
        if halves := [arrays.pop(name) for name in sorted(arrays) if name.startswith(layer)]:
            arrays["projection"] = np.hstack(halves)
        return arrays | {name: values for name, values in found.vectors.items() if contents.is_of_draft_head(name)}

    execution, (folder, whole, split, _) = execution_of(None), with_heads[family]
    expected = head_of(folder)
    for found in map(head_of, [split] if family == "deepseek_v4" else [whole, split]):  # Its head is always apart.
        assert found.keys() == expected.keys()
        for name, values in expected.items():  # The converter makes V4's projection Q8_0.
            bound = 0.01 if (family, name) == ("deepseek_v4", "projection") else 1e-6
            assert_rows_close(found[name], values, bound)


def test_a_head_whose_streams_share_one_projection(with_heads):
    folder, _, split, _ = with_heads["qwen4_exp"]
    head = draft_heads.Mtp("qwen4_exp", tiny_configs.CONFIGS["qwen4_exp"])  # Its seed makes it the saved one.
    draft_heads.assert_matches_reference(ktiree.load(split), folder, head, TOKENS[:40])


def test_another_models_head_in_the_same_folder_is_ignored(with_heads, tmp_path, recwarn):
    (path := tmp_path / "model.gguf").symlink_to(with_heads["qwen3_5"][2])
    (tmp_path / "mtp-other.gguf").symlink_to(with_heads["glm4_moe_lite"][3])
    assert not find_source(path, None, execution_of(None)).contents.model.draft_head
    assert not [each for each in recwarn if "head" in str(each.message)]


@pytest.mark.parametrize("family", LEFT_OUT)
def test_what_the_converter_leaves_out_is_known_for_the_published_model(folders, family, tmp_path):
    (path := tmp_path / "model.gguf").symlink_to(folders[family].with_suffix(".gguf"))
    ((key, value),) = LEFT_OUT[family].items()
    sizes = {f"{key.partition('.')[0]}.{name}": size for name, size in PUBLISHED_SIZES[family].items()}
    Path(f"{path}.overrides.json").write_text(json.dumps(sizes))
    with pytest.warns(UserWarning, match=re.escape(f"{key} = {value}")):
        find_checkpoint(path, progress=False).describe()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_no_missing_key_is_guessed(folders, family):
    """Without any one key, a file is refused, or is the same model, or llama.cpp has a default for that key."""

    def model_without(missing):
        checkpoint = find_checkpoint(path, progress=False)
        checkpoint.metadata |= LEFT_OUT.get(family, {})
        checkpoint.metadata.pop(missing, None)
        return plan_weights(checkpoint, None, execution_of(None), None)[0].model

    reader = gguf.GGUFReader(path := folders[family].with_suffix(".gguf"))
    whole, prefix = model_without(None), f"{reader.fields['general.architecture'].contents()}."
    for key in [key for key in reader.fields if key.startswith(prefix)]:
        with contextlib.suppress(ktiree.CheckpointError):
            assert model_without(key) == whole or key.removeprefix(prefix).startswith(OPTIONAL), key


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "qwen2", "llama-bpe", "llama-spm", "gpt-2"])
def test_tokenizer_vectors(name):
    path = llama_cpp_source.source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = find_checkpoint(path, progress=False).vocabulary().tokenizer
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    vectors = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, vector in zip(texts, vectors, strict=True):
        assert tokenizer.encode(text, is_raw=False) == list(map(int, vector.split())), text
