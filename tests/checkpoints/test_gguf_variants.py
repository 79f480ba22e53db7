"""GGUF files as different converters have written them: with keys missing, and with tensors fused or repeated."""

import json
import re
import warnings
from pathlib import Path

import gguf
import gguf_models
import numpy as np
import pytest
import safetensors.numpy
import tiny_configs
import tiny_models
from reference import assert_rows_close, assert_same_bits, normal, routes
from tokenizers.pre_tokenizers import ByteLevel

import ktiree
from ktiree.checkpoints.gguf.vocabulary import gguf_vocabulary
from ktiree.checkpoints.source import find_checkpoint
from ktiree.text.codec import TextCodec

TOKENS = tiny_models.TOKENS[:70]
INPUTS = normal(4, 32), *routes(4, 3, 2)
ONE_MAGNITUDE = tiny_configs.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}  # A file has room for no more.


def without(*keys):
    def edit(writer):
        for key in keys:
            writer.kv_data[0].pop(f"{writer.arch}.{key}", None)

    return edit


def converted(folder, edit):
    gguf_models.convert(folder, path := folder.parent / f"{len(list(folder.parent.iterdir()))}.gguf", edit=edit)
    return path


def follow_remedy(refusal, value):
    content, path = re.search(r"write (\{.*\}) to (.*)", str(refusal.value)).groups()
    Path(path).write_text(content.replace("VALUE", json.dumps(value)))


def override(path, keys):
    Path(f"{path}.overrides.json").write_text(json.dumps(keys))
    return path


def described(source):
    return find_checkpoint(source, progress=False).describe().model


@pytest.mark.parametrize("family", tiny_configs.IN_GGUF)
@pytest.mark.filterwarnings("error")
def test_missing_sizes_come_from_the_tensors(family, tmp_path):
    folder = tiny_models.save(family, tmp_path / "original")
    sizes = without(
        *("block_count", "embedding_length", "feed_forward_length", "attention.head_count_kv", "attention.key_length"),
        *("attention.q_lora_rank", "attention.kv_lora_rank", "expert_count", "expert_feed_forward_length"),
        *("expert_shared_count", "expert_shared_feed_forward_length", "leading_dense_block_count"),
        "expert_gating_func",
    )
    assert described(converted(folder, sizes)) == described(converted(folder, None))


@pytest.mark.parametrize(
    ("experts", "groups", "beta_fast", "warning"),
    [
        (256, (8, 4), 32, "expert_group_count = 8, .* as in DeepSeek-V3"),
        (384, (1, 1), 1, "yarn_beta_fast = 1, as in Kimi-K2"),
    ],
)
def test_missing_keys_come_from_the_known_model(tmp_path, experts, groups, beta_fast, warning):
    changes = {"n_routed_experts": experts, "num_experts_per_tok": 8, "n_group": groups[0], "topk_group": groups[1]}
    changes["rope_parameters"] = ONE_MAGNITUDE | {"beta_fast": beta_fast}
    folder = tiny_models.save("deepseek_v3", tmp_path / "original", changes=changes)
    old = converted(folder, without("expert_group_count", "expert_group_used_count", "rope.scaling.yarn_beta_fast"))
    with warnings.catch_warnings(action="error"):  # Its experts alone do not make it that model.
        assert described(old).layers[1].blocks[1].op.router.n_group == 1
    override(old, {"deepseek2.block_count": 61, "deepseek2.embedding_length": 7168})
    with pytest.warns(UserWarning, match=warning):
        found = described(old).layers[1]
    original = described(folder).layers[1]
    assert (found.blocks[1].op.router.n_group, found.blocks[1].op.router.topk_group) == groups
    np.testing.assert_allclose(found.blocks[0].op.rope.inv_freq, original.blocks[0].op.rope.inv_freq, rtol=1e-6)


def test_a_missing_key_is_not_the_default_of_a_config(folder):
    assert described(converted(folder, without("attention.scale"))).layers[0].blocks[0].op.scale == 24**-0.5
    with pytest.raises(ktiree.CheckpointError, match="expert_used_count is missing"):
        described(converted(folder, without("expert_used_count")))


