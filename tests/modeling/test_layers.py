"""Arrangements of blocks that no family has yet."""

import dataclasses
import shutil

import numpy as np
import published
import pytest
import tiny_models
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.checkpoints.family import Description, Family
from ktiree.modeling.layers import MLP, MoE, RMSNorm, SoftmaxRouter
from ktiree.modeling.spec import Block, Layer


@pytest.mark.parametrize("options", [{}, {"sparse_tokens": 512}], ids=["dense", "sparse"])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.exhaustive(when=lambda options, shards: options or shards > 1)
def test_two_cache_groups(tmp_path, monkeypatch, options, shards):
    """The middle layer has each KV head twice, which leaves the model's function as it is."""
    original = tiny_models.save("mixtral", tmp_path / "original", changes={"num_hidden_layers": 3})

    def double_heads(tensors):
        for role in "kv":
            name = f"model.layers.1.self_attn.{role}_proj.weight"
            tensors[name] = tensors[name].reshape(2, 24, 96).repeat_interleave(2, dim=0).reshape(96, 96)

    def with_more_heads(family, config, usual=Family.describe):
        model, tensors, *_ = usual(family, config)
        first, (attention, ffn), last = model.layers[0], model.layers[1].blocks, model.layers[2]
        attention = dataclasses.replace(attention, op=dataclasses.replace(attention.op, num_kv_heads=4))
        return Description(dataclasses.replace(model, layers=(first, Layer((attention, ffn)), last)), tensors)

    changed = shutil.copytree(original, tmp_path / "changed")
    published.edit_tensors(changed / "model.safetensors", double_heads)
    monkeypatch.setattr(Family, "describe", with_more_heads)
    model = ktiree.load(changed, runtime=ktiree.Runtime(shards=shards), **options)
    assert [group.layers for group in model._parts.runner.cache.groups] == [2, 1]
    logits = model.logits(TOKENS[:140])
    assert_rows_close(logits, tiny_models.reference_logits(original, TOKENS[:140]), 3e-3)
    for prefilled in (120, 70):  # The second shares a block with the first, and copies another.
        assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:140], prefilled)), logits[prefilled:])
    model.save_prompt(tmp_path / "prompt")
    (other := ktiree.load(changed, runtime=ktiree.Runtime(shards=shards), **options)).load_prompt(tmp_path / "prompt")
    assert_same_bits(np.stack(tiny_models.decoded_logits(other, TOKENS[:140], 130)), logits[130:])


@pytest.mark.exhaustive
def test_a_model_whose_last_layer_has_no_attention(tmp_path, monkeypatch):
    """The original's last attention adds nothing, as its output projection is zero."""
    original = tiny_models.save("llama", tmp_path / "original")
    published.edit_tensors(
        original / "model.safetensors", lambda t: t["model.layers.1.self_attn.o_proj.weight"].zero_()
    )

    def remove_attention(tensors):
        for name in [name for name in tensors if name.startswith(("model.layers.1.self", "model.layers.1.input"))]:
            del tensors[name]

    def without_attention(family, config, usual=Family.describe):
        model, tensors, *_ = usual(family, config)
        return Description(
            dataclasses.replace(model, layers=(model.layers[0], Layer(model.layers[1].blocks[1:]))), tensors
        )

    changed = shutil.copytree(original, tmp_path / "changed")
    published.edit_tensors(changed / "model.safetensors", remove_attention)
    monkeypatch.setattr(Family, "describe", without_attention)
    tiny_models.assert_matches_transformers(ktiree.load(changed), original)


def test_an_arrangement_that_would_lose_a_result_is_refused():
    moe, norm = MoE(router=SoftmaxRouter(num_experts=2, top_k=1), expert=MLP(intermediate_size=32)), RMSNorm(eps=1e-6)
    with pytest.raises(ktiree.ArgumentError, match="MoE cannot have a post_norm"):
        Block(moe, post_norm=norm)
    with pytest.raises(ktiree.ArgumentError, match="scales_output cannot follow"):
        Layer((Block(moe, norm),), scales_output=True)
    with pytest.raises(ktiree.ArgumentError, match="need different names"):
        Layer((Block(moe, norm), Block(moe.expert, norm)))
