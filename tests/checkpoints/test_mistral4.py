"""Mistral Small 4, whose attention scale follows Mistral's own format where transformers differs."""

import json

import published
import pytest
import tiny_configs
import tiny_models
import torch
import transformers
from reference import assert_same_bits
from transformers.integrations.finegrained_fp8 import FP8Experts

import ktiree
from ktiree.checkpoints.families import read_config

TOKENS = tiny_models.TOKENS[:40]


@pytest.mark.parametrize(("changes", "scale"), [({}, 0.088388347648), ({"apply_yarn_scaling": True}, 0.194969494733)])
def test_the_attention_scale_at_the_published_sizes(tmp_path, changes, scale):
    """The two numbers are those of SGLang's pull request 26203. transformers' defaults are the published config."""
    config = transformers.Mistral4Config().to_dict()
    config["rope_parameters"] |= changes
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": config}))
    mixer = read_config(tmp_path).model.layers[0].blocks[0].op
    assert (mixer.scale, mixer.rope.attention_factor) == (pytest.approx(scale), 1)


def test_fp8_with_static_activation_scales_as_transformers_holds_them(tmp_path):
    """transformers' own FP8 modules supply the names and shapes of the experts' scales."""
    folder = tiny_models.save("mistral4", tmp_path, save_original_format=False)
    names = FP8Experts(tiny_configs.CONFIGS["mistral4"], activation_scheme="static").state_dict()
    scales = {name: torch.ones_like(values) for name, values in names.items() if name.endswith("activation_scale")}
    assert len(scales) == 2
    expected = ktiree.load(folder).logits(TOKENS)
    tensors = published.load(folder / "model.safetensors")
    tensors |= {f"model.layers.1.mlp.experts.{name}": values for name, values in scales.items()}
    published.save(tensors, folder / "model.safetensors")
    assert_same_bits(ktiree.load(folder).logits(TOKENS), expected)
    ktiree.MoE.from_checkpoint(folder, 1)
