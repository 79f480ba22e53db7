"""Chats come out as transformers renders them, in each of the templates that llama.cpp has collected."""

import json
import re

import llama_cpp_source
import pytest
import transformers
from schemas import WEATHER

import ktiree
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary
from ktiree.text.chats import Chat
from ktiree.text.codec import TextCodec
from ktiree.text.renderer import ChatRenderer
from ktiree.text.vocabulary import Vocabulary

CALL = {"id": "a" * 9, "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Köln <&>"}}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "get_weather", "content": "Dry."}
PARTS = [{"type": "text", "text": "First."}, {"type": "text", "text": "Second."}]
PRINTED = re.compile(r"""text['"]: ['"]First""")  # The list itself, where a template expects a string.
CHATS = {
    "plain": (QUESTION, None, {}),
    "tools": (QUESTION, [WEATHER], {}),
    "no thinking": (QUESTION, None, {"enable_thinking": False, "thinking": False, "reasoning_effort": "low"}),
    "a call": ([*QUESTION, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT], [WEATHER], {}),
    "reasoning": (
        [*QUESTION, {"role": "assistant", "content": "", "reasoning": "Ask.", "tool_calls": [CALL]}, RESULT],
        [WEATHER],
        {"enable_thinking": True},
    ),
    "parts": ([{"role": "user", "content": PARTS}], None, {}),
    "continued": ([*QUESTION, {"role": "assistant", "content": "It is"}], None, {"continue_final_message": True}),
}


@pytest.fixture(scope="module")
def reference(tiny_granite):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tiny_granite / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )


def expected(reference, source, messages, tools, arguments):
    arguments = {"add_generation_prompt": "continue_final_message" not in arguments} | arguments
    try:
        return reference.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **arguments)
    except Exception:
        return None


def is_complete(text, messages, tools):
    words = [each["content"] for each in messages if isinstance(each["content"], str)]
    words += [WEATHER["function"]["description"]] * bool(tools)
    has_call = re.search(r"get_weather(?:(?!Rain).){0,200}K(ö|\\+u00f6)ln", text, re.DOTALL)
    return all(word in text for word in words) and (has_call or RESULT not in messages)


@pytest.mark.slow
def test_each_template_gives_what_transformers_gives(reference):
    compared, rescued, different = dict.fromkeys(CHATS, 0), 0, []
    for path in sorted((llama_cpp_source.source() / "models/templates").glob("*.jinja")):
        renderer = ChatRenderer(source := path.read_text(), reference.special_tokens_map)
        for name, (messages, tools, arguments) in CHATS.items():
            text = expected(reference, source, messages, tools, arguments)
            if name == "parts" and not (text and "First." in text and "Second." in text and not PRINTED.search(text)):
                text = expected(reference, source, [{"role": "user", "content": "First.\nSecond."}], None, {})
            if text and not is_complete(text, messages, tools):
                continue  # transformers loses some of the chat. test_no_text_is_lost.py covers those.
            try:
                own = renderer.render(Chat.of(messages, tools, arguments))
            except ktiree.Error:
                own = None
            if text is None:
                rescued += own is not None
            elif own == text or own == expected(reference, source, messages, tools, arguments):  # The clock moves.
                compared[name] += 1
            else:
                different.append((path.stem, name))
    assert different == []
    assert min(compared.values()) > 50, compared
    assert rescued > 10


def test_a_second_template_serves_chats_with_tools(folder):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    named = [
        {"name": "default", "template": "\nplain {{ messages }} \n\n"},
        {"name": "tool_use", "template": "{{ tools }}{{ messages }}\n  "},
    ]
    settings = {"chat_template": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    renderer = ChatRenderer(read_vocabulary(folder).chat_template, {})
    for tools in (None, [WEATHER]):
        assert renderer.render(Chat.of(QUESTION, tools)) == reference.apply_chat_template(
            QUESTION, tools, tokenize=False
        )


def test_arguments_become_json_for_a_template_that_needs_it():
    source = "{{ 'f' + messages[0].tool_calls[0].function.arguments + messages[0].content }}"
    chat = Chat.of([{"role": "assistant", "tool_calls": [CALL]}])
    assert ChatRenderer(source, {}).render(chat) == 'f{"city": "Köln <&>"}'


@pytest.mark.slow
def test_gpt_oss_takes_back_a_reply_with_reasoning_text_and_a_call():
    source = (llama_cpp_source.source() / "models/templates/openai-gpt-oss-120b.jinja").read_text()
    reply = {"role": "assistant", "reasoning_content": "Ask.", "content": "One moment.", "tool_calls": [CALL]}
    assert "Ask.\n\nOne moment." in ChatRenderer(source, {}).render(Chat.of([*QUESTION, reply, RESULT], [WEATHER]))


@pytest.mark.slow
@pytest.mark.parametrize("template", ["tencent-Hy3", "MiniMax-M3"])
@pytest.mark.parametrize("thinks", [False, True])
def test_thinking_is_switched_in_templates_that_have_another_word_for_it(template, thinks):
    source = (llama_cpp_source.source() / f"models/templates/{template}.jinja").read_text()
    text = TextCodec(Vocabulary("none", chat_template=source))
    prompt = text.render_chat(Chat.of(QUESTION, None, text.with_own_switch({"enable_thinking": thinks})))
    assert prompt.endswith(text.reply_format.reasoning.open if thinks else text.reply_format.reasoning.close)
