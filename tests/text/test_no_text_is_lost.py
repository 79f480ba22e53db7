"""Every text of a chat reaches the model, under each of the templates that llama.cpp has collected."""

import itertools

import llama_cpp_source
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ktiree
from ktiree.text.chats import Chat
from ktiree.text.renderer import ChatRenderer

pytestmark = pytest.mark.slow

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# These are for speech or translation, or fail without variables of their own.
NOT_FOR_CHATS = ("-tts", "ASR", "translategemma", "firefunction")
# These show no tools, or expect them in a variable of their own.
WITHOUT_TOOLS = (
    *("HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct"),
    *(f"deepseek-ai-DeepSeek-{each}" for each in ("R1-Distill-Llama-8B", "R1-Distill-Qwen-32B", "V3.1")),
)
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "read_file", "description": "Reads.", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def renderers():
    paths = sorted((llama_cpp_source.source() / "models/templates").glob("*.jinja"))
    chosen = [path for path in paths if not any(word in path.stem for word in NOT_FOR_CHATS)]
    assert len(chosen) > 70
    return {path.stem: ChatRenderer(path.read_text(), SPECIAL_TOKENS) for path in chosen}


def chat_of(turns):
    """Returns the messages, and the words that they hold. A turn is a role, or (calls, has text) of the assistant."""
    words, messages = [], []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    for turn in turns:
        if isinstance(turn, str):
            messages.append({"role": turn, "content": word()})
            continue
        count, has_text = turn
        ids = [f"{len(words) + each:09}" for each in range(count)]
        calls = [
            {"id": id, "type": "function", "function": {"name": "read_file", "arguments": {"path": word()}}}
            for id in ids
        ]
        messages.append({"role": "assistant", "tool_calls": calls} | ({"content": word()} if has_text else {}))
        messages += [{"role": "tool", "tool_call_id": id, "name": "read_file", "content": word()} for id in ids]
    return messages, words


INSTRUCTIONS = st.sampled_from(["system", "developer"])
STEPS = st.lists(st.tuples(st.integers(1, 3), st.booleans()) | INSTRUCTIONS, max_size=3)
ROUNDS = st.tuples(st.lists(st.just("user") | INSTRUCTIONS, max_size=1), STEPS).map(lambda r: ["user", *r[0], *r[1]])
CHATS = st.tuples(st.lists(INSTRUCTIONS, max_size=2), st.lists(ROUNDS, min_size=1, max_size=3)).map(
    lambda chat: [*chat[0], *itertools.chain(*([*each, "assistant"] for each in chat[1]))][:-1]
)


def test_each_word_of_any_chat_is_in_the_prompt(renderers):
    @settings(max_examples=12)
    @example(turns=["system", "user", (2, True), "developer", "assistant", "system", "user", (1, True)], has_tools=True)
    @given(turns=CHATS, has_tools=st.booleans())
    def check(name, turns, has_tools):
        messages, words = chat_of(turns)
        tools = TOOLS if (has_tools or name.endswith("tool_use")) and name not in WITHOUT_TOOLS else None
        text = renderers[name].render(Chat.of(messages, tools))
        assert [word for word in [*words, *["read_file"] * bool(tools)] if word not in text] == []

    for name in renderers:
        check(name)


def test_tools_that_a_template_cannot_show_are_refused(renderers):
    refused = []
    for name, renderer in renderers.items():
        try:
            assert "read_file" in renderer.render(Chat.of([{"role": "user", "content": "Hi"}], TOOLS))
        except ktiree.ArgumentError as error:
            assert "no place for tools" in str(error)
            refused.append(name)
    assert refused == sorted(WITHOUT_TOOLS)


@pytest.mark.parametrize(
    "name", ["openai-gpt-oss-120b", "MiniMax-M2", "Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.2", "google-gemma-4-31B-it"]
)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_an_instruction_in_mid_chat_keeps_the_prefix_before_it(renderers, name, role):
    messages, words = chat_of(["system", "user", (2, False), (1, False), role, (1, False)])
    for message in messages:
        if "tool_calls" in message:
            message["reasoning_content"] = "Thinking."
    at = next(at for at, message in enumerate(messages) if at and message["role"] == role)
    before, with_it, after = (
        renderers[name].render(Chat.of(messages[:end], TOOLS)) for end in (at, at + 1, len(messages))
    )
    result, instruction = words[-4:-2]
    assert with_it.startswith(before[: before.index(result)] + result)
    assert after.startswith(with_it[: with_it.index(instruction)] + instruction)


def test_gpt_oss_gets_each_call_with_its_own_result(renderers):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in ("second", "first")]
    results[0]["is_error"] = True
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": calls}, *results]
    text = renderers["openai-gpt-oss-120b"].render(Chat.of(messages))
    for name, result in [("first", "of first"), ("second", "Error: of second")]:
        assert f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{result}"' in text


def test_a_message_that_no_rewrite_saves_is_an_error(renderers):
    with pytest.raises(ktiree.ArgumentError, match="would leave out a message of the role 'narrator'"):
        renderers["openai-gpt-oss-120b"].render(Chat.of(chat_of(["user", "narrator"])[0]))
