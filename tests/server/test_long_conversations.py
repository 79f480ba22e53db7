"""An agent's conversation of 50 steps computes only what its template has changed, on any kind of model and API."""

import json

import httpx
import numpy as np
import pytest
import scripted
import tiny_models
from tokenizers import Tokenizer

import ktiree
from ktiree.engine.loop import Engine
from ktiree.tables.layouts import BLOCK_TOKENS

# As Qwen's, it shows reasoning only after the last question. It also spells a call otherwise than the model does.
TEMPLATE = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}</s>"
    "{% endfor %}assistant:<think>"
)
REASONING, ARGUMENTS = "Let me look. " * 7, {"path": "a"}
REPLY = (
    f'{REASONING.strip()}</think><tool_call>\n{{"name": "read", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>'
)
SYSTEM, PARAMETERS = "Be careful. " * 60, {"type": "object", "properties": {"path": {"type": "string"}}}


def chat_completions(post, history, result):
    tools = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
    answer = post("/v1/chat/completions", messages=[{"role": "system", "content": SYSTEM}, *history], tools=tools)
    message = answer["choices"][0]["message"]
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


def responses(post, history, result):
    tools = [{"type": "function", "name": "read", "parameters": PARAMETERS}]
    output = post("/v1/responses", instructions=SYSTEM, input=history, tools=tools)["output"]
    return [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": result}]


def messages(post, history, result):
    blocks = post(
        "/v1/messages", system=SYSTEM, messages=history, tools=[{"name": "read", "input_schema": PARAMETERS}]
    )["content"]
    results = [{"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def shared_length(first, second):
    size = min(len(first), len(second))
    return int(np.cumprod(np.equal(first[:size], second[:size])).sum())


@pytest.fixture(scope="module", params=["granitemoe", "gpt_oss", "qwen3_5"])
def model(request, tmp_path_factory):
    folder = tiny_models.save(
        request.param, tmp_path_factory.mktemp("long"), changes={"max_position_embeddings": 16384}
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with ktiree.load(folder, chat_template=TEMPLATE, progress=False) as model:
        yield model


@pytest.mark.parametrize("step", [chat_completions, responses, messages])
@pytest.mark.exhaustive(when=lambda model, step: (model, step) != ("qwen3_5", responses))
def test_each_step_computes_only_what_has_changed(model, url, step, monkeypatch):
    scripted.script(monkeypatch, model, REPLY)
    jobs, end = [], Engine._end
    monkeypatch.setattr(Engine, "_end", lambda engine, ended, *rest: (jobs.extend(ended), end(engine, ended, *rest)))

    def post(path, **body):
        jobs.clear()
        answer = client.post(url + path, json=body | {"cache_salt": step.__name__}).json()
        job = jobs[0]
        prompt = np.array(job.tokens[: job.prompt_length])
        unchanged = max((shared_length(prompt, each) for each in seen), default=0)
        assert job.statistics.cached >= unchanged - BLOCK_TOKENS
        seen.append(np.array(job.tokens))
        return answer

    history, seen = [], []
    with httpx.Client(timeout=60) as client:
        for number in range(50):
            if number in (0, 20, 21, 45):
                history.append({"role": "user", "content": f"Question {number}. " * 9})
            history += step(post, history, f"Result {number}. " * 4)
        step(post, [{"role": "user", "content": "Something else."}], "")
    assert jobs[0].statistics.cached > len(SYSTEM)
