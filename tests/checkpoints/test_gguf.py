"""A GGUF file needs nothing beside it, and a damaged one is refused by name."""

import itertools
import struct

import gguf
import gguf_models
import numpy as np
import published
import pytest
import reference
import safetensors.numpy
import tiny_configs
import tiny_models
import torch
from emulation import assert_paths_agree, is_not_the_best
from reference import assert_rows_close

import ktiree
from ktiree.checkpoints.source import find_checkpoint
from ktiree.text.codec import TextCodec

TOKENS = np.random.default_rng(0).integers(0, 259, 70).tolist()
CHAT = [{"role": "user", "content": "Héllo"}]


@pytest.fixture
def file(tiny_granite, tmp_path):
    gguf_models.convert(tiny_granite, path := tmp_path / "tiny.gguf")
    return path


@pytest.fixture
def shards(tiny_granite, tmp_path):
    gguf_models.convert(tiny_granite, tmp_path / "tiny-Q4_K_M.gguf", split_max_tensors=8, small_first_shard=True)
    return sorted(tmp_path.glob("*.gguf"))


def refused(source, message):
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(source).generate("a", max_tokens=1)


def random_blocks(types):
    seeds = itertools.count()

    def encode(name, values):
        if "gate_inp" not in name:
            data, decoded = published.gguf_blocks(type := next(types), *values.shape, seed=next(seeds))
            return data, type, decoded
        return None

    return encode


