"""Images through each API's official client."""

import base64
import resource

import anthropic
import httpx
import openai
import pytest
import servers
import tiny_towers
from tiny_towers import asking, file_of, picture, png_that_declares

import ktiree
from ktiree.engine.scheduler import Scheduler

CAT = file_of(picture(120, 100))
DATA = base64.b64encode(CAT).decode()
URL = f"data:image/png;base64,{DATA}"
IN_CHAT = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
IN_RESPONSES = {"type": "input_image", "image_url": URL, "detail": "auto"}
IN_MESSAGES = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
WHY = {"type": "text", "text": "Why?"}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_towers.save(tiny_towers.TOWERS["mistral3"], tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def model(folder):
    with ktiree.load(folder) as model:
        yield model


def replies(url, chat, items, messages):
    client, settings = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), {"model": "tiny", "temperature": 0}
    other = anthropic.Anthropic(base_url=url, api_key="-").messages
    return [
        client.chat.completions.create(messages=chat, max_tokens=9, **settings).choices[0].message.content,
        client.responses.create(input=items, max_output_tokens=9, **settings).output_text,
        other.create(model="tiny", messages=messages, max_tokens=9, extra_body=settings).content[0].text,
    ]


@pytest.fixture
def prompts(monkeypatch):
    """Lists the ids of each prompt, which tell its images apart."""
    seen, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda own, request: seen.append(request.cache_ids) or add(own, request))
    return seen


def test_in_a_users_message(url, model, prompts):
    contents = [IN_CHAT, WHY], [IN_RESPONSES, WHY | {"type": "input_text"}], [IN_MESSAGES, WHY]
    expected = model.chat([asking(CAT, "Why?")], max_tokens=9, temperature=0)
    assert replies(url, *([{"role": "user", "content": each}] for each in contents)) == [expected] * 3
    assert prompts[-3:] == prompts[:1] * 3
    assert httpx.get(f"{url}/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_in_a_tools_result(url, prompts):
    question = {"role": "user", "content": "Why?"}
    chat = [question, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    chat.append({"role": "tool", "tool_call_id": "a", "content": [IN_CHAT]})
    items = [question, {"type": "function_call", "call_id": "a", **CALL["function"]}]
    items.append({"type": "function_call_output", "call_id": "a", "output": [IN_RESPONSES]})
    messages = [
        question,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
    ]
    messages.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IN_MESSAGES]}]}
    )
    assert len(set(replies(url, chat, items, messages))) == 1
    assert min(prompts[0]) < 0
    assert prompts == prompts[:1] * len(prompts)


def test_bad_images_get_400_within_3_gb(folder):
    def post(source):
        source = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}]}
        return httpx.post(f"{url}/v1/chat/completions", json={"messages": [message], "max_tokens": 1}, timeout=300)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)

    cases = {CAT[:-200]: "truncated", png_that_declares(32_000, 32_000): "limit", str(folder): "no other URL or path"}
    with servers.in_process(folder, preexec_fn=cap) as (_, url):
        for source, message in cases.items():
            answer = post(source)
            assert (answer.status_code, message in answer.text) == (400, True)
        assert post(file_of(picture(8, 8).convert("RGBA").resize((7000, 7000), 0))).status_code == 200
