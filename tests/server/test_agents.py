"""Requests of the shapes that coding agents send, and answers that the official clients' types accept strictly."""

import json
import logging
import threading

import anthropic
import httpx
import openai
import pydantic
import pytest
import scripted
from prometheus_client.parser import text_string_to_metric_families
from schemas import WEATHER, record

from ktiree.engine.runner import ModelRunner
from ktiree.server import exchange
from ktiree.text.codec import TextCodec
from ktiree.text.vocabulary import Vocabulary

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hi"}]
TYPES = {  # Of a whole answer, and of an event.
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
TYPES = {path: [pydantic.TypeAdapter(each) for each in types] for path, types in TYPES.items()}
WRITE = {"name": "write", "parameters": record(path={"type": "string"}, text={"type": "string"})}
REQUESTS = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": WRITE}], "reasoning_effort": "high"},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", **WRITE}], "reasoning": {"effort": "high"}},
    MESSAGES: {
        "messages": HELLO,
        "tools": [{"name": "write", "input_schema": WRITE["parameters"]}],
        "thinking": {"type": "adaptive"},
    },
}
FILE = {"path": "a.py", "text": 'print("ü")\n' * 12}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Notes.", "tools": [{"type": "function", **WRITE}]}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def answer(url, path, body):
    response = httpx.post(url + path, json=body, timeout=60)
    assert response.status_code == 200, response.text
    TYPES[path][0].validate_json(response.text, strict=True)
    return response.json()


def events(url, path, body):
    """Yields the events of a stream, each checked against the client's types."""
    with httpx.stream("POST", url + path, json=body | {"stream": True}, timeout=60) as stream:
        for data in (line[6:] for line in stream.iter_lines() if line.startswith("data: {")):
            if (event := json.loads(data)).get("type") != "ping":  # The client drops those before it parses events.
                TYPES[path][1].validate_json(data, strict=True)
            yield event


def argument_pieces(path, streamed):
    if path == CHAT:
        calls = [
            each for event in streamed for choice in event["choices"] for each in choice["delta"].get("tool_calls", ())
        ]
        return [each["function"]["arguments"] for each in calls]
    if path == RESPONSES:
        return [event["delta"] for event in streamed if event["type"] == "response.function_call_arguments.delta"]
    return [event["delta"]["partial_json"] for event in streamed if "partial_json" in event.get("delta", {})]


@pytest.fixture
def prompts(model, monkeypatch):
    """The rendered prompts so far."""
    rendered, encode = [], TextCodec.encode_chat

    def recording(*given):
        rendered.append(model.detokenize(tokens := encode(*given)))
        return tokens

    monkeypatch.setattr(TextCodec, "encode_chat", recording)
    return rendered


@pytest.mark.parametrize("path", TYPES)
def test_arguments_stream_as_they_are_written_and_everything_has_the_clients_types(url, model, monkeypatch, path):
    scripted.script(monkeypatch, model, reply := f"Hm.</think>Writing.{call('write', FILE)}")
    whole, streamed = answer(url, path, REQUESTS[path]), list(events(url, path, REQUESTS[path]))
    pieces = argument_pieces(path, streamed)
    assert (json.loads("".join(pieces)), len(pieces) > 100) == (FILE, True)
    (timings,) = [each["timings"] for each in (event.get("response", event) for event in streamed) if "timings" in each]
    assert (timings["predicted_n"], timings["prompt_n"]) == (whole["timings"]["predicted_n"], 1) == (len(reply), 1)
    assert timings["predicted_per_second"] == pytest.approx(1000 * len(reply) / timings["predicted_ms"], rel=0.01)


@pytest.mark.parametrize("path", TYPES)
def test_a_call_that_is_cut_off_is_never_valid_json(url, model, monkeypatch, path):
    scripted.script(monkeypatch, model, reply := f"</think>{call('write', FILE)}")
    streamed = list(events(url, path, REQUESTS[path] | {"max_tokens": len(reply) - 5}))
    assert "<tool_call>" not in json.dumps(streamed)
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(argument_pieces(path, streamed)))


