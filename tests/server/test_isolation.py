"""One client neither learns of another's prompt, nor holds it up. Steps and calls are counted, and nothing is timed."""

import json
import os
import resource
import signal
import socket
import threading

import httpx
import pytest
import servers
from servers import eventually

from ktiree.server import connections, text_completions
from ktiree.server.service import Service
from ktiree.text import constraint, sandbox
from ktiree.text.codec import TextCodec

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "b", "max_tokens": 1}


def with_schema(word):
    return {"json_schema": {"const": word}, "max_tokens": 1}


def connected(url, body=None, path=TEXT):
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    if body:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
    return connection


def test_prefixes_are_shared_only_within_one_key_and_one_salt(model):
    def cached(key, **salt):
        body = {"prompt": "A secret. " * 20, "max_tokens": 1} | salt
        answer = httpx.post(url + TEXT, json=body, headers={"x-api-key": key}).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    clients = [("a", {}), ("b", {}), ("a", {"cache_salt": "1"}), ("a", {"cache_salt": ""}), ("b", {"cache_salt": "1"})]
    with servers.in_thread(model, api_keys=["a", "b"]) as url:
        assert [cached(key, **salt) for key, salt in clients] == [0] * 5
        assert [cached(key, **salt) for key, salt in clients] == [199] * 5


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((each, 200) for each in ("localhost:1", "app.localhost", "127.0.0.1", "[::1]:80", "Proxy.example")),
        *((each, 403) for each in ("rebound.example:80", "localhost.example", "127.0.0.1.example", "[", "")),
    ],
)
def test_only_its_own_names_reach_the_server(model, host, status):
    with servers.in_thread(model, hosts=["proxy.example"]) as url:
        assert {httpx.get(url + path, headers={"host": host}).status_code for path in ("/health", "/metrics")} == {
            status
        }


def test_many_choices_are_rendered_and_compiled_once(url, monkeypatch):
    tasks, ask = [], sandbox.Sandbox.ask
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    assert httpx.post(url + CHAT, json=body | {"max_tokens": 1}).is_success
    monkeypatch.setattr(
        sandbox.Sandbox, "ask", lambda own, task, *a, **k: tasks.append(task) or ask(own, task, *a, **k)
    )
    assert httpx.post(url + CHAT, json=body | with_schema("once") | {"n": 100}, timeout=60).is_success
    assert tasks == ["render", "try"]


def test_preparing_ends_when_the_client_leaves_and_holds_up_nobody(model, monkeypatch):
    prompts, may_go_on, encode, release = [], threading.Event(), TextCodec.encode_prompt, Service.release
    left = []

    def slow(text, prompt, context):
        if prompt == "slow":
            prompts.append(threading.current_thread())
            may_go_on.wait()
        return encode(text, prompt, context)

    monkeypatch.setattr(TextCodec, "encode_prompt", slow)
    monkeypatch.setattr(Service, "release", lambda service, count: (release(service, count), left.append(service)))
    with servers.in_thread(model) as url:
        clients = [connected(url, {"prompt": ["slow"] * 20}) for _ in range(8)]
        eventually(lambda: len(prompts) == 8)
        assert httpx.post(url + TEXT, json=SHORT).is_success
        for client in clients:
            client.close()
        eventually(lambda: len(left) == 9)
        may_go_on.set()
        left[0]._for_small.shutdown()
    assert len(prompts) == 8


def test_a_streamed_echo_is_written_beside_the_event_loop(url, monkeypatch):
    is_writing, may_go_on, write = threading.Event(), threading.Event(), text_completions._TextWriter._logprobs
    monkeypatch.setattr(
        text_completions._TextWriter,
        "_logprobs",
        lambda *given: (is_writing.set(), may_go_on.wait(), write(*given))[-1],
    )
    with connected(url, {"prompt": "abc", "echo": True, "logprobs": 1, "stream": True}):
        try:
            eventually(is_writing.is_set)
            assert httpx.get(f"{url}/health").is_success
        finally:
            may_go_on.set()


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_counting_goes_beyond_the_context_but_has_a_limit(url, path):
    short, long = (
        httpx.post(url + path, json={"messages": [{"role": "user", "content": "a" * size}]}, timeout=60)
        for size in (10**4, 10**6)
    )
    assert (short.status_code, long.status_code) == (200, 400)
    assert "the limit for counting" in long.text


@pytest.mark.parametrize(("deaths", "status"), [(1, 200), (3, 500)])
def test_a_helper_that_is_killed_is_restarted_and_is_never_the_clients_fault(url, monkeypatch, deaths, status):
    left, ready = [deaths], constraint._sandbox._ready_process

    def doomed():
        process = ready()
        if left[0]:
            left[0] -= 1
            os.kill(process.pid, signal.SIGKILL)
        return process

    monkeypatch.setattr(constraint._sandbox, "_ready_process", doomed)
    assert httpx.post(url + TEXT, json=SHORT | with_schema(f"killed {deaths}"), timeout=60).status_code == status


def test_a_connection_that_sends_no_request_is_closed(url, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
    with connected(url) as connection:
        assert connection.recv(1) == b""


def test_neither_too_many_connections_nor_an_unread_answer_keep_the_server_from_its_work(tiny_granite):
    hurry = "import ktiree.server.connections as c; c.SHORT_TIMEOUT_SECONDS = 2"
    with servers.in_process(tiny_granite, prelude=hurry) as (process, url):
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
        idle = [connected(url) for _ in range(70)]
        assert {each.recv(1) for each in idle[:30]} == {b""}  # They are closed to make room.
        for each in idle:
            each.close()
        with connected(url, {"prompt": [5] * 600, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 24}) as unread:
            unread.recv(1)
            process.terminate()
            assert process.wait(60) == 0
        (line,) = [each for each in process.stderr if "/v1/completions" not in each]
        assert "raise ulimit -n" in line
