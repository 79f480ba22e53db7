"""Each format's grammar and parser agree with each other, and with what real templates write of a call."""

import contextlib
import functools
import json
import random
import re
import types
from typing import Annotated, Literal

import jsonschema
import llama_cpp_source
import numpy as np
import pydantic
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from replies import parse
from schemas import DIGIT, WEATHER, WORD, record

import ktiree
from ktiree.server.call_stream import CallStream
from ktiree.text.call_reader import openers
from ktiree.text.chats import Chat
from ktiree.text.constraint import GrammarCompiler
from ktiree.text.grammar import OutputSpec, grammar_of, grammar_of_calls
from ktiree.text.renderer import ChatRenderer
from ktiree.text.reply_formats import FORMATS, format_of
from ktiree.text.reply_parser import Parsed, ReplyParser
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.tools import ToolCall, tools_by_name

PLAN = record(
    ["count", "unit"],
    title=WORD,
    count=DIGIT,
    unit={"enum": ["cm", "12"]},
    steps={"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2},
) | {"$defs": {"step": record(done={"type": "boolean"})}}
TOOLS = [WEATHER, {"name": "files.plan-it", "parameters": PLAN}, {"name": "wait"}]
MARKER = re.compile(
    r"</?think>|</?tool_call>|</?arg_\w+>|<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|<\uff5ctool\w*▁.*?>|\uff5cDSML\uff5c"
    r"|</?\w+:opensource>|</?mm:think>|]<]minimax\[>\["
)
HERMES = FORMATS["hermes"]


def byte_tokenizer(markers):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>", *markers])
    return Tokenizer(backend)


def constraint_of(reply_format, demand, state, has_markers):
    tokenizer = byte_tokenizer(sorted(set(MARKER.findall(repr(reply_format)))) if has_markers else [])
    compiler = GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size(), [256])
    return tokenizer, lambda: compiler.compile(grammar_of(demand, reply_format, state, compiler.special_tokens))


def allowed(constraint):
    constraint.fill_mask(mask := np.zeros(9, np.int32))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("has_markers", [True, False], ids=["special tokens", "plain text"])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_parses_as_valid_calls(name, has_markers):
    reply_format, tools, rng = FORMATS[name], tools_by_name(TOOLS), random.Random(0)
    reasoning, called = reply_format.reasoning, set()
    tokenizer, compile = constraint_of(reply_format, OutputSpec(None, tools), "begun", has_markers)
    thought = tokenizer.encode(f"a <b{reasoning.close}" if reasoning else "", is_raw=False)
    for _ in range(20):
        constraint, tokens = compile(), []
        while not constraint.is_complete:
            tokens.append(thought[len(tokens)] if len(tokens) < len(thought) else rng.choice(allowed(constraint)))
            constraint.advance(tokens[-1])
        text = tokenizer.decode(tokens).removesuffix("<end>")
        parsed = parse(reply_format, TOOLS, [text], is_reasoning=bool(reasoning))
        assert (parsed.text, parsed.reasoning, bool(parsed.tool_calls)) == ("", "a <b" * bool(reasoning), True), text
        for call in parsed.tool_calls:
            jsonschema.validate(call.arguments, tools[call.name].parameters)
            called.add(call.name)
    assert called == set(tools)


@pytest.mark.parametrize(
    ("name", "text", "is_allowed"),
    [
        ("hermes", "5", True),
        ("hermes", "<think>6</think>\n\n5", True),
        ("hermes", "<think>6</think>6", False),
        ("hermes", "<think>5<end>", False),
        ("gpt-oss", "<|channel|>analysis<|message|>6<|end|><|start|>assistant<|channel|>final<|message|>5", True),
        ("gpt-oss", "5", False),
    ],
)
def test_a_schema_binds_the_answer_and_not_the_reasoning(name, text, is_allowed):
    tokenizer, compile = constraint_of(FORMATS[name], OutputSpec({"const": 5}, {}), "allowed", True)
    constraint = compile()
    for token in tokenizer.encode(text, is_raw=False):
        if token not in allowed(constraint):
            break
        constraint.advance(token)
    assert constraint.is_complete == is_allowed
    assert not is_allowed or parse(FORMATS[name], [], [text]).text == "5"