@pytest.mark.parametrize(("path", "kind"), [(CHAT, None), (RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
def test_real_events_keep_a_stream_alive(url, monkeypatch, path, kind):
    may_go_on, run = threading.Event(), ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *given: may_go_on.wait() and run(*given))
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    stream = events(url, path, REQUESTS[path] | {"max_tokens": 9})
    try:
        waiting = [next(stream) for _ in range(5)]
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        gauges = {family.name: family.samples[0].value for family in families if family.type == "gauge"}
    finally:
        may_go_on.set()
    assert {event.get("type") for event in waiting[2:]} == {kind}
    numbers = [event["sequence_number"] for event in [*waiting, *stream] if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    assert (gauges["ktiree_requests_running"], gauges["ktiree_requests_waiting"]) == (1, 0)
    sizes = [gauges[f"ktiree_kv_cache{kind}_tokens"] for kind in ("_running", "_used", "")]
    assert 0 < sizes[0] <= sizes[1] < sizes[2]


def test_namespaces_and_custom_tools_go_there_and_back_and_hosted_ones_are_logged(
    url, model, monkeypatch, prompts, caplog
):
    patch = "*** Begin\n+a line\n" * 5
    scripted.script(monkeypatch, model, call("mcp__notes__write", FILE) + "\n" + call("patch", {"input": patch}))
    request = {"input": HELLO, "tools": [NOTES, PATCH, {"type": "web_search"}], "store": False}
    with caplog.at_level(logging.INFO, "ktiree.server"):
        streamed = list(events(url, RESPONSES, request))
    function, custom = output = streamed[-1]["response"]["output"]
    assert output == [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert (function["namespace"], function["name"], json.loads(function["arguments"])) == ("mcp__notes", "write", FILE)
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (
        "".join(each["delta"] for each in streamed if each["type"] == "response.custom_tool_call_input.delta") == patch
    )
    assert "tools left out: web_search" in caplog.text
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done."} for item in output]
    answer(url, RESPONSES, request | {"input": [*HELLO, *output, *results], "max_output_tokens": 1})
    assert prompts[-1].startswith('mcp__notes__write;patch;user:Hi;assistant:<tool_call>{"name": "mcp__notes__write"')
    assert json.dumps({"name": "patch", "arguments": {"input": patch}}) + ";tool:Done.;tool:Done.;" in prompts[-1]


def test_a_custom_tools_call_that_is_cut_off_is_not_given(url, model, monkeypatch):
    scripted.script(monkeypatch, model, call("patch", {"input": "a" * 200}))
    streamed = list(events(url, RESPONSES, {"input": "Hi", "tools": [PATCH], "max_output_tokens": 150}))
    assert ("response.output_item.done" in str(streamed), streamed[-1]["response"]["output"]) == (False, [])


def test_allowed_tools_limit_the_calls_and_keep_the_prompt(url, prompts):
    weather = {"type": "function", **WEATHER["function"]}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_weather"}]}
    common = {"parallel_tool_calls": False, "seed": 0}
    found = answer(url, RESPONSES, {"input": "Hi", "tools": [PATCH, weather, NOTES], "tool_choice": choice} | common)
    assert [item["name"] for item in found["output"]] == ["get_weather"]
    assert prompts[-1].startswith("patch;get_weather;mcp__notes__write;")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}
    tools = [{"type": "custom", "custom": {"name": "patch"}}, WEATHER]
    found = answer(url, CHAT, {"messages": HELLO, "tools": tools, "tool_choice": choice} | common)
    assert [each["function"]["name"] for each in found["choices"][0]["message"]["tool_calls"]] == ["get_weather"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (json.dumps(json.dumps({"a": 1})), {"a": 1}),
        ('{"a": "cut of', {"invalid_arguments": '{"a": "cut of'}),
        ("[1]", {"invalid_arguments": [1]}),
        (" ", {}),
    ],
)
def test_a_history_with_broken_arguments_gets_an_answer(url, prompts, arguments, shown):
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
    answer(url, RESPONSES, {"input": [*HELLO, item], "max_output_tokens": 1})
    message = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}
    answer(url, CHAT, {"messages": [*HELLO, message], "max_tokens": 1})
    assert prompts[0] == prompts[1]
    assert json.dumps({"name": "f", "arguments": shown}) in prompts[0]


def test_a_history_of_built_in_tools_reaches_the_model(url, prompts):
    items = [
        {"type": "web_search_call", "id": "a", "status": "completed", "action": {"type": "search", "query": "one"}},
        {"type": "local_shell_call", "call_id": "b", "action": {"type": "exec", "command": ["two"]}},
        {"type": "local_shell_call_output", "call_id": "b", "output": "three"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": "data:"}]},
        {"type": "tool_search_output", "call_id": "d", "tools": [{"type": "function", "name": "four"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "five"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
    ]
    answer(url, RESPONSES, {"input": [*HELLO, *items, *HELLO], "max_output_tokens": 1})
    assert all(word in prompts[-1] for word in ("one", "two", "three", "image left out", "four;", "five"))
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "one"}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "a",
            "content": [{"type": "web_search_result", "title": "two"}],
        },
        {"type": "tool_use", "id": "b", "name": "search", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "tool_reference", "tool_name": "three"}]}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "four"}}
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result, document]}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "three", "defer_loading": True}]
    answer(url, MESSAGES, {"messages": messages, "tools": tools, "max_tokens": 1})
    assert prompts[-1].startswith("three;user:")
    assert all(word in prompts[-1] for word in ("one", "two", "tool:The tool three is available.", "user:four"))


def test_a_line_of_telemetry_stays_out_of_the_prompt(url, prompts):
    header = "x-anthropic-billing-header: cc_version=1; cch=1a2b3;"
    for system in ([{"type": "text", "text": text} for text in (header, "Be brief.")], f"{header}\nBe brief."):
        answer(url, MESSAGES, {"system": system, "messages": HELLO, "max_tokens": 1})
        assert prompts[-1].startswith("system:Be brief.;user:Hi")


@pytest.mark.parametrize(
    ("path", "budget"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4}}),
        (CHAT, {"thinking_budget_tokens": 4}),
        (RESPONSES, {"thinking_token_budget": 4}),
    ],
)
def test_each_api_has_a_budget_for_reasoning(url, path, budget):
    found = answer(url, path, REQUESTS[path] | budget | {"logit_bias": {"64": 99}, "max_tokens": 15})
    assert ('"aaaa"' in json.dumps(found), '"aaa"' in json.dumps(found)) == (True, True)


@pytest.mark.parametrize(
    ("template", "mapped"),
    [
        ("<|channel|>{{ reasoning_effort }}", ["low", "low", "medium", "high", "high"]),
        ("{% if reasoning_effort in ['low', 'high'] %}", ["low", "low", "high", "high", "high"]),
        ("{% if reasoning_effort == 'max' %}", ["none", "minimal", "medium", "max", "max"]),
        ("{{ messages }}", ["none", "minimal", "medium", "xhigh", "max"]),
    ],
)
def test_an_effort_maps_to_the_nearest_that_the_template_knows(template, mapped):
    text = TextCodec(Vocabulary("none", chat_template=template))
    assert [text.nearest_effort(each) for each in ("none", "minimal", "medium", "xhigh", "max")] == mapped
