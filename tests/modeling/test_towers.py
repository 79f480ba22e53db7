"""Every vision tower against transformers, on small random models."""

import functools
import json

import numpy as np
import pytest
import tiny_models
import tiny_towers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from near_ties import row_errors
from reference import assert_rows_close, assert_same_bits
from tiny_towers import CHAT, REPLY, TOWERS, assert_matches_transformers

import ktiree
from ktiree.checkpoints import families
from ktiree.checkpoints.source import find_checkpoint
from ktiree.checkpoints.towers import find_tower


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny_towers.save(TOWERS[name], tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.exhaustive(
    when=lambda name: name in ("qwen3_vl_moe", "qwen4_exp", "glm5_next", "minimax_m3_vl", "step3p5")
)
@pytest.mark.filterwarnings("error::UserWarning:ktiree")
def test_two_images_by_prefill_and_decoding_in_any_chunks(saved, name, monkeypatch):
    logits = assert_matches_transformers(model := ktiree.load(saved(name)), TOWERS[name], saved(name))
    assert_same_bits(tiny_towers.decoded_logits(model, REPLY), logits[-1 - len(REPLY) :])
    monkeypatch.setattr("ktiree.engine.tower_runner._CHUNK_PATCHES", 50)
    for step_tokens in (1, 23):
        tiny_models.never_expand(model := ktiree.load(saved(name), step_tokens=step_tokens))
        assert_same_bits(tiny_towers.prefilled_logits(model, REPLY), logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_the_generic_target(saved, name):
    with ktiree.Runtime(target="generic") as runtime:
        assert_matches_transformers(ktiree.load(saved(name), runtime=runtime), TOWERS[name], saved(name))


def test_a_quantized_model_has_an_int8_tower(saved):
    models = [ktiree.load(saved("mistral3"), weights=weights) for weights in ("int4", "f32")]
    assert_rows_close(*(tiny_towers.rows_of(each, tiny_towers.PICTURES[0]) for each in models), 0.04)


@pytest.mark.parametrize("name", TOWERS)
def test_no_weight_could_be_left_out_unnoticed(saved, name):
    """By transformers alone."""
    model, (tokens, inputs) = (
        tiny_models.reference_model(saved(name)),
        tiny_towers.reference_inputs(TOWERS[name], saved(name)),
    )
    logits = tiny_towers.as_function(model, tokens, inputs)
    with torch.no_grad():
        expected = logits(ids := torch.tensor([tokens])).logits[0].numpy()
        for key, tensor in model.state_dict().items():
            if "language_model" not in key and "lm_head" not in key:
                original = tensor.clone()
                tensor.zero_()
                assert not row_errors(logits(ids).logits[0].numpy(), expected).max() < 4e-3, key
                tensor.copy_(original)


@pytest.mark.parametrize("name", TOWERS)
@given(width=st.integers(5, 400), height=st.integers(5, 400))
def test_pixels_at_any_size(saved, name, width, height):
    """The order of the pixels differs by family, and the logits test it."""
    tower, image = (
        find_tower(find_checkpoint(saved(name), progress=False)).description.tower,
        tiny_towers.picture(width, height),
    )
    tiles = tower.resize.tiles(image, tower.unit).pixels
    inputs = TOWERS[name].image_processor([image], return_tensors="pt")
    expected, found = inputs["pixel_values"].numpy(), np.concatenate([each.reshape(-1, 3) for each in tiles]) / 255
    if "pixel_values_local" in inputs:  # Step's tiles.
        expected = np.append(expected, inputs["pixel_values_local"])
    if "image_position_ids" in inputs:  # Gemma's are padded, and not normalized.
        expected = expected[inputs["image_position_ids"][..., 0] >= 0]
    else:
        found = (found - tower.image_mean) / tower.image_std
    frames = getattr(TOWERS[name].image_processor, "temporal_patch_size", 1)
    np.testing.assert_allclose(np.sort(found, axis=None), np.sort(expected, axis=None)[::frames], atol=1e-5)


def test_every_tower_has_a_test():
    tested = {tower.config.model_type for tower in TOWERS.values()} | {"idefics3", "mimo_v2", "deepseek_v41"}
    assert [each.model_types for each in families.towers() if tested.isdisjoint(each.model_types)] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads": 5}, "hidden_size is 48; only positive multiples of 5"),
        ({"depth": 2}, r"blocks\.2\.\S+ belongs to a feature"),
        ({"hidden_act": "mish"}, "hidden_act must be one of"),
    ],
)
def test_a_tower_that_is_described_wrongly_leaves_the_text_model(change, message, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny_towers.save(TOWERS["qwen3_5_moe"], tmp_path))
    tiny_models.edit_json(
        tmp_path / "config.json", vision_config=json.loads(config.vision_config.to_json_string(False)) | change
    )
    with pytest.warns(UserWarning, match=message):
        model = ktiree.load(tmp_path)
    assert model.generate("Hi", max_tokens=3, min_tokens=3)
    with pytest.raises(ktiree.ArgumentError, match="this model reads only text"):
        model.chat(CHAT)
