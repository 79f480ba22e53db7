"""DeepSeek-V4.1 against llama.cpp, since transformers lacks it."""

import json
import shutil

import llama_cpp_source
import numpy as np
import pytest
import tiny_deepseek_v41
import tiny_models
from paths import DATA
from reference import assert_rows_close, assert_same_bits
from tiny_deepseek_v41 import TOKENS

import ktiree
from ktiree.checkpoints.families import read_config
from ktiree.modeling.layers import Engram

# The keys in which the config of deepseek-ai/DeepSeek-V4.1-Flash differs from the small one.
PUBLISHED = {"num_hidden_layers": 40, "hidden_size": 5120, "vocab_size": 129280, "num_attention_heads": 64}
PUBLISHED |= {"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1280, "o_groups": 8, "o_lora_rank": 1024}
PUBLISHED |= {"moe_intermediate_size": 2304, "n_routed_experts": 384, "num_experts_per_tok": 6, "rms_norm_eps": 1e-20}
PUBLISHED |= {"compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "kv_source_layer_ids": [2, 8, 14, 20]}
PUBLISHED |= {"index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "index_n_heads": 32, "index_head_dim": 128}
PUBLISHED |= {"index_topk": 512, "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "sliding_window": 128}
PUBLISHED |= {"engram_layer_ids": [1, 14], "engram_max_ngram_size": 4, "engram_n_heads": 8, "engram_head_dim": 256}
PUBLISHED |= {"engram_vocab_size": 16_000_000, "engram_compressed_vocab_size": 99_092}
PUBLISHED |= {"engram_num_embeddings": [384_006_168, 384_016_682], "rope_parameters": None}
PUBLISHED |= {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_deepseek_v41.save(tmp_path_factory.mktemp("v41") / "model")


@pytest.mark.parametrize("way", ["safetensors", "gguf", "generic"])
@pytest.mark.exhaustive(when=lambda way: way != "safetensors")
def test_logits_by_prefill_and_decode(saved, way):
    source = llama_cpp_source.convert([saved])[0] if way == "gguf" else saved
    runtime = ktiree.Runtime(target="generic") if way == "generic" else None
    model = ktiree.load(source, weights="f32", runtime=runtime)  # MXFP4 experts would round their inputs.
    logits = model.logits(tiny_models.TOKENS)
    assert_rows_close(logits[: len(TOKENS)], np.load(DATA / "deepseek_v41_logits.npy").astype(float), tiny_models.BOUND)
    for start in (0, 60, 520):
        decoded = tiny_models.decoded_logits(model, tiny_models.TOKENS[: start + 10], start)
        assert_same_bits(np.stack(decoded), logits[start : start + 10])


def test_the_published_config_gives_the_published_hashes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_deepseek_v41.CONFIG | PUBLISHED))
    tables = [op for _, op in read_config(tmp_path).model.ops if isinstance(op, Engram)]
    assert [sum(table.head_sizes) for table in tables] == PUBLISHED["engram_num_embeddings"]
    assert [table.multipliers for table in tables] == [
        (76632096046245, 4839876093313, 35959672319349, 73987337458391),
        (67716810739261, 51510806800915, 30921347202721, 82619226485591),
    ]


def test_engram_follows_the_tokenizer(saved, tmp_path):
    tokenizer = shutil.copytree(saved, tmp_path / "model") / "tokenizer.json"
    before = ktiree.load(tmp_path / "model").logits(TOKENS)
    tokenizer.write_text(tokenizer.read_text().replace('"$":', '"ab":').replace('"%":', '"AB":'))
    assert not np.allclose(ktiree.load(tmp_path / "model").logits(TOKENS), before)  # No cached table is used.
    tokenizer.unlink()
    with pytest.raises(ktiree.CheckpointError, match=r"tokenizer\.json"):
        ktiree.load(tmp_path / "model")