@pytest.mark.filterwarnings("error")
def test_a_missing_key_means_what_it_does_in_llama_cpp(tmp_path):
    """The values are those of its `load_hparams`, and not the usual ones of this family."""
    folder = tiny_models.save("glm4_moe", tmp_path / "original")
    keys = (
        "rope.freq_base",
        "rope.dimension_count",
        "rope.scaling.factor",
        "expert_weights_norm",
        "expert_weights_scale",
    )
    layer = described(converted(folder, without(*keys, "expert_group_count", "expert_group_used_count"))).layers[1]
    channels, router = layer.blocks[0].op.head_dim, layer.blocks[1].op.router
    np.testing.assert_allclose(layer.blocks[0].op.rope.inv_freq, 1e4 ** -(np.arange(0, channels, 2) / channels))
    assert (router.renormalize, router.scale, router.n_group) == (False, 1, 1)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        *(("granitemoe", key) for key in ("context_length", "attention.layer_norm_rms_epsilon", "logit_scale")),
        *(("deepseek_v3", key) for key in ("expert_group_used_count", "rope.dimension_count")),
    ],
)
def test_a_key_without_a_default_is_refused_until_it_is_supplied(family, key, tmp_path):
    folder = tiny_models.save(family, tmp_path / "original")
    whole, lacking = converted(folder, None), converted(folder, without(key))
    with pytest.raises(ktiree.CheckpointError, match=f"{key} is missing") as refusal:
        ktiree.load(lacking)
    (field,) = (field for name, field in gguf.GGUFReader(whole).fields.items() if name.endswith(f".{key}"))
    follow_remedy(refusal, field.contents())
    assert described(lacking) == described(whole)


@pytest.mark.exhaustive
def test_a_changed_override_is_not_hidden_by_the_cache(folder):
    path = converted(folder, None)
    first, second = (ktiree.load(override(path, {"granitemoe.logit_scale": scale})).logits([1]) for scale in (1, 2))
    assert_rows_close(first, 2 * second, 1e-6)


@pytest.mark.parametrize(
    "keys",
    [
        {"logit_scale": 2},
        {"granitemoe.logit_scale": None},
        {"granitemoe.logit_scale": [[2]]},
        {"granitemoe.rope.scaling.factor": ""},
        {"tokenizer.ggml.add_bos_token": "false"},
        {"tokenizer.ggml.eos_token_id": "2"},
        {"tokenizer.chat_template": 1},
    ],
)
def test_an_unreadable_key_is_refused_by_name(folder, keys):
    with pytest.raises(ktiree.CheckpointError, match=next(iter(keys))):
        ktiree.load(override(converted(folder, None), keys))


def test_missing_tokenizer_keys():
    tokens = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", "a"]
    pieces = gguf_vocabulary({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens})
    assert (TextCodec(pieces).encode_prompt("a"), pieces.special_tokens["eos_token"]) == ([1, 3, 4], "</s>")
    assert pieces.generation == {}

    tokens = [*ByteLevel.alphabet(), "ab", "bc"]
    pairs = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens}
    assert "lacks tokenizer.ggml.merges" in gguf_vocabulary(pairs | {"tokenizer.ggml.pre": "gpt-2"}).tokenizer
    assert "lacks tokenizer.ggml.pre" in gguf_vocabulary(pairs | {"tokenizer.ggml.merges": ["a b"]}).tokenizer
    kimi = TextCodec(gguf_vocabulary(pairs | {"tokenizer.ggml.pre": "kimi-k2"}))
    assert kimi.encode_prompt("abc") == [256, tokens.index("c")]


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.causal", False), ("attention.temperature_scale", 0.1), ("rope.scaling.attn_factor", 1.5)],
)
def test_a_key_that_changes_the_arithmetic_is_refused(folder, key, value):
    def edit(writer):
        writer.add_key_value(f"granitemoe.{key}", value, gguf.GGUFValueType.get_type(value))

    with pytest.raises(ktiree.CheckpointError, match=f"{key} is not supported"):
        described(converted(folder, edit))


