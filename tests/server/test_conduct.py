"""Limits, access, and clients that are many, slow or gone. Steps are counted, and nothing is timed."""

import asyncio
import contextlib
import json
import socket
import threading

import httpx
import pytest
import servers
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from schemas import WEATHER
from servers import eventually

from ktiree.engine.loop import Engine
from ktiree.engine.runner import ModelRunner
from ktiree.server import connections, exchange

HELLO = [{"role": "user", "content": "Hi"}]
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
ENDLESS = {"prompt": "a", "max_tokens": 600, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 2}


def metric(url, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return sum(
        each.value
        for family in families
        for each in family.samples
        if each.name == name and labels.items() <= each.labels.items()
    )


def requests_of(model):
    return model._parts.engine.call(lambda scheduler: list(scheduler.requests))


@contextlib.contextmanager
def posted(url, body, length=None):
    """A connection from which nothing has been read."""
    data = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        connection.connect(("127.0.0.1", httpx.URL(url).port))
        connection.sendall(
            f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data
        )
        yield connection


@pytest.fixture
def gate(monkeypatch):
    """Steps are recorded, and wait while it is closed."""
    gate, run = threading.Event(), ModelRunner.run
    gate.steps = []
    monkeypatch.setattr(
        ModelRunner, "run", lambda runner, step: (gate.steps.append(step), gate.wait(), run(runner, step))[-1]
    )
    yield gate
    gate.set()


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_gets_no_further_step(model, url, gate, monkeypatch, streams):
    cancelled, cancel = threading.Event(), Engine.cancel
    monkeypatch.setattr(Engine, "cancel", lambda *given: (cancel(*given), cancelled.set()))
    with posted(url, ENDLESS | {"stream": streams}):
        eventually(lambda: gate.steps)
    eventually(cancelled.is_set)
    gate.set()
    assert (requests_of(model), len(gate.steps), metric(url, "ktiree_requests_in_progress")) == ([], 1, 0)


def test_a_client_that_does_not_read_delays_nobody_and_is_dropped(model, url, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.05)
    encode = exchange._encoded
    monkeypatch.setattr(
        exchange, "_encoded", lambda *given: encode(*given) + b":" * 10**5 + b"\n\n"
    )  # Fills the socket.
    with posted(url, ENDLESS | {"stream": True}):
        eventually(lambda: requests_of(model))
        assert httpx.post(url + TEXT, json=ENDLESS, timeout=60).json()["usage"]["completion_tokens"] == 600
        eventually(lambda: requests_of(model)[0].is_paused)
        assert requests_of(model)[0].reply_length < 400
    eventually(lambda: not requests_of(model))
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.05)
    left = metric(url, "ktiree_requests_total", status="499")
    with posted(url, ENDLESS | {"stream": True}):
        eventually(lambda: metric(url, "ktiree_requests_total", status="499") > left)
        assert requests_of(model) == []