def test_a_strict_tool_is_refused_where_it_cannot_be_enforced():
    def compile(name, is_strict, **schema):
        tools = tools_by_name([{"name": "f", "strict": is_strict, "parameters": record(a=schema)}])
        return constraint_of(FORMATS[name], OutputSpec(None, tools), "over", True)[1]()

    for name, schema in [("hermes", {"type": "array", "uniqueItems": True}), ("glm-4.7", WORD | {"pattern": "a"})]:
        assert allowed(compile(name, False, **schema))
        with pytest.raises(ktiree.ArgumentError, match="cannot be enforced"):
            compile(name, True, **schema)


class Node(pydantic.BaseModel, extra="forbid"):
    label: Annotated[str, pydantic.Field(max_length=3)] | None = None
    kind: Literal["a", "b"]


class Tree(pydantic.BaseModel):
    root: Node
    depth: Annotated[int, pydantic.Field(ge=0, le=3)] = 1


FLAG = {"type": "boolean"}
# As pydantic, zod and MCP servers write them.
ODD_TOOLS = {
    "tree": Tree.model_json_schema(),
    "copy": record(source=record(line=DIGIT), target={"$ref": "#/properties/source"})
    | {"$schema": "http://json-schema.org/draft-07/schema#"},
    "either": {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    "both": {
        "allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, {"properties": {"b": FLAG}, "required": ["b"]}]
    },
    "many": record(list("abcde"), **dict.fromkeys("abcdef", FLAG)),
    "mail": record(to=WORD | {"pattern": r"^(?!\.)(?!.*\.\.).*$|"}, count=DIGIT),
}


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3-coder", "gpt-oss", "deepseek-v4", "gemma-4", "granite-3", "lfm2", "minimax-m3"]
)
def test_calls_follow_schemas_as_real_tools_write_them(name):
    reply_format, rng, called = FORMATS[name], random.Random(0), set()
    listed = [{"name": each, "parameters": schema} for each, schema in ODD_TOOLS.items()]
    tokenizer = byte_tokenizer(sorted(set(MARKER.findall(repr(reply_format)))))
    compiler = GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size(), [256])
    write = functools.partial(grammar_of_calls, calls=reply_format.calls, special_tokens=compiler.special_tokens)
    constraint = compiler.compile_loosening(write, OutputSpec(None, tools_by_name(listed), False), keeps_strict=False)
    for _ in range(60):
        constraint.restart()
        tokens = []
        while not constraint.is_accepting:
            tokens.append(rng.choice(allowed(constraint)))
            constraint.advance(tokens[-1])
        calls = parse(reply_format, listed, [text := tokenizer.decode(tokens)]).tool_calls
        assert len(calls) == 1, text
        (call,) = calls
        jsonschema.validate(call.arguments, ODD_TOOLS[call.name])
        called.add(call.name)
    assert called == set(ODD_TOOLS)


@pytest.mark.parametrize("keys", ["ab", "ba", "fab", "bfea", "b"])
@pytest.mark.parametrize("known", ["abef", "abcdef"])
def test_parameters_may_come_in_any_order_but_no_required_one_may_lack(keys, known):
    tools = tools_by_name([{"name": "f", "parameters": record(["a", "b"], **dict.fromkeys(known, DIGIT))}])
    tokenizer, compile = constraint_of(HERMES, OutputSpec(None, tools), "over", True)
    call = json.dumps({"name": "f", "arguments": dict.fromkeys(keys, 1)})
    constraint = compile()
    with contextlib.suppress(ktiree.ArgumentError):
        for token in tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>", is_raw=False):
            constraint.advance(token)
    assert constraint.has_failed == ("a" not in keys)


STEPS = "[{'done': True, \"note\": 'it\\'s', 'at': (-1, null)}]"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"<tool_call>{{'name': 'f', 'arguments': {{'steps': {STEPS}}}}}</tool_call>"),
        (
            "qwen3-coder",
            f"<tool_call>\n<function=\"f\">\n<parameter='steps'>\n{STEPS}\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "minimax-m2",
            f"<minimax:tool_call><invoke name='f'><parameter name=steps>{STEPS}</parameter></invoke>",
        ),
        ("gemma-4", "<|tool_call>call:f{steps:[{done:True,\"note\":'it\\'s',at:[-1,None]}]}<tool_call|>"),
        ("lfm2", f"<|tool_call_start|>[f( steps = {STEPS},)]<|tool_call_end|>"),
        ("gpt-oss", f"<|channel|>analysis to=functions.f code<|message|>{{'steps': {STEPS}}}"),
        (
            "gpt-oss",
            f" to=functions.f<|channel|>commentary <|constrain|>application/json<|message|>{{'steps': {STEPS}}}",
        ),
    ],
)
def test_calls_as_models_really_write_them(name, text):
    parsed = parse(FORMATS[name], [{"name": "f", "parameters": record(steps={"type": "array"})}], list(text))
    assert parsed == Parsed(tool_calls=[ToolCall("f", {"steps": [{"done": True, "note": "it's", "at": [-1, None]}]})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"'a\', b=\'c\n'", "a', b='c\n"),
        ("'it's\n'", "it's\n"),
        (r'"\ud83e\udd99 \"x\")]"', '🦙 "x")]'),
        ("None", None),
    ],
)
def test_keyword_arguments_with_and_without_escapes(written, meant):
    text = f"<|tool_call_start|>[wait(a={written}, b=-1.5), wait(c={written})]<|tool_call_end|>"
    calls = [ToolCall("wait", {"a": meant, "b": -1.5}), ToolCall("wait", {"c": meant})]
    assert parse(FORMATS["lfm2"], TOOLS, [text]) == Parsed(tool_calls=calls)