@pytest.mark.parametrize(
    ("fused", "keeps_parts"), [(["weight", "bias"], False), (["weight"], False), (["weight", "bias"], True)]
)
def test_fused_queries_keys_and_values(tmp_path, fused, keeps_parts):
    def fuse(writer):
        tensors = writer.tensors[0]
        for layer in range(2):
            for kind in fused:
                take = tensors.get if keeps_parts else tensors.pop
                parts = [take(f"blk.{layer}.attn_{part}.{kind}").tensor for part in "qkv"]
                writer.add_tensor(f"blk.{layer}.attn_qkv.{kind}", np.concatenate(parts))

    folder = tiny_models.save("glm4_moe", tmp_path / "original")
    assert_rows_close(
        ktiree.load(converted(folder, fuse)).logits(TOKENS), tiny_models.reference_logits(folder, TOKENS), 3e-3
    )


@pytest.mark.parametrize("has_whole", [False, True])
def test_latent_matrices_as_ik_llama_cpp_writes_them(tmp_path, has_whole):
    folder = tiny_models.save("deepseek_v3", tmp_path / "original", changes={"rope_parameters": ONE_MAGNITUDE})
    original = safetensors.numpy.load_file(folder / "model.safetensors")

    def flatten(writer):
        for layer in range(2):
            for name in (f"blk.{layer}.attn_k_b.weight", f"blk.{layer}.attn_v_b.weight"):
                heads = writer.tensors[0].pop(name).tensor
                writer.add_tensor(name, heads.reshape(-1, heads.shape[-1]))
            if has_whole:
                writer.add_tensor(
                    f"blk.{layer}.attn_kv_b.weight", original[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
                )

    assert_rows_close(
        ktiree.load(converted(folder, flatten)).logits(TOKENS), tiny_models.reference_logits(folder, TOKENS), 3e-3
    )


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED, gguf.TokenType.NORMAL])
def test_end_tokens_are_known_by_name(tmp_path, kind):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "qwen3moe")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["a", "</s>", "<|endoftext|>", "<|im_end|>"])
    writer.add_token_types([1, 1, 3, kind])
    writer.add_eos_token_id(2)
    gguf_models.finish(writer)
    text = TextCodec(find_checkpoint(tmp_path, progress=False).vocabulary())
    assert (text.end_tokens, text.encode_prompt("a<|im_end|>")) == ({2, 3}, [0, 3])  # Qwen's "</s>" is only text.


def test_a_files_sampling_settings_are_used(folder):
    def suggest(writer):
        writer.add_sampling_temp(1.5)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(0.75)
        writer.add_sampling_min_p(0.25)
        writer.add_sampling_penalty_repeat(2.0)

    settings = {"temperature": 1.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 2}
    plain, suggesting = (ktiree.load(converted(folder, edit)) for edit in (None, suggest))
    text = suggesting.generate("a", max_tokens=30, seed=1)
    assert text == plain.generate("a", max_tokens=30, seed=1, **settings) != plain.generate("a", max_tokens=30, seed=1)


def experts_file(path, architecture, limits=None):
    writer = gguf.GGUFWriter(path, architecture)
    if limits:
        writer.add_array(f"{architecture}.swiglu_clamp_exp", limits)
    for seed, part in enumerate(("gate", "up", "down")):
        writer.add_tensor(f"blk.1.ffn_{part}_exps.weight", normal(3, 32, 32, seed=seed))
    gguf_models.finish(writer)
    return path


def test_one_layer_checks_the_activation(tmp_path):
    def layer(architecture, limits=None, **options):
        moe = ktiree.MoE.from_checkpoint(experts_file(tmp_path / "experts.gguf", architecture, limits), 1, **options)
        return moe(*INPUTS)

    assert_same_bits(layer("deepseek4", [9.0, 0.5]), layer("qwen3moe", swiglu_limit=0.5))
    assert_same_bits(layer("gemma4"), layer("qwen3moe", activation="gelu_tanh"))
    assert_same_bits(layer("step35", [0.0, 0.5]), layer("kimi-k3", activation="swiglu_step", swiglu_limit=0.5))
    with pytest.raises(ktiree.CheckpointError, match="not 'situ'"):
        layer("kimi-k3")
    assert_same_bits(layer("novel", activation="gelu_tanh"), layer("gemma4"))
    with pytest.raises(ktiree.CheckpointError, match=r"novel\.hidden_activation is missing") as refusal:
        layer("novel")
    follow_remedy(refusal, "gelu_pytorch_tanh")
    assert_same_bits(
        layer("novel"), ktiree.MoE.from_checkpoint(experts_file(tmp_path / "g.gguf", "gemma4"), 1)(*INPUTS)
    )
