"""`ktiree serve` in a process of its own: on Granite for the official clients, and on a bundle."""

import json
import math
import os
import re
import signal
import socket

import anthropic
import commands
import httpx
import openai
import pydantic
import pytest
import servers
from schemas import WEATHER

GRANITE, KEY = "ibm-granite/granite-3.1-1b-a400m-instruct", "open sesame"
CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
CITY = [{"role": "user", "content": "Describe Paris in JSON, with its name and is_in_europe."}]
RAIN = [{"role": "user", "content": "What is the weather in Boston?"}]
FORECAST = '{"temperature": "17 C", "sky": "cloudy"}'


class City(pydantic.BaseModel):
    name: str
    is_in_europe: bool


@pytest.fixture(scope="module")
def granite():
    with servers.in_process(GRANITE, "--weights", "int8", "--api-key", KEY, "--temperature", 0) as (_, url):
        yield url


@pytest.mark.slow
def test_openais_client(granite):
    client = openai.OpenAI(base_url=f"{granite}/v1", api_key=KEY, max_retries=0)
    chat, model = client.chat.completions, client.models.list().data[0].id
    chunks = list(chat.create(model=model, messages=CAPITAL, stream=True, max_tokens=20))
    answer = chat.create(model=model, messages=CAPITAL, logprobs=True, top_logprobs=3, max_tokens=20)
    text, scored = answer.choices[0].message.content, answer.choices[0].logprobs.content
    assert (model, "Paris" in text) == (GRANITE, True)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == "".join(each.token for each in scored)
        == text
    )
    assert all(each.top_logprobs[0].logprob == each.logprob for each in scored)
    assert 0.5 < sum(math.exp(each.logprob) for each in scored[0].top_logprobs) <= 1
    assert answer.usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1

    message = chat.create(model=model, messages=RAIN, tools=[WEATHER], max_tokens=60).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    history = [*RAIN, message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    assert "17" in chat.create(model=model, messages=history, tools=[WEATHER], max_tokens=40).choices[0].message.content

    city = City(name="Paris", is_in_europe=True)
    assert chat.parse(model=model, messages=CITY, response_format=City).choices[0].message.parsed == city
    assert client.responses.parse(model=model, input=CITY, text_format=City).output_parsed == city
    with pytest.raises(openai.AuthenticationError, match="API key"):
        client.with_options(api_key="wrong").chat.completions.create(model=model, messages=CAPITAL)


@pytest.mark.slow
def test_anthropics_client(granite):
    client = anthropic.Anthropic(base_url=granite, api_key=KEY, max_retries=0)
    common = {"model": GRANITE, "max_tokens": 60}
    with client.messages.stream(**common, messages=CAPITAL) as stream:
        assert "Paris" in "".join(stream.text_stream)
        assert stream.get_final_message().stop_reason == "end_turn"

    tools = [{"input_schema" if key == "parameters" else key: value for key, value in WEATHER["function"].items()}]
    answer = client.messages.create(**common, messages=RAIN, tools=tools, tool_choice={"type": "any"})
    (call,) = answer.content
    assert (answer.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Boston"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    history = [*RAIN, {"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
    assert "17" in client.messages.create(**common, messages=history, tools=tools).content[0].text

    assert client.messages.parse(**common, messages=CITY, output_format=City).parsed_output.name == "Paris"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(**common, messages=CAPITAL)


def test_a_bundle_is_served_with_no_compiler_and_sigterm_lets_a_request_finish(tiny_granite, tmp_path):
    assert commands.run("bundle", tiny_granite, "-o", tmp_path / "small")[0] == 0
    with servers.in_process(tmp_path / "small", missing=["iree.compiler", "huggingface_hub", "gguf"]) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        request = {"prompt": "a", "max_tokens": 600, "n": 8, "ignore_eos": True, "stream": True}
        with httpx.stream(
            "POST", f"{url}/v1/completions", json=request | {"stream_options": {"include_usage": True}}
        ) as stream:
            lines = filter(None, stream.iter_lines())
            next(lines)
            process.send_signal(signal.SIGTERM)
            *_, usage, done = (line.removeprefix("data: ") for line in lines)
        assert (json.loads(usage)["usage"]["completion_tokens"], json.loads(usage)["model"], done) == (
            4800,
            "small",
            "[DONE]",
        )
        assert process.wait(60) == 0
        (line,) = process.stderr.read().splitlines()
        assert re.fullmatch(
            r"[\d :-]+ /v1/completions 200 in \S+ s; prompt: 0 cached, 8 computed at \S+ reply: 4800 tokens at \S+",
            line,
        )


def test_mistakes_are_named_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in commands.mistake(
            "serve", "./none", "--port", taken.getsockname()[1]
        )
    assert "API key is empty" in commands.mistake("serve", "./none", "--api-key", "")
    assert "top_p must be" in commands.mistake("serve", "./none", "--top-p", 2)
    assert "must be a JSON object" in commands.mistake("serve", "./none", "--template-args", "[]")
    assert "none.jinja is missing" in commands.mistake("serve", "./none", "--chat-template", "none.jinja")


def test_help_shows_flags_as_flags():
    status, text, _ = commands.run("run", "-h")
    assert (status, "--raw" in text, "bool" in text.lower()) == (0, True, False)


def test_the_servers_defaults_come_from_options_and_from_the_environment(tiny_granite, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ a }}{{ b }}:{{ messages[0].content }}", "utf-8-sig")
    variables = {"TEMPLATE_ARGS": '{"a": 1, "b": 2}', "MAX_TOKENS": "3", "TOP_K": "1", "API_KEY": "one key\nanother"}
    environment = os.environ | {f"KTIREE_{name}": value for name, value in variables.items()}
    with servers.in_process(tiny_granite, "--chat-template", template, env=environment) as (_, url):

        def post(path, key="one key", **fields):
            body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
            return httpx.post(url + path, json=body, headers={"x-api-key": key}).json()

        assert post("/apply-template", "another", chat_template_kwargs={"b": 3}) == {"prompt": "13:Hi"}
        assert post("/detokenize", tokens=post("/tokenize")["tokens"])["content"] == "12:Hi"
        answer = post("/v1/chat/completions", n=4, ignore_eos=True)
        assert (answer["usage"]["completion_tokens"], len({str(each["message"]) for each in answer["choices"]})) == (
            12,
            1,
        )
        assert post("/v1/chat/completions", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
        assert httpx.get(f"{url}/health", headers={"host": "rebound.example"}).status_code == 403