def test_a_stream_advances_with_every_chunk_of_a_long_prompt_and_beats_while_it_waits(model, url, gate, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(ModelRunner, "max_step_tokens", lambda *_: 128)
    with httpx.stream("POST", url + TEXT, json=ENDLESS | {"stream": True, "max_tokens": 9}) as stream:
        lines = stream.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["text"] == ""
        eventually(lambda: gate.steps)
        with posted(url, {"prompt": list(range(200)) * 3, "max_tokens": 1}):
            eventually(lambda: len(model._parts.engine._inbox))
            gate.set()
            assert "data: [DONE]" in lines
    assert [[len(each.tokens) for each in step] for step in gate.steps[1:6]] == [[1, 127]] * 4 + [[1, 92]]


def test_200_clients_each_get_their_answer_or_are_told_to_wait(model, gate):
    async def ask(url):
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=None), timeout=120) as client:
            asked = [
                asyncio.ensure_future(
                    client.post(url + TEXT, json={"prompt": str(each), "max_tokens": 4, "temperature": 0})
                )
                for each in range(200)
            ]
            while sum(each.done() for each in asked) < 50:
                await asyncio.sleep(0.01)
            gate.set()
            return await asyncio.gather(*asked)

    with servers.in_thread(model, most_requests=150) as url:
        answers = asyncio.run(ask(url))
        expected = model.generate(list(map(str, range(200))), max_tokens=4)
        assert sorted(answer.status_code for answer in answers) == [200] * 150 + [503] * 50
        for answer, text in zip(answers, expected, strict=True):
            assert answer.json()["choices"][0]["text"] == text if answer.is_success else answer.headers["retry-after"]
        eventually(lambda: metric(url, "ktiree_requests_total", route=TEXT) == 200)
        tokens = sum(answer.json()["usage"]["completion_tokens"] for answer in answers if answer.is_success)
        assert (metric(url, "ktiree_generated_tokens_total"), metric(url, "ktiree_requests_in_progress")) == (tokens, 0)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, b"", 400, "not JSON"),
        (CHAT, b"[]", 400, "a JSON object"),
        (CHAT, b'{"messages": "\xff"}', 400, "not JSON in UTF-8"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
        (CHAT, b"[" * 10**5, 400, "recursion limit"),
        (CHAT, b" " * (2**24 + 1), 413, "limit of 16 MiB"),
        (MESSAGES, iter([b" " * 2**20] * 17), 413, "limit of 16 MiB"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": []}, 400, "messages must be a list"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": 1}]}]}, 400, "messages.0.content.0.type: "),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, 400, "not 'king'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "reads only text"),
        (CHAT, {"messages": HELLO, "temperature": -1}, 400, "temperature must be"),
        (CHAT, {"messages": HELLO, "stop": ["a"] * 65}, 400, "at most 64"),
        (CHAT, {"messages": HELLO, "n": 129}, 400, "n: "),
        (CHAT, {"messages": HELLO, "functions": [{}]}, 400, "use tools"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "with a schema"),
        (TEXT, {"prompt": "a" * 10**5}, 400, "prompt is too long"),
        (TEXT, {"prompt": [1, 10**6]}, 400, "outside the model's vocabulary"),
        (TEXT, {"prompt": ["a"] * 129}, 400, "129 choices"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "nothing is stored"),
        (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}], "tool_choice": "required"}, 400, "cannot run"),
        (RESPONSES, {"input": "a", "tool_choice": {"type": "web_search"}}, 400, "cannot run"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "nothing is stored"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, "reads only text"),
        ("/v1/embeddings", {}, 404, "no route"),
        ("/v1/models", {}, 405, "no route POST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_in_the_shape_of_its_api(url, path, body, status, message):
    answer = httpx.post(url + path, **{"json" if isinstance(body, dict) else "content": body})
    assert (answer.status_code, answer.json().get("type")) == (status, "error" if path == MESSAGES else None)
    assert message in answer.json()["error"]["message"]


VALID = {
    CHAT: {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        ],
        "tools": [WEATHER],
        "tool_choice": "required",
        "max_tokens": 1,
        "logit_bias": {"1": 1},
        "seed": 1,
        "top_k": 1,
        "chat_template_kwargs": {"a": 1},
    },
    TEXT: {
        "prompt": [[1]],
        "max_tokens": 1,
        "echo": True,
        "logprobs": 1,
        "stop": ["a"],
        "n": 1,
        "min_tokens": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}},
    },
    RESPONSES: {
        "input": [*HELLO, {"type": "function_call", "name": "f", "arguments": "{}"}],
        "max_output_tokens": 1,
        "tools": [{"type": "function", **WEATHER["function"]}],
        "tool_choice": {"type": "function", "name": "get_weather"},
    },
    MESSAGES: {
        "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "a"}]}],
        "system": "a",
        "max_tokens": 1,
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    },
}
ODD = [None, True, -2, 0, 10**30, 1.5, "", "{", "\0", [], [[]], [None], {}, {"type": []}, {"$ref": "#"}]


def with_odd_value(value, data):
    if not (value and isinstance(value, dict | list)) or not data.draw(st.integers(0, 3)):
        return data.draw(st.sampled_from(ODD))
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy[key] = with_odd_value(value[key], data)
    return copy


@pytest.mark.parametrize("path", VALID)
def test_no_odd_value_anywhere_is_the_servers_fault(url, path):
    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        answer = client.post(url + path, json=with_odd_value(VALID[path], data))
        assert answer.status_code in (200, 400), answer.text

    with httpx.Client(timeout=60) as client:
        assert client.post(url + path, json=VALID[path]).status_code == 200
        check()


def test_a_body_may_have_a_byte_order_mark_but_not_take_for_ever(url, monkeypatch):
    assert httpx.post(url + TEXT, content=json.dumps(SHORT).encode("utf-8-sig")).is_success
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.05)
    with posted(url, SHORT, length=999) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_schema_cannot_read_a_file(url, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "null"}')
    wanted = {"type": "json_schema", "json_schema": {"schema": {"$ref": file.as_uri()}}}
    assert httpx.post(url + TEXT, json=SHORT | {"response_format": wanted}).status_code == 400


def test_keys_and_origins(model, url):
    def status(url, path=TEXT, **headers):
        return httpx.post(
            url + path, json=SHORT, headers={name.replace("_", "-"): value for name, value in headers.items()}
        ).status_code

    assert (status(url), status(url, origin="http://page.example"), status(url, origin="null")) == (200, 403, 403)
    with servers.in_thread(model, api_keys=["other", "sésame"], origins=["http://page.example"]) as url:
        key = "sésame".encode()
        assert (status(url, authorization=b"bearer " + key), status(url, x_api_key=key)) == (200, 200)
        assert {
            status(url),
            status(url, authorization=key),
            status(url, x_api_key=key[:-1]),
            status(url, "/nothing"),
        } == {401}
        assert [httpx.get(url + path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert [status(url, x_api_key=key, origin=f"http://{name}.example") for name in ("page", "other")] == [200, 403]
        asking = {"origin": "http://page.example", "access-control-request-method": "POST"}
        assert httpx.options(url + TEXT, headers=asking).headers["access-control-allow-origin"] == asking["origin"]
