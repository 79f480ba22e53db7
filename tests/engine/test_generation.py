import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer

import ktiree
from ktiree.engine.model import batch_of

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
    expected = tokenizer.decode(tokens[4:], skip_special_tokens=False)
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


def test_the_makers_penalty_and_min_p_are_followed(folder, model):
    tiny_models.edit_json(folder / "generation_config.json", repetition_penalty=5.0, min_p=0.7, do_sample=False)
    penalized = model.generate("a", max_tokens=20, repetition_penalty=5)
    assert ktiree.load(folder).generate("a", max_tokens=20) == penalized != model.generate("a", max_tokens=20)
    tiny_models.edit_json(folder / "generation_config.json", do_sample=True, repetition_penalty=None)
    text = ktiree.load(folder).generate("a", **SAMPLED)
    assert text == model.generate("a", max_tokens=30, seed=5, min_p=0.7) != model.generate("a", **SAMPLED)


def test_tokenize_and_detokenize(model, tiny_granite):
    tokenizer = Tokenizer.from_file(str(tiny_granite / "tokenizer.json"))
    assert model.tokenize("é</s>") == tokenizer.encode("é</s>").ids
    assert model.tokenize("") == []
    assert len(model.tokenize("a" * 1000)) == 1000  # Beyond the context.
    assert model.detokenize(np.array(model.tokenize(HELLO))) == "[user]Hi</s>[assistant]"
    assert model.detokenize([]) == ""


def only(token):
    return {"banned_tokens": set(range(259)) - {token}, "max_tokens": 3}


def test_special_tokens_reach_the_reply_and_its_stop_strings(model):
    assert model.generate("a", **only(256)) == "<s><s><s>"
    assert model.generate("a", stop="><", **only(256)) == "<s"
    assert model.generate("a", **only(257)) == ""  # The end token is no part of a reply.


def test_a_reply_that_ends_within_a_character_keeps_its_bytes(model):
    assert model.generate("a", **only(model.tokenize("é")[0])) == "\N{REPLACEMENT CHARACTER}" * 3


def test_logits_that_are_not_finite_fail_their_request_alone(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    embedding, values = tensors["model.embed_tokens.weight"], tensors["model.layers.0.self_attn.v_proj.weight"]
    embedding[:, 0], embedding[2, 0], values[5, 0] = 0, 50, 1e5  # Only "#" overflows the cache.
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    model, settings = ktiree.load(folder), {"max_tokens": 5, "banned_tokens": [2]}
    clean = model.generate("some text", **settings)
    error, text = model.generate(["some text # and more", "some text"], return_errors=True, **settings)
    assert re.search("position 19 are NaN or infinite.*overflowed the f16", str(error))
    assert text == clean
    with pytest.raises(ktiree.Error, match="position 2 are NaN"):
        model.logits(model.tokenize("ab#cd"))
    with pytest.raises(ktiree.Error, match="NaN or infinite"):
        model.generate("#", top_k=5, top_p=0.5)


def test_a_batch_lets_go_of_what_has_been_read(model):
    with batch_of(model._parts, ["a", "b", "c"], {"max_tokens": 2}, return_errors=False) as batch:
        jobs = [weakref.ref(job) for _, job in batch.in_order()]
        model._parts.engine.call(lambda scheduler: None)  # Its last step is over.
        assert [job() for job in jobs] == [None] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(b"bytes"), "must be a string"),
        (lambda model: model.generate("\ud800"), "not valid Unicode"),
        (lambda model: model.generate(["a"], stream=True), "one prompt"),
        (lambda model: model.generate("a" * 701, stream=True), "context holds 700"),
        (lambda model: model.generate("a" * 10**6), "more tokens than the 700"),
        (lambda model: model.generate("a " * 20_000_000), "limit of 8 MiB"),
        (lambda model: model.chat([{"role": "user", "content": "a " * 20_000_000}]), "limit of 8 MiB"),
        (lambda model: model.detokenize([259]), "outside the model's vocabulary"),
        (lambda model: model.generate("a", max_tokens=-1, stream=True), "max_tokens"),
        (lambda model: model.generate("a", temperature="hot"), "temperature"),
        (lambda model: model.chat("Hi"), "messages must be a list"),
        (lambda model: model.chat([]), "messages must be a list"),
        (lambda model: model.chat([{"role": "user"}]), "messages must be a list"),
        (lambda model: model.chat([{"role": "ghost", "content": ""}]), "refuses these messages: no ghosts"),
    ],
)
def test_bad_arguments(model, call, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        call(model)


def test_a_model_without_template_or_tokenizer(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(ktiree.CheckpointError, match="no chat template"):
        ktiree.load(folder).chat(HELLO)
    (folder / "tokenizer.json").unlink()
    model = ktiree.load(folder)
    assert model.logits([1]).shape == (1, 259)
    with pytest.raises(ktiree.CheckpointError, match=r"no tokenizer\.json"):
        model.generate("a")


def test_the_repetition_penalty_gives_the_text_of_transformers(tiny_granite):
    prompt = tiny_models.TOKENS[:200]
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_granite, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=3.0, do_sample=False)
    model = ktiree.load(tiny_granite)
    reply = model.generate(prompt, max_tokens=12, repetition_penalty=3, details=True)
    assert (
        reply.token_ids == expected[0, 200:].tolist() != model.generate(prompt, max_tokens=12, details=True).token_ids
    )
