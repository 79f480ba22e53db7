"""Each API's requests and answers, through its official client, which checks their shapes."""

import json
import warnings

import anthropic
import httpx
import openai
import pytest
import scripted
import tiny_models
import torch
from schemas import WEATHER

from ktiree.ops.sampling import Sampler
from ktiree.server.history import for_template
from ktiree.text.codec import TextCodec
from ktiree.text.vocabulary import Vocabulary

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTION = WEATHER["function"]
OPENAI_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
CALLED = '<tool_call>{"name": "get_weather", "arguments": {"city": "Köln"}}'
# What the template must make of the scripted reply and its results, whichever API brings them back.
HISTORY = (
    f"get_weather;system:Be brief.;user:Hi;assistant:<think>Ask für it.</think>One moment.{CALLED * 2};"
    "tool:Dry.;tool:Wet.;assistant:<think></think>"
)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def complete(url):
    """The client's types have no place for the null that its API gives a prompt's first token."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0).completions.create


@pytest.fixture
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="-", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def last_prompt(model, monkeypatch):
    scripted.script(monkeypatch, model, scripted.REPLY)
    prompts, encode = [], TextCodec.encode_chat
    monkeypatch.setattr(TextCodec, "encode_chat", lambda *given: prompts.append(encode(*given)) or prompts[-1])
    return lambda: model.detokenize(prompts[-1])


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(client, last_prompt, streams):
    request = {"model": "any", "messages": HELLO, "tools": [WEATHER], "reasoning_effort": "high", "logprobs": True}
    if streams:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            answer = stream.get_final_completion()
    else:
        answer = client.chat.completions.create(**request)
    (choice,) = answer.choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "Ask für it.",
        "One moment.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"city": "Köln"}] * 2
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == scripted.REPLY
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        len(last_prompt()),
        len(scripted.REPLY.encode()),
    )
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(message.tool_calls, ["Dry.", "Wet."], strict=True)
    ]
    chat = [{"role": "developer", "content": "Be brief."}, *HELLO, message, *results]
    client.chat.completions.create(model="any", messages=chat, tools=[WEATHER], max_tokens=1)
    assert last_prompt() == HISTORY


@pytest.mark.parametrize("streams", [False, True])
def test_responses(client, last_prompt, streams):
    request = {"model": "any", "input": "Hi", "tools": [OPENAI_TOOL], "reasoning": {"effort": "high"}}
    if streams:
        with client.responses.stream(**request) as stream:
            events = list(stream)
            answer = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "One moment."
        assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
            item.id for item in answer.output
        ]
    else:
        answer = client.responses.create(**request)
    reasoning, _, *calls = answer.output
    assert (answer.status, reasoning.content[0].text, answer.output_text) == ("completed", "Ask für it.", "One moment.")
    assert answer.usage.output_tokens_details.reasoning_tokens == len("Ask für it.".encode())
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["Dry.", "Wet."], strict=True)
    ]
    cut = client.responses.create(
        model="any",
        instructions="Be brief.",
        input=[*HELLO, *answer.output, *results],
        tools=[OPENAI_TOOL],
        max_output_tokens=2,
        top_logprobs=2,
    )
    assert (last_prompt(), cut.status, cut.incomplete_details.reason) == (HISTORY, "incomplete", "max_output_tokens")
    assert [(each.token, len(each.top_logprobs)) for each in cut.output[0].content[0].logprobs] == [("A", 2), ("s", 2)]


@pytest.mark.parametrize("streams", [False, True])
def test_messages(claude, last_prompt, streams):
    request = {
        "model": "any",
        "max_tokens": 300,
        "messages": HELLO,
        "tools": [ANTHROPIC_TOOL],
        "thinking": {"type": "adaptive"},
    }
    if streams:
        with claude.messages.stream(**request) as stream:
            answer = stream.get_final_message()
    else:
        answer = claude.messages.create(**request)
    thinking, text, *calls = answer.content
    assert (thinking.thinking, text.text, answer.stop_reason) == ("Ask für it.", "One moment.", "tool_use")
    assert [call.input for call in calls] == [{"city": "Köln"}] * 2
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == len(last_prompt())
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ["Dry.", "Wet."], strict=True)
    ]
    chat = [*HELLO, {"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    request = {
        "model": "any",
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": chat,
        "tools": [ANTHROPIC_TOOL],
    }
    stopped = claude.messages.create(**request, max_tokens=99, stop_sequences=["für"])
    assert (last_prompt(), stopped.content[0].text) == (HISTORY, "Ask ")
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "für")
    assert claude.messages.count_tokens(**request).input_tokens == len(HISTORY.encode())
    claude.messages.create(model="any", max_tokens=1, messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    assert last_prompt() == "user:Hi;assistant:Well"


def test_completions_echo_the_logprobs_of_transformers(complete, model, tiny_granite):
    tokens = tiny_models.TOKENS[:530]  # More than one step's.
    answer = complete(model="any", prompt=[tokens, tokens[:3]], max_tokens=0, echo=True, logprobs=1, stream=False)
    rows = torch.log_softmax(torch.as_tensor(tiny_models.reference_logits(tiny_granite, tokens)), -1)
    expected = [rows[at, token].item() for at, token in enumerate(tokens[1:])]
    long, short = (choice.logprobs for choice in answer.choices)
    assert long.token_logprobs[1:] == pytest.approx(expected, abs=0.02)
    assert (short.token_logprobs, short.top_logprobs[0]) == ([None, *long.token_logprobs[1:3]], None)
    assert [max(top.values()) for top in long.top_logprobs[1:]] == pytest.approx(
        rows[:-1].max(-1).values.tolist(), abs=0.02
    )
    assert (answer.choices[0].text, answer.usage.total_tokens) == (model.detokenize(tokens), 533)


def test_completions_stream_each_choice(complete, model):
    request = {
        "model": "any",
        "prompt": ["aé", "b"],
        "n": 2,
        "seed": 4,
        "temperature": 1,
        "max_tokens": 20,
        "echo": True,
        "logprobs": 0,
    }
    whole, chunks = complete(**request), list(complete(**request, stream=True))
    expected = [
        each + model.generate(each, seed=seed, temperature=1, max_tokens=20) for each in ("aé", "b") for seed in (4, 5)
    ]
    assert [choice.text for choice in whole.choices] == expected
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [offset for each in own for offset in each.logprobs.text_offset] == choice.logprobs.text_offset
    first = whole.choices[0].logprobs
    assert (first.tokens[:3], first.text_offset[:4]) == (["a", r"bytes:\xc3", r"bytes:\xa9"], [0, 1, 1, 2])


def test_a_failure_within_a_stream_is_an_error_of_its_api(client, claude, monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="division by zero"):
        list(client.chat.completions.create(model="any", messages=HELLO, stream=True))
    with pytest.raises(openai.InternalServerError, match="division by zero"):
        client.chat.completions.create(model="any", messages=HELLO)
    with pytest.raises(anthropic.APIStatusError, match="division by zero"):
        list(claude.messages.create(model="any", max_tokens=5, messages=HELLO, stream=True))
    *_, last = client.responses.create(model="any", input="Hi", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "division by zero")


def test_the_other_routes(client, claude, url, model):
    assert [each.id for each in client.models.list()] == [each.id for each in claude.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == model._parts.engine.context
    assert httpx.get(f"{url}/health").json() == {"status": "ok"}
    assert httpx.post(f"{url}/tokenize", json={"prompt": "Hi"}).json()["tokens"] == model.tokenize("Hi")
    assert httpx.post(f"{url}/tokenize", json={"messages": HELLO}).json()["tokens"] == model.tokenize(HELLO)


@pytest.mark.parametrize(
    ("template", "id"), [("[ARGS]", "000000000"), ("<|tool_calls_section_begin|>", "functions.f:0"), ("", "call_7")]
)
def test_a_history_gets_the_ids_and_the_one_system_message_that_templates_demand(template, id):
    def call(id, arguments):
        return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f", "arguments": arguments}}]}

    instructions = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    messages = [*instructions, call("call_7", ""), {"role": "tool", "tool_call_id": "call_7", "content": "C"}]
    assert for_template(messages, TextCodec(Vocabulary("none", chat_template=template))) == [
        {"role": "system", "content": "A\n\nB"},
        call(id, {}),
        {"role": "tool", "tool_call_id": id, "content": "C", "name": "f"},
    ]
