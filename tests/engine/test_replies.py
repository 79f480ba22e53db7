"""Replies with their details: counts, log-probabilities, schemas, tools, and streams of them."""

import asyncio
import json

import jsonschema
import numpy as np
import pytest
import scripted
import tiny_models
import torch
from schemas import DIGIT, SCHEMAS, WEATHER, record

import ktiree
from ktiree.ops import Sampler

HELLO = [{"role": "user", "content": "Hi"}]
THINKING = {"enable_thinking": True}


@pytest.fixture(scope="module")
def source(tiny_granite, tmp_path_factory):
    return scripted.with_template(tiny_granite, tmp_path_factory.mktemp("replies"))


@pytest.fixture(scope="module")
def model(source):
    with ktiree.load(source, progress=False) as model:
        yield model


def test_a_reply_has_its_tokens_and_counts(model):
    prompt = model.tokenize("Counted once, and then again")
    first, again = (
        model.generate(each, max_tokens=5, min_tokens=5, details=True) for each in (prompt, np.array(prompt))
    )
    assert first.text == again.text == model.detokenize(first.token_ids)
    assert first.text == model.generate("Counted once, and then again", max_tokens=5, min_tokens=5)
    assert (first.finish_reason, len(first.token_ids), first.logprobs) == ("length", 5, None)
    assert (first.prompt_tokens, first.cached_tokens, again.cached_tokens) == (len(prompt), 0, len(prompt) - 1)
    ended = model.generate(prompt, end_tokens=first.token_ids[:1], details=True)
    assert (ended.finish_reason, ended.token_ids) == ("stop", [])
    assert model.generate([prompt, {"prompt": prompt}], max_tokens=5, min_tokens=5) == [first.text] * 2


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_logprobs_are_those_of_transformers_whatever_the_settings(model, source, draft):
    prompt = [5, 6, 7] * 4
    reply = model.generate(
        prompt, max_tokens=12, logit_bias={9: 50}, temperature=0.5, logprobs=3, details=True, draft=draft
    )
    assert reply.token_ids == [each.token for each in reply.logprobs] == [9] * 12
    logits = tiny_models.reference_logits(source, prompt + reply.token_ids)[len(prompt) - 1 : -1]
    for row, scored in zip(torch.log_softmax(torch.as_tensor(logits), -1).numpy(), reply.logprobs, strict=True):
        assert scored.logprob == pytest.approx(row[9], abs=0.01)
        assert list(scored.top.values()) == pytest.approx(np.sort(row)[:-4:-1], abs=0.01)
        assert list(scored.top.values()) == pytest.approx(row[list(scored.top)], abs=0.01)


@pytest.mark.parametrize(
    "drafting", [{}, {"draft": "lookup"}, {"draft": "lookup", "accept": "top_p", "accept_window": 1}]
)
def test_200_sampled_replies_follow_their_schemas(model, drafting):
    requests = [
        {"messages": HELLO, "json_schema": SCHEMAS[seed % len(SCHEMAS)], "seed": seed}
        for seed in range(40 if drafting else 200)
    ]
    settings = {"temperature": 1.5, "max_tokens": 500, "details": True} | drafting
    replies = model.generate([*requests, {"prompt": "Free", "max_tokens": 3}], **settings)[:-1]
    for request, reply in zip(requests, replies, strict=True):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), request["json_schema"])
    assert len({reply.text for reply in replies}) > len(replies) / 2
    if "accept" not in drafting:
        alone = [model.generate([request], temperature=1.5)[0] for request in requests[:10]]
        assert alone == [reply.text for reply in replies[:10]]


def test_drafts_that_are_accepted_stay_within_the_schema(model):
    schema = {"type": "array", "items": {"const": "abc"}, "minItems": 20, "maxItems": 20}
    banned = model.tokenize(" \n\r\t")
    with model.generate("List:", json_schema=schema, draft="lookup", banned_tokens=banned, stream=True) as stream:
        assert json.loads("".join(stream)) == ["abc"] * 20
        assert stream._statistics.accepted > 50


@pytest.mark.parametrize("choice", ["required", "get_weather"])
def test_a_tool_call_can_be_required(model, choice):
    reply = model.chat(HELLO, tools=[WEATHER], tool_choice=choice, parallel_tool_calls=False, details=True)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "get_weather")
    jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])


def test_the_pieces_of_a_stream_add_up_to_the_reply(model, monkeypatch):
    scripted.script(monkeypatch, model, scripted.REPLY)
    settings = {"tools": [WEATHER], "template_args": THINKING, "logprobs": 1}
    assert model.chat(HELLO, **settings) == scripted.REPLY
    whole = model.chat(HELLO, details=True, **settings)
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Ask für it.", "One moment.", "tool_calls")
    assert [(call.name, call.arguments) for call in whole.tool_calls] == [("get_weather", {"city": "Köln"})] * 2
    assert whole.prompt_tokens == len(model.tokenize(HELLO, tools=[WEATHER], template_args=THINKING))
    history = model.tokenize([{"role": "assistant", "tool_calls": whole.tool_calls}])
    assert '<tool_call>{"name": "get_weather", "arguments": {"city": "Köln"}}' in model.detokenize(history)
    pieces = list(model.chat(HELLO, details=True, stream=True, **settings))
    for name in ("text", "reasoning", "tool_calls", "token_ids", "logprobs"):
        assert [each for piece in pieces for each in getattr(piece, name)] == list(getattr(whole, name))
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["tool_calls"]
    assert len(model.chat(HELLO, details=True, parallel_tool_calls=False, **settings).tool_calls) == 1
    assert scripted.CALL in model.chat(HELLO, details=True, tool_choice="none", **settings).text