@pytest.mark.parametrize("family", tiny_configs.IN_GGUF)
@pytest.mark.exhaustive(when=lambda family: family not in ("granitemoe", "deepseek_v3"))
def test_a_file_is_its_original(family, tmp_path):
    # A file has room for only one of YaRN's two magnitudes.
    changes = (
        {"rope_parameters": tiny_configs.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
        if family == "deepseek_v3"
        else {}
    )
    folder = tiny_models.save(family, tmp_path / "original", changes=changes)
    gguf_models.convert(folder, tmp_path / "blob")  # As Ollama names them.
    model = ktiree.load(tmp_path / "blob")
    assert_rows_close(model.logits(TOKENS), tiny_models.reference_logits(folder, TOKENS), 3e-3)


def test_a_file_chats_as_its_original(file, tiny_granite):
    assert ktiree.load(file).chat(CHAT, max_tokens=8) == ktiree.load(tiny_granite).chat(CHAT, max_tokens=8)


@pytest.mark.parametrize(
    "types", [["Q6_K", *published.GGUF_TYPES[:10]], ["IQ2_S", *published.GGUF_TYPES[10:]]], ids=["wide", "narrow"]
)
@pytest.mark.exhaustive(when=is_not_the_best)
def test_a_model_of_every_type(runtime, types, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_experts_per_tok": 5, "attention_multiplier": 0.1}
    folder = tiny_models.save("granitemoe", tmp_path / "original", changes=sizes)
    encode = random_blocks(itertools.cycle(types))
    tensors = gguf_models.convert(folder, path := tmp_path / "mixed.gguf", encode=encode)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    model = ktiree.load(path, runtime=runtime)
    logits = model.logits(TOKENS[:20])
    assert_rows_close(logits, tiny_models.reference_logits(folder, TOKENS[:20]), 0.04)
    assert_paths_agree(runtime, np.stack(tiny_models.decoded_logits(model, TOKENS[:20], 18)), logits[18:], 0.04)


@pytest.mark.exhaustive
def test_widened_types_warn_once(tmp_path):
    folder = tiny_models.save("llama", tmp_path / "original", changes={"hidden_size": 256})
    gguf_models.convert(folder, path := tmp_path / "wide.gguf", encode=gguf_models.ternary)
    with pytest.warns(UserWarning, match=r"TQ2_0; widening to int8 takes [\d.]+ MB of memory instead of") as warnings:
        ktiree.load(path)
    assert len(warnings) == 1


@pytest.mark.parametrize(("type", "id"), [("NVFP4", 40), ("F8_E4M3", 43)])
def test_a_scale_beside_each_expert(tmp_path, type, id):
    """llama.cpp's converter writes these. The gguf package does not know its FP8 yet."""
    writer, stacks = gguf.GGUFWriter(path := tmp_path / "scaled.gguf", "qwen3moe"), []
    for seed, role in enumerate(("gate", "up", "down")):
        data, values = published.gguf_blocks("NVFP4", 3, 64, 64, seed=seed)
        if type == "F8_E4M3":
            codes = torch.from_numpy(4 * values).to(torch.float8_e4m3fn)
            data, values = codes.view(torch.uint8).numpy(), codes.float().numpy()
        scales = np.array([1, 2.5, 4], np.float32) / (1 + seed)
        writer.add_tensor(f"blk.0.ffn_{role}_exps.weight", data.view(np.int8), (3, 64, 64), raw_dtype=id)
        writer.add_tensor(f"blk.0.ffn_{role}_exps.scale", scales)
        writer.add_tensor(f"blk.0.ffn_{role}_exps.input_scale", scales)
        stacks.append(values * scales[:, None, None])
    gguf_models.finish(writer)
    x, routing = reference.normal(5, 64), reference.routes(5, 3, 2)
    assert_rows_close(ktiree.MoE.from_checkpoint(path, 0)(x, *routing), reference.moe(x, *routing, *stacks), 0.03)
    np.testing.assert_allclose(ktiree.Weight.from_gguf(data, type, scale=scales).dequantize(), stacks[2], rtol=1e-6)


def test_one_layer_with_a_type_for_each_projection(tiny_granite, tmp_path):
    encode = random_blocks(itertools.cycle(["Q4_0", "Q8_0", "Q5_0", "IQ4_NL"]))
    tensors = gguf_models.convert(tiny_granite, path := tmp_path / "mixed.gguf", encode=encode)
    both, down = (tensors[f"model.layers.1.block_sparse_moe.{side}_linear.weight"] for side in ("input", "output"))
    x, routing = reference.normal(6, 96), reference.routes(6, 5, 2)
    expected = reference.moe(x, *routing, *np.split(both, 2, axis=1), down)
    assert_rows_close(ktiree.MoE.from_checkpoint(path, layer=1)(x, *routing), expected, 0.03)


def test_shards_open_from_any_one_or_their_folder(shards, tiny_granite):
    assert len(shards) > 3
    (shards[0].parent / "mmproj-f16.gguf").touch()
    expected = ktiree.load(tiny_granite).logits(TOKENS)
    for source in (shards[0], shards[2], shards[0].parent):
        assert_rows_close(ktiree.load(source).logits(TOKENS), expected, 1e-3)


def test_missing_and_ambiguous_files(shards):
    folder = shards[0].parent
    shards[2].unlink()
    refused(shards[1], f"{shards[2].name} is missing")
    refused(shards[0].rename(folder / "renamed.gguf"), f"renamed.gguf is one of {len(shards)} shards")
    refused(folder, f"several GGUF models; name one of: renamed.gguf, {shards[0].name}")
    refused(folder / "other.gguf", "other.gguf does not exist")


@pytest.mark.parametrize("kept", [0, 3, 20, 1000, 6000, -1])
def test_a_truncated_file(file, kept):
    ktiree.load(file)  # A cached copy must not hide the damage.
    file.write_bytes(file.read_bytes()[:kept])
    refused(file, "tiny.gguf is truncated")


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"", 0, b"GGML", "does not begin as a GGUF file"),
        (b"GGUF", 0, struct.pack(">I", 3), "only 2 and 3, little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors, and the limit"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "keys, and the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "header runs past its end"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), "items in a list, and the limit"),
        (b"block_count", 0, struct.pack("<I", 99), "a value has the unknown type 99"),
        (b"block_count", 4, struct.pack("<I", 2**31), "block_count must be less than or equal to 1024"),
        (b"block_count", 4, struct.pack("<I", 3), r"no tensor blk\.2\.attn_norm\.weight"),
        (b"blk.1.attn_q.weight", 0, struct.pack("<I", 9), r"blk\.1\.attn_q\.weight has 9 dimensions"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<Q", 2**62), r"ends before the tensor blk\.1\.attn_q\.weight"),
        (b"blk.1.attn_q.weight", 20, struct.pack("<I", 99), r"blk\.1\.attn_q\.weight has the unknown type 99"),
        (b"blk.1.attn_q.weight", 20, struct.pack("<I", 26), r"blk\.1\.attn_q\.weight has the type I32"),
    ],
)
def test_an_absurd_header(file, after, skip, value, message):
    data = bytearray(file.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(value)] = value
    file.write_bytes(data)
    refused(file, f"tiny.gguf.*{message}")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda writer: writer.add_string("general.architecture", "mamba"),
            "must be one of deepseek2, .*, not 'mamba'",
        ),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "not 'longrope'"),
        (lambda writer: writer.add_rope_dimension_count(7), "cannot rotate 7 of a head's 24"),
        (lambda writer: writer.add_sliding_window(8), "sliding_window is not supported"),
        (lambda writer: writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID), "must be softmax"),
        (lambda writer: writer.add_tensor("blk.1.attn_q.bias", np.ones(96, np.float32)), "no tensor blk.0.attn_q.bias"),
        (
            lambda writer: writer.add_tensor("blk.0.ffn_up_shexp.weight", np.ones(4, np.float32)),
            "shexp.weight belongs to",
        ),
        (lambda writer: writer.add_tokenizer_pre("novel"), r"pre-tokenizer \(novel\) is not supported"),
        (lambda writer: writer.add_tokenizer_model("rwkv"), r"tokenizer \(rwkv\) is not supported"),
        (lambda writer: writer.add_token_merges(["a bc"]), "merges names tokens that the vocabulary lacks"),
        (lambda writer: writer.add_token_types([1]), "token_type must be a list of int for each token"),
    ],
)
def test_a_file_that_cannot_run(tiny_granite, tmp_path, edit, message):
    gguf_models.convert(tiny_granite, tmp_path / "odd.gguf", edit=edit)
    refused(tmp_path / "odd.gguf", message)


@pytest.mark.exhaustive
def test_nan_weights(tiny_granite, tmp_path):
    def encode(name, values):
        return (np.full((5, 96, 36), 255, np.uint8), "Q4_0", values) if name == "blk.1.ffn_down_exps.weight" else None

    gguf_models.convert(tiny_granite, tmp_path / "nan.gguf", encode=encode)
    refused(tmp_path / "nan.gguf", r"nan\.gguf: the tensor blk\.1\.ffn_down_exps\.weight has a scale that is NaN")


def test_sentence_pieces(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁ab": -4.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    writer = gguf.GGUFWriter(tmp_path / "pieces.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([pieces.get(token, 0.0) for token in tokens])
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(pieces)])
    writer.add_bos_token_id(1)
    gguf_models.finish(writer)
    text = TextCodec(find_checkpoint(tmp_path, progress=False).vocabulary())
    ids = text.encode_prompt("abc abé")
    assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    assert text.tokenizer.decode(ids[1:]) == "abc abé"
