"""Files that llama.cpp's own converter wrote, and its tokenizer vectors."""

import warnings

import gguf
import llama_cpp_source
import pytest
import tiny_models
from tiny_models import TOKENS
from tokenizers import Tokenizer

import ktiree
from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary

FAMILIES = [family for family in tiny_models.CONFIGS if family not in tiny_models.FIRST_FAMILIES]
# The converter drops these families' windows, and gpt-oss's limit.
CHANGES = {"qwen2": {"use_sliding_window": False, "layer_types": None}, "mistral": {"sliding_window": None}}
CHANGES["gpt_oss"] = {"swiglu_limit": 7.0}
# It reads these keys of the published config, which transformers does not write.
KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5}
GLM = tiny_models.CONFIGS["glm5_next"].text_config.to_dict() | {"linear_attn_config": KDA, "mla_use_nope": True}
CHANGES["glm5_next"] = {"text_config": GLM}
GUESSES = {"mistral4": "temperature_scale = 0.1", "qwen4_exp": "compress_ratios = 4"}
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


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(folders, family):
    weights = "f32" if family == "deepseek_v4" else None  # Its experts are MXFP4, which would round their inputs.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = ktiree.load(folders[family].with_suffix(".gguf"), weights=weights)
    tiny_models.assert_close_to_reference(model.logits(TOKENS[:400]), folders[family])
    guesses = [str(each.message) for each in caught if "GGUF" in str(each.message)]
    assert [GUESSES[family] in each for each in guesses] == [True] * (family in GUESSES)


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "qwen2", "llama-bpe", "llama-spm", "gpt-2"])
def test_tokenizer_vectors(name):
    path = llama_cpp_source.source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = gguf_vocabulary(
        {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    ).tokenizer
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    vectors = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, vector in zip(texts, vectors, strict=True):
        assert tokenizer.encode(text, is_raw=False) == list(map(int, vector.split())), text
