from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ktiree
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.text.codec import TextCodec

SAMPLED = {"max_tokens": 30, "temperature": 1.0, "seed": 5}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tiny_granite):
    return ktiree.load(tiny_granite)


def test_greedy_text_is_that_of_transformers(tmp_path):
    tiny_models.save("llama", tmp_path, seed=1)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokens = tokenizer.encode("Once").ids
    for _ in range(12):
        tokens.append(int(tiny_models.reference_logits(tmp_path, tokens)[-1].argmax()))
    expected = tokenizer.decode(tokens[4:]).rstrip("\N{REPLACEMENT CHARACTER}")
    assert len(set(expected)) > 3
    assert ktiree.load(tmp_path).generate("Once", max_tokens=12) == expected


def test_streams_lists_and_threads_agree(model):
    prompts = ["a", "a longer prompt", "a longer one", ""]
    alone = [model.generate(prompt, **SAMPLED) for prompt in prompts]
    assert len(set(alone)) > 1
    assert model.generate(prompts, **SAMPLED) == alone
    assert ["".join(model.generate(prompt, stream=True, **SAMPLED)) for prompt in prompts] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **SAMPLED), prompts)) == alone
    assert model.generate("a", **SAMPLED | {"seed": 6}) != alone[0]
    assert model.generate("a", max_tokens=0) == ""


def test_chat_goes_through_the_template(model):
    assert model.chat(HELLO, **SAMPLED) == model.generate("[user]Hi</s>[assistant]", **SAMPLED)


def test_a_repeated_prefix_is_not_recomputed(model):
    first = model.generate("x" * 200 + "a", **SAMPLED)
    model.generate("x" * 200 + "b", **SAMPLED)
    again = model.generate("x" * 200 + "a", stream=True, **SAMPLED)
    assert "".join(again) == first
    assert again._statistics.prefilled == 1


def test_the_context_ends_generation_and_a_paused_stream_gives_way(tiny_granite):
    model = ktiree.load(tiny_granite, context=64)
    paused, dropped = (model.generate("a", stream=True, **SAMPLED) for _ in range(2))
    begun = next(paused) + next(dropped)[:0]
    del dropped
    model.generate("b")
    assert begun + "".join(paused) == model.generate("a", **SAMPLED)
    assert not model._parts.engine.call(lambda scheduler: list(scheduler.requests))
    stream = model.generate("b" * 60, stream=True)
    list(stream)
    assert (stream._statistics.decoded, stream._statistics.ended) == (4, False)


def test_the_generation_config_is_followed(folder, model):
    suggested = {"temperature": 1.5, "top_k": 20}
    tiny_models.edit_json(folder / "generation_config.json", do_sample=True, **suggested)
    sampling = ktiree.load(folder)
    assert sampling.generate("a", max_tokens=20, seed=1) == model.generate("a", max_tokens=20, seed=1, **suggested)
    assert sampling.generate("a", max_tokens=20, temperature=0) == model.generate("a", max_tokens=20)
    tiny_models.edit_json(folder / "generation_config.json", eos_token_id=list(range(259)))
    assert ktiree.load(folder).generate("a") == ""


def decoded(text, tokens, after=()):
    return filter(None, map(text.streaming_decoder(after).read, tokens))


def test_streaming_never_splits_a_character(tiny_granite):
    text = TextCodec(read_vocabulary(tiny_granite))
    tokens = text.encode_prompt("é日本🙂!")
    assert len(tokens) == 13
    assert list(decoded(text, tokens)) == list("é日本🙂!")
    assert list(decoded(text, tokens[:-2])) == list("é日本")


def test_a_sentencepiece_tokenizer_keeps_spaces_and_survives_stray_bytes(folder):
    vocabulary = {"▁one": 0, "▁two": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = TextCodec(read_vocabulary(folder))
    assert "".join(decoded(text, [1], after=[0])) == " two"
    assert "".join(decoded(text, [0, 2, 3, 3, 1, 0])) == "oneé\N{REPLACEMENT CHARACTER} two one"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(b"bytes"), "must be a string"),
        (lambda model: model.generate("\ud800"), "not valid Unicode"),
        (lambda model: model.generate(["a"], stream=True), "one prompt"),
        (lambda model: model.generate("a" * 701, stream=True), "context holds 700"),
        (lambda model: model.generate("a", max_tokens=-1, stream=True), "max_tokens"),
        (lambda model: model.generate("a", temperature="hot"), "temperature"),
        (lambda model: model.chat("Hi"), "messages must be a list"),
        (lambda model: model.chat([]), "messages must be a list"),
        (lambda model: model.chat([{"role": "user"}]), "messages must be a list"),
        (lambda model: model.chat([{"role": "tool", "content": ""}]), "refuses these messages: no tools"),
    ],
)
def test_bad_arguments(model, call, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        call(model)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "not valid Jinja"),
    ],
)
def test_chat_templates_run_in_a_sandbox(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ktiree.CheckpointError, match=message):
        TextCodec(read_vocabulary(folder)).encode_chat(HELLO)


def test_a_model_without_template_or_tokenizer(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(ktiree.CheckpointError, match="no chat template"):
        ktiree.load(folder).chat(HELLO)
    (folder / "tokenizer.json").unlink()
    model = ktiree.load(folder)
    assert model.logits([1]).shape == (1, 259)
    with pytest.raises(ktiree.CheckpointError, match=r"no tokenizer\.json"):
        model.generate("a")
