"""Kimi-K2 as it is published, with a tiktoken file and experts in int4."""

import base64
import shutil

import numpy as np
import published
import pytest
import tiktoken
import tiny_configs
import tiny_models
from paths import DATA
from reference import assert_rows_close
from tiktoken._educational import bpe_train
from tiny_models import TOKENS

import ktiree
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.text.codec import TextCodec

# As moonshotai/Kimi-K2-Instruct's tokenization_kimi.py gives it.
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def add_tiktoken_file(folder, ranks, specials):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    )
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    added = {str(id): {"content": token, "special": True} for token, id in specials.items()}
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    tiny_models.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, auto_map=auto_map)


def test_a_tiktoken_file_is_read_as_tiktoken_reads_it(folder):
    page = (DATA / "page_of_code.txt").read_text()
    samples = [page, "I'LL don't McDonald's 汉字abc漢 12345.5 naïve 🦙\r\n\n  x<|im_end|></s>" * 3]
    ranks = bpe_train("".join(samples), 600, r"\s?\S+|\s+", visualise=None)  # Some merges cross Kimi's cuts.
    add_tiktoken_file(folder, ranks, specials := {"</s>": 600, "<|im_end|>": 603})
    original = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    text = TextCodec(read_vocabulary(folder))
    for sample in samples:
        assert text.encode_prompt(sample) == original.encode(sample, allowed_special="all")
    assert "".join(map(text.streaming_decoder().read, original.encode(page))) == page

    lines = (folder / "tiktoken.model").read_text().splitlines(keepends=True)
    for damaged in ("".join(lines[:-1]), "".join(lines)[:-6], "".join(lines[1:])):
        (folder / "tiktoken.model").write_text(damaged)
        with pytest.raises(ktiree.CheckpointError, match=r"tiktoken\.model is truncated"):
            read_vocabulary(folder)


def test_a_kimi_k2_with_int4_experts(tmp_path):
    """Its proportions and files: one group of experts, of which only the routed ones are quantized."""
    rope = tiny_configs.YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    shape = {"hidden_size": 224, "moe_intermediate_size": 64, "n_routed_experts": 24, "num_experts_per_tok": 8}
    shape |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "routed_scaling_factor": 2.827}
    original = tiny_models.save("deepseek_v3", tmp_path / "floats", seed=1, changes=shape | {"rope_parameters": rope})
    floats, quantized = published.load(original / "model.safetensors"), {}
    for name, tensor in floats.items():
        if ".experts." in name:
            parts, tensor[...] = published.compressed_tensors(*tensor.shape, len(quantized))
            quantized |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
        else:
            quantized[name] = tensor
    published.save(floats, original / "model.safetensors")
    kimi = shutil.copytree(original, tmp_path / "kimi")
    published.save(quantized, kimi / "model.safetensors")
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}}
    tiny_models.edit_json(
        kimi / "config.json", model_type="kimi_k2", quantization_config=scheme, topk_method="noaux_tc"
    )
    add_tiktoken_file(kimi, {bytes([byte]): byte for byte in range(256)}, {"<s>": 256, "</s>": 257})

    model = ktiree.load(kimi)
    assert model._parts.runner.contents.packings["layers.1.down"].layout.name == "int4"
    logits = model.logits(TOKENS[:40])
    assert_rows_close(logits, tiny_models.reference_logits(original, TOKENS[:40]), 0.03)
    assert_rows_close(np.stack(tiny_models.decoded_logits(model, TOKENS[:40], 37)), logits[37:], 1e-6)
    assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=20)
