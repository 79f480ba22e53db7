"""Lists of prompts, their settings, and `ktiree run --batch`."""

import json

import numpy as np
import pytest
from commands import mistake, run

import ktiree

_random = np.random.default_rng(0)
PROMPTS = [
    "Once upon a time, " * int(_random.integers(3)) * 3 + "".join(_random.choice(list("abc def"), size))
    for size in _random.integers(1, 140, 32)
]
SAMPLED = {"max_tokens": 30, "temperature": 1.0, "seed": 5}


@pytest.fixture(scope="module")
def model(tiny_granite):
    return ktiree.load(tiny_granite)


@pytest.mark.parametrize("options", [{}, {"sparse_tokens": 256, "anchor": "dynamic"}], ids=["dense", "sparse"])
@pytest.mark.exhaustive(when=lambda options: options)
def test_a_batch_gives_the_text_of_each_prompt_alone(tiny_granite, options):
    settings = {"max_tokens": 100, "end_tokens": [], "repetition_penalty": 3}
    alone = [ktiree.load(tiny_granite, **options).generate(prompt, **settings) for prompt in PROMPTS]
    assert len(set(alone)) > 24
    for context in (None, 448):
        model = ktiree.load(tiny_granite, cache_tokens=context, **options)
        assert model.generate(PROMPTS, **settings) == alone
        assert context is None or model._parts.engine._scheduler.preemptions > 3


def test_on_shards(tiny_granite):
    model = ktiree.load(tiny_granite, runtime=ktiree.Runtime(shards=2))
    assert model.generate(PROMPTS[:6], **SAMPLED) == [model.generate(prompt, **SAMPLED) for prompt in PROMPTS[:6]]


def test_requests_have_their_own_settings_and_one_can_be_refused(model):
    chat = [{"role": "user", "content": "Hi"}]
    requests = [
        "a",
        {"prompt": "a", "seed": 6, "max_tokens": 9},
        "a" * 701,
        {"messages": chat},
        {"prompt": "", "tpo_k": 1},
        {},
    ]
    plain, own, long, reply, misspelt, empty = model.generate(requests, return_errors=True, **SAMPLED)
    assert [plain, own] == [model.generate("a", **SAMPLED | each) for each in ({}, {"seed": 6, "max_tokens": 9})]
    assert reply == model.chat(chat, **SAMPLED)
    for error, message in [(long, "context holds 700"), (misspelt, "no setting 'tpo_k'"), (empty, 'either a "prompt"')]:
        assert isinstance(error, ktiree.ArgumentError)
        assert message in str(error)
    with pytest.raises(ktiree.ArgumentError, match="prompt 2: there are 701 tokens"):
        model.generate(requests)
    assert model.generate([]) == []


def test_an_earlier_prompt_is_not_recomputed(model):
    model.generate(["y" * 200, "z" * 200], max_tokens=3)
    list(again := model.generate("y" * 200, max_tokens=3, stream=True))
    assert again._statistics.prefilled == 1


def test_stop_strings(model):
    letters = {"banned_tokens": [token for token in range(259) if not 64 <= token < 70], "max_tokens": 60}
    text = model.generate("a", **SAMPLED | letters)
    assert (len(text), set(text) - set("abcdef")) == (60, set())
    for stop in [text[20:24], [text[40:45], text[30:33], "z"], text[-2:] + "z", text[:1]]:
        ends = [text.find(each) for each in ([stop] if isinstance(stop, str) else stop) if each in text]
        stream = model.generate("a", stop=stop, stream=True, **SAMPLED | letters)
        assert "".join(stream) == text[: min(ends, default=60)]
        assert stream._statistics.ended == bool(ends)
        assert stream._statistics.decoded <= min(ends, default=60) + 4


def test_end_tokens_and_the_minimum_length(model):
    settings = SAMPLED | {
        "banned_tokens": [token for token in range(259) if not 64 <= token < 90],
        "end_tokens": range(65, 90),
    }
    assert model.generate("a", **settings) == ""
    assert model.generate("a", min_tokens=7, **settings) == "a" * 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": ""}, "none empty"),
        ({"stop": 3}, "stop must be a string"),
        ({"banned_tokens": [259]}, "banned_tokens: the token id 259"),
        ({"banned_tokens": range(259)}, "leave no token"),
        ({"end_tokens": "</s>"}, "end_tokens must hold integers"),
        ({"repetition_penalty": 0}, "repetition_penalty must be from"),
    ],
)
def test_bad_settings(model, settings, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        model.generate("a", stream=True, **settings)


def test_a_file_of_prompts(model, tiny_granite, tmp_path):
    lines = [
        '"Hi \u2028 é"',
        "",
        '{"id": "own", "prompt": "a", "temperature": 1, "seed": 2}',
        json.dumps("a" * 701),
        '"b"',
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    status, out, err = run("run", tiny_granite, "--batch", file, "--max-tokens", 9)
    answers = [json.loads(line) for line in out.splitlines()]
    assert (status, [each["id"] for each in answers], "3 answered, 1 refused" in err) == (1, [1, "own", 4, 5], True)
    assert "context holds 700" in answers.pop(2)["error"]
    for answer, (prompt, own) in zip(
        answers, [("Hi \u2028 é", {}), ("a", {"temperature": 1, "seed": 2}), ("b", {})], strict=True
    ):
        assert answer["text"] == model.chat([{"role": "user", "content": prompt}], max_tokens=9, **own)

    file.write_text('"a"\n')
    status, out, _ = run("run", tiny_granite, "--batch", file, "--max-tokens", 9, "--raw", "--draft", "lookup")
    assert (status, json.loads(out)) == (0, {"id": 1, "text": model.generate("a", max_tokens=9), "finish": "length"})
    for content, message in [
        ('"a"\nplain text', "line 2 of"),
        ("[1]", "must be a string, or an object"),
        ("\n", "no requests"),
    ]:
        file.write_text(content)
        assert message in mistake("run", tiny_granite, "--batch", file)