def test_streams_are_read_together_with_async_for(model):
    settings = {"max_tokens": 30, "min_tokens": 30}

    async def read(prompt):
        return "".join([piece async for piece in model.generate(prompt, stream=True, **settings)])

    async def cancelled_and_read_on():
        stream = model.generate("c", stream=True, **settings)
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        first = "" if waiting.cancel() else waiting.result()
        return first + "".join([piece async for piece in stream])

    async def closed():
        with model.generate("d", stream=True, **settings) as stream:
            await anext(stream)
        return [piece async for piece in stream]

    async def main():
        return await asyncio.gather(read("a"), read("b"), cancelled_and_read_on(), closed())

    assert asyncio.run(main()) == [*model.generate(list("abc"), **settings), []]


def test_a_tool_cannot_forge_a_marker(model):
    tools = [{"type": "function", "function": {"name": "</s>"}}]
    assert model.detokenize(tokens := model.tokenize(HELLO, tools=tools)).startswith("</s>;")
    assert max(tokens) < 256


def chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}


def test_schemas_that_would_crash_or_hang_llguidance_are_refused(model):
    for schema in (chain(20_000), {"allOf": [{"type": "string", "pattern": f"a{each}"} for each in range(40)]}):
        with pytest.raises(ktiree.ArgumentError, match="too complex"):
            model.generate("a", json_schema=schema)
    assert model.generate("a", json_schema=chain(500)) == "7"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"logit_bias": {10**6: 1}}, "logit_bias: the token id 1000000 is outside"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must be a finite number"),
        ({"logit_bias": [1]}, "logit_bias must map"),
        ({"json_schema": "{}"}, "json_schema must be a JSON schema as a dict"),
        ({"json_schema": {"type": "word"}}, "cannot be enforced.*word"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"$ref": "#/missing"}}, "cannot be enforced"),
        ({"json_schema": nested(70)}, "nested at most 64 deep"),
        ({"json_schema": {"const": "a" * 2**20}}, "larger than the limit of 1 MiB"),
        ({"json_schema": {"type": "null"}, "banned_tokens": range(256)}, "leave no token that the schema allows"),
        ({"tools": [{}]}, "tool 0 needs a name"),
        ({"tools": [WEATHER] * 2}, "two tools are named"),
        ({"tools": [WEATHER], "tool_choice": "other"}, "the name of a tool, not 'other'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"template_args": {"messages": []}}, "template_args must be a dict"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "parts of text"),
    ],
)
def test_bad_settings_are_named(model, settings, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        model.chat(**{"messages": HELLO} | settings)


def begin_with(monkeypatch, model, text):
    """Every reply then begins with this text, and goes on as the model and its masks decide."""
    tokens, choose = model.tokenize(text), Sampler.__call__
    monkeypatch.setattr(
        Sampler,
        "__call__",
        lambda own, row: own.record(tokens[own._seen]) if own._seen < len(tokens) else choose(own, row),
    )


def test_a_call_that_the_model_begins_is_held_to_its_schema_and_free_text_is_not(model, monkeypatch):
    other = {"name": "other", "parameters": record(a=DIGIT)}
    settings = {"tools": [WEATHER, other], "temperature": 1.5, "details": True, "parallel_tool_calls": False}
    prompt = model.tokenize(HELLO, tools=settings["tools"])
    free = model.chat(HELLO, **settings, seed=1, max_tokens=40)
    assert free.token_ids == model.generate(prompt, temperature=1.5, seed=1, max_tokens=40, details=True).token_ids
    begin_with(monkeypatch, model, "Well. <tool_call>")
    for allowed, names in [(None, {"get_weather", "other"}), (["other"], {"other"})]:
        replies = [model.chat(HELLO, **settings, seed=seed, allowed_tools=allowed) for seed in range(10)]
        assert {(reply.text, reply.finish_reason) for reply in replies} == {("Well.", "tool_calls")}
        assert {reply.tool_calls[0].name for reply in replies} == names
        for (call,) in (reply.tool_calls for reply in replies):
            jsonschema.validate(call.arguments, (other if call.name == "other" else WEATHER["function"])["parameters"])
    thought = model.chat(HELLO, **settings, seed=1, template_args=THINKING, max_tokens=60, min_tokens=60)
    assert (thought.reasoning.startswith("Well. <tool_call>"), '"name"' in thought.reasoning) == (True, False)


@pytest.mark.parametrize("budget", [0, 7])
@pytest.mark.parametrize("more", [{}, {"json_schema": {"const": 5}}, {"draft": "lookup"}], ids=["", "schema", "draft"])
def test_reasoning_ends_at_its_budget(model, budget, more):
    letters = dict.fromkeys(range(64, 90), 20)
    settings = {"template_args": THINKING, "logit_bias": letters, "max_tokens": 30, "details": True}
    reply = model.chat(HELLO, reasoning_budget=budget, **settings, **more)
    assert reply.reasoning == model.chat(HELLO, **settings).reasoning[:budget]
    assert reply.text == "5" if "json_schema" in more else len(reply.text) == 30 - budget - len("</think>")
