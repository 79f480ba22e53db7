"""`ktiree serve` in a process of its own: on Granite for the official clients, and on a bundle."""

import json
import math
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
    with servers.in_process(GRANITE, "--weights", "int8", "--api-key", KEY) as (_, url):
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
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_mistakes_are_named_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in commands.mistake(
            "serve", "./none", "--port", taken.getsockname()[1]
        )
    assert "API key is empty" in commands.mistake("serve", "./none", "--api-key", "")
