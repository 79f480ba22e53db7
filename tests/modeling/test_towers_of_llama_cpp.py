"""The vision towers that transformers lacks, against llama.cpp."""

import dataclasses
import functools
import shutil

import llama_cpp_source
import llama_cpp_towers
import numpy as np
import published
import pytest
import tiny_models
import tiny_towers
import torch
from llama_cpp_towers import PICTURES, SIZES, chat
from near_ties import closest_reference
from paths import DATA
from PIL import Image
from published_configs import copy_as_published
from reference import assert_rows_close, assert_same_bits
from tiny_models import BOUND
from tiny_towers import PLACEHOLDER, REPLY

import ktiree
from ktiree.checkpoints.checkpoint import GgufCheckpoint
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.checkpoints.source import find_checkpoint
from ktiree.checkpoints.towers import find_tower

pytestmark = pytest.mark.filterwarnings("error:the model will take no images")

EXPECTED = np.load(DATA / "llama_cpp_towers.npz")
LOGITS_BOUND = 2 * BOUND  # llama.cpp rounds the pixels to f16, and the text model magnifies that.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: llama_cpp_towers.save(name, tmp_path_factory.mktemp(name) / "model"))


def converted(name, folder):
    """Returns a folder with the two files of llama.cpp's converter."""
    folder = copy_as_published("mimo_v2_flash", folder) if name == "mimo_v2" else folder
    if name == "mimo_v2":
        llama_cpp_towers.add_audio_encoder(folder)
    (both := folder.with_name("GGUF")).mkdir()
    llama_cpp_source.convert([folder])[0].rename(both / "model.gguf")
    llama_cpp_source.convert_towers([folder])[0].rename(both / "mmproj-F32.gguf")
    return both


def mimo_logits(folder, tokens, logits):
    """By transformers' text model, from llama.cpp's rows."""
    config = tiny_models.changed_config("mimo_v2_flash", {"vocab_size": tiny_towers.VOCABULARY})
    model = tiny_models.model_class(config).from_pretrained(folder, config=config)
    embeddings = model.get_input_embeddings()(ids := torch.tensor([tokens])).detach()
    embeddings[ids == PLACEHOLDER] = torch.tensor(np.vstack([EXPECTED["mimo_v2_0"], EXPECTED["mimo_v2_1"]]))
    return closest_reference(lambda _: model(inputs_embeds=embeddings), tokens, logits, LOGITS_BOUND)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["safetensors", "gguf", "generic"])
@pytest.mark.parametrize("name", PICTURES)
def test_two_images_by_prefill_and_decoding_in_any_chunks(saved, name, way, monkeypatch):
    monkeypatch.setattr(GgufCheckpoint, "vocabulary", lambda _: read_vocabulary(saved(name)))
    source = converted(name, saved(name)) if way == "gguf" else saved(name)
    runtime = ktiree.Runtime(target="generic") if way == "generic" else None
    load = functools.partial(ktiree.load, source, weights="f32", runtime=runtime)
    model, messages = load(), chat(name)
    for index, picture in enumerate(PICTURES[name]):
        assert_rows_close(tiny_towers.rows_of(model, picture), EXPECTED[f"{name}_{index}"], BOUND)
    tokens, logits = model.tokenize(messages), tiny_towers.prefilled_logits(model, REPLY, messages)
    prompt = logits[: len(tokens)]
    expected = mimo_logits(saved(name), tokens, prompt) if name == "mimo_v2" else EXPECTED[name].astype(float)
    assert_rows_close(prompt, expected, LOGITS_BOUND)

    monkeypatch.setattr("ktiree.engine.tower_runner._CHUNK_PATCHES", 7)
    for step_tokens in (1, 23):  # With the latter, a step begins in an image and ends in text.
        assert_same_bits(tiny_towers.prefilled_logits(load(step_tokens=step_tokens), REPLY, messages), logits)
        decoded = tiny_towers.decoded_logits(load(step_tokens=step_tokens), REPLY, messages)
        assert_same_bits(decoded, logits[-1 - len(REPLY) :])


def test_deepseeks_tokens_at_any_size(saved):
    tower = find_tower(find_checkpoint(saved("deepseek_v41"), progress=False)).description.tower
    texts = (tower.markers.spell(tower.resize.tiles(Image.new("RGB", size), tower.unit), tower.unit) for size in SIZES)
    assert [text.count(tower.markers.placeholder) for text in texts] == EXPECTED["deepseek_v41_tokens"].tolist()


@pytest.mark.exhaustive
def test_deepseek_without_its_routers_bias_for_images_reads_only_text(saved, tmp_path):
    folder = shutil.copytree(saved("deepseek_v41"), tmp_path / "model")
    published.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("layers.2.ffn.gate.bias_vl"))
    with pytest.warns(UserWarning, match=r"no images: .* no tensor layers\.2\.ffn\.gate\.bias_vl"):
        model = ktiree.load(folder)
    assert_same_bits(model.logits([1, 2, 3]), ktiree.load(saved("deepseek_v41")).logits([1, 2, 3]))
    with pytest.raises(ktiree.ArgumentError, match="this model reads only text"):
        model.chat(chat("deepseek_v41"))


@pytest.mark.exhaustive
def test_markers_that_do_not_fit_the_towers_rows_are_refused(saved):
    chats = (model := ktiree.load(saved("deepseek_v41")))._parts.chats
    chats.tower = dataclasses.replace(chats.tower, has_marker_rows=False)
    with pytest.raises(ktiree.CheckpointError, match="as one token"):
        model.chat(chat("deepseek_v41"))
