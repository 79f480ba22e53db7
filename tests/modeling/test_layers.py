"""Layers whose caches differ only in shape, which no family has yet."""

import dataclasses
import shutil

import numpy as np
import published
import pytest
import tiny_models
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.modeling.config import ModelConfig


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

    def spec_with_more_heads(config, usual=ModelConfig.spec):
        model = usual(config)
        first, middle, last = model.layers
        middle = dataclasses.replace(middle, mixer=dataclasses.replace(middle.mixer, kv_heads=4))
        return dataclasses.replace(model, layers=(first, middle, last))

    changed = shutil.copytree(original, tmp_path / "changed")
    published.edit_tensors(changed / "model.safetensors", double_heads)
    monkeypatch.setattr(ModelConfig, "spec", spec_with_more_heads)
    model = ktiree.load(changed, runtime=ktiree.Runtime(shards=shards), **options)
    assert [group.layers for group in model._parts.runner.cache.groups] == [2, 1]
    logits = model.logits(TOKENS[:140])
    assert_rows_close(logits, tiny_models.reference_logits(original, TOKENS[:140]), 3e-3)
    for prefilled in (120, 70):  # The second shares a block with the first, and copies another.
        assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:140], prefilled)), logits[prefilled:])
    model.save_prompt(tmp_path / "prompt")
    (other := ktiree.load(changed, runtime=ktiree.Runtime(shards=shards), **options)).load_prompt(tmp_path / "prompt")
    assert_same_bits(np.stack(tiny_models.decoded_logits(other, TOKENS[:140], 130)), logits[130:])