def test_nested_elements_are_allowed_and_typed_by_their_schema():
    steps = {"type": "array", "items": record(item=WORD, count=DIGIT, tags={"type": "array"})}
    tools = [{"name": "f", "parameters": record(steps=steps, free={})}]
    text = '<tool_call>\n<invoke name="f"><steps><item><item>12</item><count>3</count><tags></tags></item></steps>'
    text += "<free><a><item>1</item></a></free></invoke>\n</tool_call>"
    text = text.replace("<", "]<]minimax[>[<")
    arguments = {"steps": [{"item": "12", "count": 3, "tags": []}], "free": {"a": [1]}}
    assert parse(FORMATS["minimax-m3"], tools, ["</mm:think>", text]) == Parsed(tool_calls=[ToolCall("f", arguments)])
    tokenizer, compile = constraint_of(FORMATS["minimax-m3"], OutputSpec(None, tools_by_name(tools)), "over", True)
    constraint = compile()
    for token in tokenizer.encode(text, is_raw=False):
        constraint.advance(token)
    assert constraint.is_complete


@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>JSON", "<|constrain|>text/plain"])
def test_a_final_message_may_have_any_content_type(kind):
    assert parse(FORMATS["gpt-oss"], [], list(f"<|channel|>final{kind}<|message|>[1]")).text == "[1]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("ibm-granite-granite-4.0", "hermes"),
        ("Qwen3.5-4B", "qwen3-coder"),
        ("Qwen3-Coder", "qwen3-coder"),
        ("GLM-4.6", "glm-4.5"),
        ("GLM-4.7-Flash", "glm-4.7"),
        ("MiniMax-M2", "minimax-m2"),
        ("MiniMax-M3", "minimax-m3"),
        ("tencent-Hy3", "hy3"),
        ("LFM2.5-8B-A1B", "lfm2"),
        ("StepFun3.5-Flash", "qwen3-coder"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen3-coder"),
        ("Kimi-K2-Thinking", "kimi-k2"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1"),
        ("deepseek-ai-DeepSeek-V3.2", "deepseek-v3.2"),
        ("deepseek-ai-DeepSeek-V4", "deepseek-v4"),
        ("llama-cpp-deepseek-r1", "deepseek-v3"),
        ("google-gemma-4-31B-it", "gemma-4"),
        ("openai-gpt-oss-120b", "gpt-oss"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "magistral"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mixtral"),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama-3"),
    ],
)
def test_a_call_that_a_real_template_writes_is_read_back(template, name):
    source = (llama_cpp_source.source() / f"models/templates/{template}.jinja").read_text()
    reply_format = format_of(source)
    assert reply_format is FORMATS[name]
    arguments = {"title": 'a "<b>"\n ü', "count": 3, "unit": "12", "steps": [{"done": True}]}
    call = {"id": (reply_format.calls.call_id or "a").format(name="plan", index=0), "type": "function"}
    call["function"] = {"name": "plan", "arguments": arguments}
    tools = [{"type": "function", "function": {"name": "plan", "description": "Plans.", "parameters": PLAN}}]
    messages = [{"role": "user", "content": "Go!"}, {"role": "assistant", "tool_calls": [call]}]
    chat = Chat.of(messages, None if name == "deepseek-v3.1" else tools)  # Its template shows calls, but no tools.
    text = ChatRenderer(source, {"bos_token": "", "eos_token": ""}).render(chat).rpartition("Go!")[2]
    start = min(text.index(each) for each in [*openers(reply_format.calls), '{"name'] if each in text)
    assert parse(reply_format, tools, [text[start:]]).tool_calls == [ToolCall("plan", arguments)]

    arguments = {"count": 3, "title": 'print("<b>")\n\tü\\' * 30, "unit": "12"}
    if name == "lfm2":  # Its template escapes nothing, so that a backslash cannot come back, but a quote must.
        arguments["title"] = arguments["title"].replace("\\", "'")
    call["function"]["arguments"] = arguments
    text = ChatRenderer(source, {"bos_token": "", "eos_token": ""}).render(Chat.of(messages, chat.tools))
    text = text.rpartition("Go!")[2][start:]
    parser = ReplyParser(reply_format, tools_by_name(tools), is_reasoning=False)
    stream, deltas = CallStream(parser), []
    for character in text:
        parser.read(character)
        deltas += stream.deltas(types.SimpleNamespace(finish_reason=None))
    assert len(deltas) > 100  # The long value comes as it is written.
    deltas += stream.deltas(types.SimpleNamespace(finish_reason="tool_calls", tool_calls=parser.finish().tool_calls))
    assert [delta.is_first for delta in deltas].count(True) == [delta.is_whole for delta in deltas].count(True) == 1
    assert json.loads("".join(delta.piece for delta in deltas)) == arguments


