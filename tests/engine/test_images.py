"""Chats with images in the engine: what is cached, what waits, and what is refused."""

import functools
import json
import subprocess
import sys

import pytest
import tiny_towers
from commands import mistake, run
from PIL import Image
from reference import assert_same_bits
from tiny_towers import CHAT, PLACEHOLDER, TOWERS, asking, file_of, picture

import ktiree
from ktiree.engine.tower_runner import TowerRunner
from ktiree.runtime.device import Device

HYBRID, WINDOWED, PLAIN = KINDS = ["qwen3_5_moe", "gemma4", "mistral3"]
SETTINGS = {"max_tokens": 6, "min_tokens": 6, "temperature": 0, "logprobs": 0, "details": True}
OPENING, QUESTION = "Look at this. " * 6, "What is in it? " * 9
CAT, DOG = (file_of(picture(120, 100, seed)) for seed in (2, 3))
RESULT = {"role": "tool", "content": asking("Taken.", CAT)["content"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny_towers.save(TOWERS[name], tmp_path_factory.mktemp(name)))


@pytest.fixture
def encoded(monkeypatch):
    """Lists the images that go through the tower."""
    seen, encode = [], TowerRunner.encode
    monkeypatch.setattr(TowerRunner, "encode", lambda own, tiles: seen.append(tiles) or encode(own, tiles))
    return seen


def about(image):
    return [asking(OPENING, image, QUESTION)]


def said(reply):
    return reply.token_ids, reply.logprobs


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.exhaustive(when=lambda name: name != "qwen3_5_moe")
def test_a_cached_prefix_matches_only_the_same_image(saved, name, encoded):
    model, expected = ktiree.load(saved(name)), ktiree.load(saved(name)).chat(about(DOG), **SETTINGS)
    assert said(model.chat(about(CAT), **SETTINGS)) != said(expected)
    assert model.tokenize(about(CAT)) == (tokens := model.tokenize(about(DOG)))
    other = model.chat(about(DOG), **SETTINGS)
    assert other.cached_tokens <= tokens.index(PLACEHOLDER)
    assert said(other) == said(expected)

    same_pixels = file_of(picture(120, 100, 3), "BMP")
    later = [*about(same_pixels), {"role": "assistant", "content": "A dog."}, asking("Sure?")]
    assert model.chat(later, **SETTINGS).cached_tokens > len(tokens) - len(QUESTION)
    assert not model.chat([asking("Another start", DOG)], **SETTINGS).cached_tokens
    assert len(encoded) == 3


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_saved_prompt_matches_only_the_same_image(saved, name, is_automatic, encoded, tmp_path):
    def reloaded():
        model = ktiree.load(saved(name), **options)
        if not is_automatic:
            model.load_prompt(tmp_path / "prompt")
        return model

    options = {"prompt_cache": tmp_path} if is_automatic else {}
    with ktiree.load(saved(name), **options) as model:
        model.chat(about(CAT), **SETTINGS)
        model.save_prompt(tmp_path / "prompt")
        start = model.tokenize(about(CAT)).index(PLACEHOLDER)
    with reloaded() as model:
        again = model.chat(about(CAT), **SETTINGS)
    assert (again.cached_tokens > start + 20, len(encoded)) == (True, 1)
    assert said(again) == said(ktiree.load(saved(name)).chat(about(CAT), **SETTINGS))
    with reloaded() as model:
        assert model.chat(about(DOG), **SETTINGS).cached_tokens <= start


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_in_a_small_cache_on_two_shards(saved, name):
    chats = [about(CAT), [asking(QUESTION)], about(DOG), CHAT, about(CAT)]
    settings = SETTINGS | {"max_tokens": 70, "min_tokens": 70}
    expected = [said(ktiree.load(saved(name)).chat(chat, **settings)) for chat in chats]
    model = ktiree.load(saved(name), context=448, cache_tokens=640, step_tokens=50, runtime=ktiree.Runtime(shards=2))
    assert list(map(said, model.generate([{"messages": chat} for chat in chats], **settings))) == expected


def test_other_requests_decode_between_the_towers_calls(saved, monkeypatch):
    model, calls, call = ktiree.load(saved(PLAIN)), [], Device.call
    monkeypatch.setattr("ktiree.engine.image_encoder.time.perf_counter", iter(range(10**9)).__next__)
    monkeypatch.setattr(
        Device, "call", lambda own, module, name, *rest: calls.append(name) or call(own, module, name, *rest)
    )
    list(model.generate(["Hi", {"messages": about(CAT)}], max_tokens=20, min_tokens=20))
    tower = calls[calls.index("embed_patches") : calls.index("merge_patches")]
    assert tower.count(calls[0]) >= 2


def test_a_failure_of_the_tower_ends_only_its_request(saved, monkeypatch):
    def fail(*_):
        raise ktiree.Error("out of memory")

    monkeypatch.setattr(TowerRunner, "_patches", fail)
    model = ktiree.load(saved(PLAIN))
    failed, other = model.generate([{"messages": about(CAT)}, "Hi"], return_errors=True, **SETTINGS)
    assert str(failed) == "out of memory"
    assert len(other.token_ids) == 6


def test_text_cannot_spell_an_images_place(saved):
    model = ktiree.load(saved(HYBRID))
    for role in ("system", "user", "assistant", "tool"):
        chat = [{"role": role, "content": "<|image_pad|>"}, *about(CAT)]
        assert model.tokenize(chat).count(PLACEHOLDER) == model.tokenize(about(CAT)).count(PLACEHOLDER)


def test_an_image_in_a_tools_result(saved):
    model = ktiree.load(saved(HYBRID))
    as_users = model.detokenize(model.tokenize([RESULT | {"role": "user"}]))
    assert model.detokenize(model.tokenize([RESULT])) == as_users.replace("[user]", "[tool]")


def test_a_text_model_refuses_a_users_image_and_notes_a_tools(tiny_granite):
    model = ktiree.load(tiny_granite)
    with pytest.raises(ktiree.ArgumentError, match="has an image, but this model reads only text"):
        model.chat(about(CAT))
    assert "[image left out: this model reads only text]" in model.detokenize(model.tokenize([RESULT]))


@pytest.mark.parametrize(
    ("chat", "error", "message"),
    [
        ([asking(CAT, CAT[:-200])], ktiree.ArgumentError, "image 2: the image is truncated"),
        ([asking(*[b"never decoded"] * 257)], ktiree.ArgumentError, "at most 256 images"),
        ([asking(*[CAT] * 30, b"never decoded")], ktiree.ArgumentError, "the images take more tokens than the 700"),
        ([asking(CAT) | {"role": "system"}], ktiree.ArgumentError, "only a user's message or a tool's result"),
        ([asking(None)], ktiree.ArgumentError, "not NoneType"),
        ([asking(Image.new("RGB", (0, 0)))], ktiree.ArgumentError, "0 by 0 pixels"),
    ],
)
def test_refusals(saved, chat, error, message):
    with pytest.raises(error, match=message):
        ktiree.load(saved(PLAIN)).chat(chat)


def test_text_alone_loads_neither_pillow_nor_the_tower(saved):
    script = (
        "import sys, ktiree; model = ktiree.load(sys.argv[1]); model.chat([{'role': 'user', 'content': 'Hi'}], "
        "max_tokens=1); assert 'PIL' not in sys.modules and not model._parts.engine.images.tower._compiled"
    )
    subprocess.run([sys.executable, "-c", script, saved(PLAIN)], check=True)


def test_a_bundle_sees_without_a_compiler(saved, tmp_path):
    bundle = tmp_path / "bundle"
    assert run("bundle", saved(PLAIN), "-o", bundle)[0] == 0
    assert json.loads(run("info", bundle, "--json")[1])["vision_tower_bytes"] > 0
    logits = [tiny_towers.prefilled_logits(ktiree.load(each)) for each in (bundle, saved(PLAIN))]
    assert_same_bits(*logits)

    (image := tmp_path / "cat.png").write_bytes(CAT)
    options = "Why?", "--image", image, "--image", image, "--max-tokens", 6, "--temperature", 0
    status, text, _ = run("run", bundle, *options, missing=["iree.compiler"])
    assert (status, text.strip()) == (
        0,
        ktiree.load(bundle).chat([asking(CAT, CAT, "Why?")], max_tokens=6, temperature=0).strip(),
    )
    assert "dog.png" in mistake("run", bundle, "Why?", "--image", tmp_path / "dog.png")
