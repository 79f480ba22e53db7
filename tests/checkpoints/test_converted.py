"""Files that llama.cpp's own converter wrote, and its tokenizer vectors."""

import contextlib
import json
import re
import warnings
from pathlib import Path

import gguf
import llama_cpp_source
import pytest
import tiny_models
from tiny_models import TOKENS
from tokenizers import Tokenizer

import ktiree
from ktiree.bundles.sources import find_source
from ktiree.checkpoints.families import by_model_type
from ktiree.checkpoints.model_weights import plan_weights
from ktiree.checkpoints.source import find_checkpoint
from ktiree.runtime.runtime import execution_of

AS_ANOTHER = ("mistral", "glm4_moe_lite")  # Their files have the architecture of another family.
FAMILIES = [family for family in tiny_models.CONFIGS if family not in tiny_models.FIRST_FAMILIES]
FAMILIES = [
    name for name in FAMILIES if name in AS_ANOTHER or by_model_type()[tiny_models.CONFIGS[name].model_type].gguf
]
# The converter drops these families' windows, and gpt-oss's limit.
CHANGES = {"qwen2": {"use_sliding_window": False, "layer_types": None}, "mistral": {"sliding_window": None}}
CHANGES["gpt_oss"] = {"swiglu_limit": 7.0}
# It reads these keys of the published config, which transformers does not write.
KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5}
GLM = tiny_models.CONFIGS["glm5_next"].text_config.to_dict() | {"linear_attn_config": KDA, "mla_use_nope": True}
CHANGES["glm5_next"] = {"text_config": GLM}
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
    "ple.layers",
)
SEPARATOR = "\n__ggml_vocab_test__\n"

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    folders = {family: tiny_models.save(family, root / family, changes=CHANGES.get(family)) for family in FAMILIES}
    tokenizer = Tokenizer.from_file(path := str(folders["gemma4"] / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])  # It cuts Gemma's embedding to the tokenizer's size.
    tokenizer.save(path)
    v4 = tiny_models.as_deepseek_publishes_v4(folders["deepseek_v4"], root / "published")
    llama_cpp_source.convert((folders | {"deepseek_v4": v4}).values())
    v4.with_suffix(".gguf").rename(root / "deepseek_v4.gguf")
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
        checkpoint._metadata |= LEFT_OUT.get(family, {})
        checkpoint._metadata.pop(missing, None)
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