def fragments(reply_format):
    """Enough to make whole calls by chance, and broken ones mostly."""
    calls, reasoning, body = reply_format.calls, reply_format.reasoning, reply_format.calls.body
    inside = '{"name": "wait", "arguments": {}}' if not hasattr(body, "string") else "x".join(body.string)
    whole = f"{calls.section[0]}{calls.heads[0]}{inside}{calls.tails[0]}{calls.section[1]}"
    spelled = [whole, inside, *calls.heads[:2], *calls.tails, *calls.section, *reply_format.dropped]
    spelled = [
        each.replace("{name}", "wait").replace("{key}", "a").replace("{id}", "0").replace("{type}", " json")
        for each in spelled
    ]
    spelled += [reasoning.open, reasoning.close] if reasoning else []
    return [*spelled, *(each[: len(each) // 2] for each in spelled), " ", "\n", "a", "<", "{"]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=60)
@given(data=st.data())
def test_the_cuts_never_change_what_is_parsed(name, data):
    reply_format = FORMATS[name]
    pieces = data.draw(st.lists(st.sampled_from(fragments(reply_format)), min_size=1, max_size=10))
    states = data.draw(st.booleans()) and bool(reply_format.reasoning), data.draw(st.booleans())
    whole = parse(reply_format, TOOLS, ["".join(pieces)], *states)
    assert parse(reply_format, TOOLS, pieces, *states) == whole
    assert parse(reply_format, TOOLS, [*"".join(pieces), ""], *states) == whole


@pytest.mark.parametrize(
    "text",
    [
        "  Spaces stay. \n",
        "Write <think> to think.",
        '<tool_call>{"name": "wait", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "wait", "arguments": {"a": 1e999}}</tool_call>',
        '<tool_call>{"name": "wait", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "wait", "arguments": {"a": ' + "[" * 200 + "]" * 200 + "}}</tool_call>",
        "<tool_call>" + "[" * 100_000,
    ],
    ids=lambda text: text[:60],
)
def test_what_does_not_parse_comes_back_as_text(text):
    assert parse(HERMES, TOOLS, [text]) == Parsed(text=text)


def test_calls_count_only_with_tools_and_outside_of_finished_or_cut_reasoning():
    call = f"<tool_call>{json.dumps({'name': 'wait', 'arguments': {}})}</tool_call>"
    assert parse(HERMES, [], [call]) == Parsed(text=call)
    assert parse(HERMES, TOOLS, [f"<think>{call}</think>No."]) == Parsed(call, "No.")
    assert parse(HERMES, TOOLS, [f"<think>{call}"], is_cut_short=True) == Parsed(call)
    assert parse(HERMES, TOOLS, [f"<think>{call}"]) == Parsed(tool_calls=[ToolCall("wait", {})])


def test_reasoning_and_text_are_given_as_they_come():
    parser = ReplyParser(HERMES, tools_by_name(TOOLS), is_reasoning=True)
    parts = [parser.read(piece) for piece in ["So", " </th", "ink>\n\nA <", "b", " <tool_call>", "x"]]
    assert [part.reasoning + part.text for part in parts] == ["So", "", "A", " <b", "", ""]
