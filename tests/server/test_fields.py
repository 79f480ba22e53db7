"""Each field of vLLM and llama-server that changes an answer is honoured, or refused by name."""

import json
import re

import httpx
import pytest
import servers
import tiny_models

import ktiree

HELLO = [{"role": "user", "content": "Hi"}]
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
PROMPTS = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO},
}
COLOUR = {"enum": ["red", "green"]}


def post(url, path, **fields):
    return httpx.post(url + path, json=PROMPTS[path] | {"max_tokens": 12, "temperature": 0} | fields, timeout=60)


def text_of(url, path, **fields):
    answer = post(url, path, **fields)
    assert answer.status_code == 200, answer.text
    body = answer.json()
    if path == RESPONSES:
        return body["output"][0]["content"][0]["text"]
    if path == MESSAGES:
        return body["content"][0]["text"]
    return body["choices"][0]["text"] if path == TEXT else body["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= "a" digit{3}\ndigit ::= [0-9]'}, r"a\d{3}"),
        ({"guided_grammar": 'start: "b" /[x-z]{2}/'}, "b[x-z]{2}"),
        ({"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}}, "yes|no"),
        ({"guided_regex": r"\d/\d\n[a-c]"}, r"\d/\d\n[a-c]"),
        ({"structured_outputs": {"regex": "a|bc", "json": None}}, "a|bc"),
        ({"guided_choice": ["a.b (c)", "[d]/e"]}, r"a\.b \(c\)|\[d\]/e"),
        ({"structured_outputs": {"choice": ["1+1 <a>"]}}, r"1\+1 <a>"),
        ({"json_schema": COLOUR}, '"(red|green)"'),
        ({"guided_json": json.dumps(COLOUR)}, '"(red|green)"'),
        ({"structured_outputs": {"json": COLOUR}}, '"(red|green)"'),
        ({"response_format": {"type": "json_object", "schema": COLOUR}}, '"(red|green)"'),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
        ({"allowed_token_ids": [32, 33], "n_predict": 5, "max_tokens": None}, "[AB]{5}"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_reply_is_held_to_what_any_field_asks(url, fields, pattern):
    for path in PROMPTS:
        assert re.fullmatch(pattern, text_of(url, path, **fields)), path


def test_stops_and_penalties(url, model):
    letters = {"logit_bias": dict.fromkeys(map(str, range(32, 58)), 30), "temperature": 1, "seed": 1}
    whole = text_of(url, TEXT, **letters)
    first_new = next(at for at in range(3, 12) if whole[at] not in whole[:at])
    before, last = whole[:first_new], whole[first_new]
    assert text_of(url, TEXT, **letters, stop_token_ids=model.tokenize(last)) == before
    assert text_of(url, TEXT, **letters, stop=last, include_stop_str_in_output=True) == before + last
    penalized = model.generate("Hi", max_tokens=12, repetition_penalty=9)
    assert text_of(url, TEXT, repeat_penalty=9) == penalized != text_of(url, TEXT)
    assert text_of(url, TEXT, repeat_penalty=9, repeat_last_n=0) == text_of(url, TEXT)


@pytest.mark.parametrize(
    ("field", "value", "ending"),
    [("continue_final_message", True, "assistant:Well"), ("add_generation_prompt", False, "assistant:Well;")],
)
def test_the_end_of_the_prompt(url, model, field, value, ending):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Well"}], field: value}
    assert model.detokenize(httpx.post(f"{url}/tokenize", json=body).json()["tokens"]) == "user:Hi;" + ending
    assert text_of(url, CHAT, **body) == model.generate("user:Hi;" + ending, max_tokens=12)


def test_a_failed_call_is_shown_as_one(url, model):
    def counted(is_error):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "No.", "is_error": is_error}
        body = {"messages": [*HELLO, call, {"role": "user", "content": [result]}]}
        return httpx.post(f"{url}{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    assert counted(True) - counted(False) == len("Error: ")


REFUSED = {
    **{"lora": [{"id": 0, "scale": 1}], "mirostat": 2, "typical_p": 0.9, "dry_multiplier": 0.8, "top_n_sigma": 1},
    **{"xtc_probability": 0.5, "dynatemp_range": 0.5, "samplers": ["top_k"], "n_probs": 2, "grammar_lazy": True},
    **{"use_beam_search": True, "best_of": 3, "truncate_prompt_tokens": 1, "bad_words": ["a"], "prompt_logprobs": 0},
    **{"chat_template": "a", "documents": [{"text": "a"}], "skip_special_tokens": True, "vllm_xargs": {"a": 1}},
    **{"structured_outputs": {"whitespace_pattern": " "}, "repeat_last_n": 64, "reasoning_format": "none"},
}
NEUTRAL = {
    **{"lora": [], "mirostat": 0, "typical_p": 1.0, "dry_multiplier": 0.0, "top_n_sigma": -1, "n_probs": 0},
    **{"grammar": "", "best_of": 1, "repeat_last_n": 64, "skip_special_tokens": False, "user": "a", "n": 1},
}


@pytest.mark.parametrize("path", PROMPTS)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_is_neutral(url, path):
    for name, value in REFUSED.items():
        answer = post(url, path, **{name: value}, presence_penalty=1)
        assert (answer.status_code, answer.json()["error"]["message"][: len(name)]) == (400, name)
    assert text_of(url, path, **NEUTRAL) == text_of(url, path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grammar": "root ::= missing"}, "neither GBNF nor Lark"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"guided_regex": "a", "json_schema": COLOUR}, "several schemas"),
        ({"allowed_token_ids": [10**6]}, "outside the model's vocabulary"),
        ({"prompt": "a" * 500, "echo": True, "logprobs": 20, "n": 128}, "the limit is 1,048,576"),
    ],
)
def test_mistakes_in_those_fields(url, fields, message):
    answer = post(url, TEXT, **fields)
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("config", "in_python", "served"),
    [
        ({}, {"temperature": 0}, {"temperature": 1}),
        ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 0.7, "top_p": 0.9}, None),
        ({"top_k": 5}, {"temperature": 1, "top_k": 5}, None),
        ({"temperature": 0.7, "do_sample": False}, {"temperature": 0}, None),
    ],
)
def test_the_makers_settings_hold_unless_do_sample_is_false(tiny_granite, folder, config, in_python, served):
    (folder / "generation_config.json").write_text(json.dumps(config))
    plain, suggesting = (ktiree.load(each, progress=False) for each in (tiny_granite, folder))
    settings = {"max_tokens": 12, "seed": 3}
    assert suggesting.generate("Hi", **settings) == plain.generate("Hi", **settings, **in_python)
    with servers.in_thread(suggesting) as url:
        expected = plain.generate("Hi", **settings, **served or in_python)
        assert text_of(url, TEXT, **settings, temperature=None) == expected


@pytest.mark.parametrize("config", [{"temperature": "hot"}, {"top_p": 7}, {"do_sample": "no"}])
def test_a_suggestion_that_cannot_be_read_is_an_error(folder, config):
    tiny_models.edit_json(folder / "generation_config.json", **config)
    with pytest.raises(ktiree.CheckpointError, match=next(iter(config))):
        ktiree.load(folder, progress=False).generate("Hi")
